"""Why a provider gave no reply, and whose fault that is."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from twogear.engine.errors import TwogearError

_MAX_READ_CHARACTERS = 4000
_MAX_QUOTED_CHARACTERS = 400

_REMEDIES = {
    401: "Check `system2.api_key`",
    402: "Check the account's credit",
    403: "Check that `system2.api_key` may use this model",
    404: "Check `system2.model`, `system2.api`, and that `system2.base_url` ends in /v1",
    413: "Give the model a longer context, or the agent fewer tools and shorter instructions",
    429: "Wait, or raise the account's rate limit or quota",
    451: "The provider's content filter refused the job's text",
}
# Providers disagree on the status for these, and several answer 400 to all of them.
_MEANT_STATUS = {
    413: r"context.(length|size|window)|(prompt|input|request)( is)? too l(ong|arge)|input token count|too large for",
    451: r"content.(filter|management)|moderation|was flagged",
    401: r"valid api.key|api.key (is )?(not valid|invalid|expired)|incorrect api.key",
    402: r"credit balance|billing.(hard.)?limit|insufficient.(balance|credit|quota)|usage limits",
    404: r"invalid.model|model.not.(found|exist)|not a valid model|tool-call-parser|does not support tools",
}
_JOBS_OWN = (400, 413, 422, 451)
_ENDED_BY_THE_SERVER = ("error", "abort", "insufficient_system_resource")


class PlannerFailure(TwogearError):
    """No reply came. The message holds no secret, but may quote the provider: treat it as content."""

    code = "planner_failed"

    def __init__(
        self,
        message: str,
        retryable: bool,
        retry_after: float | None = None,
        maybe_billed: bool = False,
        timed_out: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        """Whether the fault lies outside the job, so that the same request can succeed later."""
        self.retry_after = retry_after
        """Seconds, if the provider named a wait."""
        self.maybe_billed, self.timed_out = maybe_billed, timed_out


@dataclass
class Refusal(Exception):
    """A provider's error, as it came."""

    status: int
    said: str
    """With no secret in it."""
    retry_after: float | None = None

    @property
    def meant_status(self) -> int:
        if self.status not in (400, 403, 422, 429, 500):
            return self.status
        said = self.said.lower()
        return next(
            (status for status, words in _MEANT_STATUS.items() if re.search(words, said)), self.status
        )

    def as_failure(self, host: str) -> PlannerFailure:
        status = self.meant_status
        if status in _REMEDIES:
            remedy = _REMEDIES[status]
        elif status in _JOBS_OWN:
            remedy = "Run `twogear doctor`; `system2.params` can set or remove a parameter"
        else:
            remedy = (
                "Check `system2.base_url`" if status < 408 else "If this lasts, check the provider's status"
            )
        quoted = f" ({self.said[:_MAX_QUOTED_CHARACTERS]})" if self.said else ""
        return PlannerFailure(
            f"The LLM at {host} answered HTTP {self.status}{quoted}. {remedy}",
            status not in _JOBS_OWN,
            self.retry_after,
            maybe_billed=status == 504,  # A gateway gave up, while the model may have carried on.
        )


def status_within(body: Any) -> tuple[int, Any] | None:
    """The status and the error that a body holds although it came with HTTP 200."""
    body = body[0] if isinstance(body, list) and body else body
    if not isinstance(body, dict):
        return 502, "its answer was not a JSON object"
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    error = body.get("error") or choice.get("error") or (body.get("object") == "error" and body)
    if not error:
        broke_off = choice.get("finish_reason") in _ENDED_BY_THE_SERVER or body.get("status") == "failed"
        return (502, "it failed before its reply was complete") if broke_off else None
    codes = [str(error.get(key)) for key in ("code", "status", "type")] if isinstance(error, dict) else []
    numbers = [int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)]
    by_name = 400 if {"invalid_request_error", "invalid_prompt"} & set(codes) else 500
    return numbers[0] if numbers else by_name, error


def message_in(error: Any) -> str:
    return " ".join(": ".join(dict.fromkeys(_messages(error, 4)))[:_MAX_READ_CHARACTERS].split())


def _messages(error: Any, depth: int) -> Iterator[str]:
    if isinstance(error, str) and not error.lstrip().startswith("<"):
        yield error
    elif isinstance(error, list) and error and depth:
        yield from _messages(error[0], depth - 1)
    elif isinstance(error, dict) and depth:
        if "loc" in error:  # Mistral and vLLM pass on pydantic's faults.
            yield json.dumps({key: error.get(key) for key in ("type", "loc", "msg")})
        # OpenRouter keeps what the provider behind it said under `metadata.raw`.
        for key in ("error", "message", "detail", "metadata", "raw"):
            yield from _messages(error.get(key), depth - 1)
        if isinstance(error.get("code"), str):
            yield error["code"]


def retry_after_in(headers: Mapping[str, str]) -> float | None:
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
