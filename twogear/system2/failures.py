"""Why a request to the provider failed, and whether to send it again."""

import math
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from twogear.engine.errors import TwogearError

_MAX_QUOTED_CHARACTERS = 300

_REMEDIES = {
    401: "Check `system2.api_key`",
    402: "Check the account's credit",
    403: "Check that `system2.api_key` may use this model",
    404: "Check `system2.model`, `system2.api`, and that `system2.base_url` ends in /v1",
    413: "Lower `system2.context_tokens`",
    429: "Wait, or raise the account's rate limit or quota",
}


class PlannerFailure(TwogearError):
    """No reply came. The message never holds the key, but may quote the provider: treat it as content."""

    code = "planner_failed"

    def __init__(
        self, message: str, retryable: bool, retry_after: float | None = None, maybe_billed: bool = False
    ) -> None:
        super().__init__(message)
        self.message = message
        self.retryable = retryable
        self.retry_after = retry_after
        """Seconds, if the provider named a wait."""
        self.maybe_billed = maybe_billed


def http_failure(host: str, status: int, headers: Mapping[str, str], body: Any, key: str) -> PlannerFailure:
    retryable = status in (408, 409, 429) or status >= 500
    remedy = _REMEDIES.get(status) or (
        "If this lasts, check the provider's status"
        if retryable
        else "Check `system2.model` and `system2.context_tokens`; `system2.params` can remove a parameter"
    )
    # A 401 tends to quote part of the key, which no search for the whole would find.
    said = "" if status == 401 else _provider_message(body)
    said = " ".join((said.replace(key, "[hidden]") if key else said).split())
    quoted = f" ({said[:_MAX_QUOTED_CHARACTERS]})" if said else ""
    return PlannerFailure(
        f"The LLM at {host} answered HTTP {status}{quoted}. {remedy}",
        retryable,
        _retry_after(headers) if retryable else None,
        maybe_billed=status == 504,  # A gateway gave up, while the model may have carried on.
    )


def _provider_message(body: Any) -> str:
    said = body.get("message") or body.get("detail") if isinstance(body, dict) else body
    return said if isinstance(said, str) and not said.lstrip().startswith("<") else ""


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None
