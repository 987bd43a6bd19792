"""Claiming a call, and what its outcome means for each kind of effect."""

import json
from typing import Any

from twogear.engine.job import machine
from twogear.engine.job.gate import Tenant, approval_terms
from twogear.engine.job.state import Ending
from twogear.engine.job.transitions import JobChange
from twogear.engine.limits import MAX_RESULT_BYTES
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import MissingValue, as_text, render

EXCERPT_CHARACTERS = 16_000
_ERROR_CHARACTERS = 4000
INTERRUPTED = "the worker stopped while the call was under way"


def backoff(attempt: int) -> float:
    return float(min(0.25 * 2 ** min(attempt, 10), 30))


def most_attempts(tool: Tool, cause: str | None) -> int:
    # A worker's crash is not the tool's fault, so it gets a few tries beyond the tool's own.
    return 1 + tool.rules.retries + (3 if cause == "interrupted" else 0)


def excerpt(text: str, limit: int = EXCERPT_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 3 // 4], text[-limit // 4 :]
    return f"{head}\n[... truncated: this is an excerpt of {len(text):,} characters ...]\n{tail}"


def claim(job: JobChange, tool: Tool, policy_version: str, tenant: Tenant) -> bool:
    """Put an attempt on record. The tool is called only after this has committed."""
    state, call = job.state, job.state.calls[0]
    if (call.policy_version, call.tenant_scope) != (policy_version, tenant.scope):
        job.add("rejudged", {"step": call.step})
        return False
    if reason := state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd):
        if call.doubt:
            _add_unknown(job, {}, call.doubt, call.error, checkable=False)
        else:
            machine.end(job, Ending("stopped", reason))
        return False
    job.add(
        "claimed",
        {
            "step": call.step,
            "tool": tool.name,
            "effect": tool.rules.effect,
            "attempt": call.attempts + 1,
            "role": approval_terms(tool).role,
            "four_eyes": approval_terms(tool).four_eyes,
            "digest": state.call_digest(call.step, tool, call.exchange.args),
            "policy_version": call.policy_version,
            "cost_usd": tool.rules.cost_usd,
        },
    )
    return True


def _add_result(job: JobChange, data: dict[str, Any], content: dict[str, Any]) -> None:
    call = job.state.calls[0]
    attempt = {"step": call.step, "tool": call.exchange.tool, "effect": call.effect, "attempt": call.attempts}
    job.add("result", attempt | data, content)


def _add_unknown(job: JobChange, facts: dict[str, Any], doubt: str, error: str, *, checkable: bool) -> None:
    _add_result(job, facts | {"outcome": "unknown", "doubt": doubt, "checkable": checkable}, {"error": error})


def _field(path: list[str], value: Any) -> Any:
    """Like a template's look-up, except that a name reaches into each element of a list."""
    if not path:
        return value
    if isinstance(value, list) and not path[0].isdecimal():
        return [found for part in value if (found := _field(path, part)) is not None]
    if isinstance(value, list):
        return _field(path[1:], value[int(path[0])]) if int(path[0]) < len(value) else None
    return _field(path[1:], value.get(path[0])) if isinstance(value, dict) else None


def storable(value: Any) -> Any:
    """The value, or a note in its place if it is too large. Either way the call has run."""
    if len(json.dumps(value, ensure_ascii=False).encode(errors="surrogatepass")) > MAX_RESULT_BYTES:
        return f"[The call succeeded. Its result is over {MAX_RESULT_BYTES // 2**20} MiB, and was not kept.]"
    return value


def succeed(
    job: JobChange, tool: Tool, value: Any, facts: dict[str, Any], *, answered_by: Tool | None = None
) -> None:
    """`facts["settled_by"]` is set when a check or a person speaks in the tool's place.

    `facts["unfinished"]` is set when the call ran, but not to its end. No reply or playbook goes on from that.
    """
    call, secondhand = job.state.calls[0], "settled_by" in facts
    fields = {path: _field(path.split("."), value) for path in (answered_by or tool).rules.trusted}
    text = excerpt(as_text(value))
    content = {
        "result": value,
        "excerpt": f"The call took effect, though its own answer was lost. Found: {text}"
        if secondhand
        else text,
        "trusted": {path: found for path, found in fields.items() if found is not None},
    }
    if call.routed_by_system1 and tool.rules.reply is not None and not facts.get("unfinished"):
        scope = {"result": value, "args": call.exchange.args, "context": job.state.context}
        try:
            content["reply"] = as_text(render(tool.rules.reply, scope))
        except MissingValue as missing:
            if secondhand:
                content["reply"] = f"{tool.name} was carried out."
            else:
                content["note"] = f"The reply needs {{{{{missing}}}}}, which this result lacks."
    _add_result(job, facts | {"outcome": "ok"}, content)


def fail(job: JobChange, error: str, facts: dict[str, Any]) -> None:
    """Nothing happened, and the proposer is told why."""
    _add_result(job, facts | {"outcome": "failed"}, {"error": excerpt(error, _ERROR_CHARACTERS)})


def leave_unknown(job: JobChange, tool: Tool, error: str, facts: dict[str, Any]) -> None:
    """The call may have taken effect in part, and another attempt would not tell."""
    error = excerpt(error, _ERROR_CHARACTERS)
    _add_unknown(job, facts | {"cause": "error"}, "error", error, checkable=tool.rules.check is not None)


def record_failed_attempt(job: JobChange, tool: Tool, cause: str, error: str, facts: dict[str, Any]) -> None:
    """An attempt gave no result. `cause` is `refused`, `unsent`, `error`, `timeout` or `interrupted`."""
    call, effect = job.state.calls[0], tool.rules.effect
    error, facts = excerpt(error, _ERROR_CHARACTERS), facts | {"cause": cause}
    # An earlier attempt's doubt stands, whatever this one says of itself.
    doubt = call.doubt if effect == "read" or cause in ("refused", "unsent") else cause
    if cause != "refused" and call.attempts < most_attempts(tool, cause) and not (doubt and effect == "once"):
        retry = {"outcome": "retry", "doubt": doubt, "retry_in": backoff(call.attempts)}
        _add_result(job, facts | retry, {"error": error})
    elif doubt:
        _add_unknown(job, facts, doubt, error, checkable=tool.rules.check is not None)
    else:
        fail(job, error, facts)
