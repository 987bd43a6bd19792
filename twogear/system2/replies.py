"""Reads a provider's reply, or why there is none. Nothing in it is taken on trust, not even its types."""

import json
import math
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from twogear.engine.errors import TwogearError
from twogear.engine.job.transcript import ASK_USER, Exchange
from twogear.engine.limits import MAX_DEPTH, too_deep
from twogear.system2.brief import Reply, Request
from twogear.system2.dialects import CUT_SHORT, CallFields, Dialect, Malformed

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


_USABLE_ID = re.compile(r"[!-~]+")
_MAX_BELIEVABLE_TOKENS = 10**9


def read_reply(content: bytes, request: Request, dialect: Dialect, output_cap: int | None) -> Reply:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        return Reply(malformed="The server's answer was not a JSON object.")
    try:
        reply = _read_body(body, request, dialect)
    except Malformed as problem:
        reply = Reply(malformed=str(problem))
    input_tokens, output_tokens = (_count(body.get("usage"), key) for key in dialect.usage_keys)
    # Some servers call a reply complete that they stopped at the cap; half an answer must not end a job.
    if reply.answer and output_cap is not None and output_tokens == output_cap:
        reply = Reply(malformed=CUT_SHORT)
    return replace(reply, input_tokens=input_tokens, output_tokens=output_tokens)


def _read_body(body: dict[str, Any], request: Request, dialect: Dialect) -> Reply:
    items, text = dialect.read(body)
    exchanges: list[Exchange] = []
    problems: list[str] = []
    used_ids = set(request.used_ids)
    # Each call is repaired in place as it is read, so that `items` can be sent back to a strict provider.
    for call in dialect.calls_in(items):
        name = call.function.get("name")
        if not isinstance(name, str) or not name.strip():
            raise Malformed("A tool call had no name.")
        tool = request.names.real(name)
        call.function["name"] = request.names.on_wire(tool)
        if not isinstance(call.id, str) or not _USABLE_ID.fullmatch(call.id) or call.id in used_ids:
            call.holder[call.id_key] = f"call_{uuid.uuid4().hex[:24]}"
        used_ids.add(call.id)
        try:
            exchanges.append(Exchange(call.id, tool, _arguments(call, tool)))
        except Malformed as problem:
            problems.append(f"The arguments of {call.function['name']} {problem}.")
            call.function["arguments"] = "{}"
    if too_deep(items) or not _is_finite(items):
        raise Malformed("It was nested too deeply, or held a number that JSON does not allow.")
    native = {"api": dialect.name, "items": items}
    if problems:
        return Reply(malformed=" ".join(problems), native=native)
    if exchanges:
        return Reply(exchanges=exchanges, native=native)
    if not text.strip():
        raise Malformed("It was empty.")
    return Reply(answer=text.strip(), native=native)


def _arguments(call: CallFields, tool: str) -> dict[str, Any]:
    # Some servers write nothing at all for a tool without parameters.
    if call.function.get("arguments", "") == "":
        call.function["arguments"] = "{}"
    text = call.function["arguments"]
    if not isinstance(text, str):
        raise Malformed("were not a string of JSON")
    nested_too_deeply = Malformed(f"were nested more than {MAX_DEPTH} levels deep")
    try:
        args = json.loads(text)
    except RecursionError:
        raise nested_too_deeply from None
    except ValueError as error:
        raise Malformed(f"were not valid JSON ({error})") from None
    if not isinstance(args, dict):
        raise Malformed("were not a JSON object")
    if too_deep(args):
        raise nested_too_deeply
    if not _is_finite(args):
        raise Malformed("held NaN or an infinite number")
    if tool != ASK_USER:
        return args
    question = args.get("question")
    if not isinstance(question, str) or not question.strip():
        raise Malformed("had no text in `question`")
    return {"question": question}


def _is_finite(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _count(usage: Any, key: str) -> int | None:
    count = usage.get(key) if isinstance(usage, dict) else None
    return count if type(count) is int and 0 <= count <= _MAX_BELIEVABLE_TOKENS else None
