"""Claiming a call, and what its outcome means for each kind of effect."""

from dataclasses import replace
from typing import Any, Literal

from twogear.engine.canonical import dumps
from twogear.engine.job import machine
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import CallResult, Cause, Claimed, Rejudged
from twogear.engine.job.state import Ending
from twogear.engine.job.transitions import JobChange
from twogear.engine.limits import MAX_RESULT_BYTES
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import MissingValue, as_text, excerpt, render

_ERROR_CHARACTERS = 4000
INTERRUPTED = "the worker stopped while the call was under way"

SettledBy = Literal["check", "human"] | None
"""Who speaks in the tool's place."""


def backoff(attempt: int) -> float:
    return float(min(0.25 * 2 ** min(attempt, 10), 30))


def most_attempts(tool: Tool, cause: str | None) -> int:
    # A worker's crash is not the tool's fault, so it gets a few tries beyond the tool's own.
    return 1 + tool.rules.retries + (3 if cause == "interrupted" else 0)


def claim(job: JobChange, tool: Tool, terms: Terms) -> bool:
    """Put an attempt on record. The tool is called only after this has committed."""
    state, call, verdict = job.state, job.state.calls[0], job.state.calls[0].verdict
    assert verdict is not None
    if (verdict.policy_version, verdict.tenant_scope) != (terms.policy.version, terms.tenant.scope):
        job.add(Rejudged(step=call.id))
        return False
    if reason := state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd):
        if call.doubt:
            job.add(replace(_draft(job, call.error), doubt=call.doubt, checkable=False))
        else:
            machine.end(job, Ending("stopped", reason))
        return False
    job.add(
        Claimed(
            step=call.id,
            tool=tool.name,
            effect=tool.rules.effect,
            attempt=call.attempts + 1,
            role=tool.rules.approval_terms.role,
            four_eyes=tool.rules.approval_terms.four_eyes,
            digest=state.call_digest(call.id, tool, call.exchange.args),
            policy_version=verdict.policy_version,
            cost_usd=tool.rules.cost_usd,
        )
    )
    return True


def _draft(job: JobChange, error: str = "", latency_ms: float = 0.0) -> CallResult:
    call = job.state.calls[0]
    return CallResult(
        step=call.id,
        tool=call.exchange.tool,
        effect=call.effect,
        attempt=call.attempts,
        outcome="unknown",
        latency_ms=latency_ms,
        error=excerpt(error, _ERROR_CHARACTERS),
    )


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
    if len(dumps(value, ensure_ascii=False).encode(errors="surrogatepass")) > MAX_RESULT_BYTES:
        return f"[The call succeeded. Its result is over {MAX_RESULT_BYTES // 2**20} MiB, and was not kept.]"
    return value


def succeed(
    job: JobChange,
    tool: Tool,
    value: Any,
    *,
    latency_ms: float = 0.0,
    late: bool = False,
    unfinished: bool = False,
    settled_by: SettledBy = None,
    answered_by: Tool | None = None,
) -> None:
    call, text = job.state.calls[0], excerpt(as_text(value))
    fields = {path: _field(path.split("."), value) for path in (answered_by or tool).rules.trusted}
    record = replace(
        _draft(job, latency_ms=latency_ms),
        outcome="ok",
        late=late,
        unfinished=unfinished,
        settled_by=settled_by,
        result=value,
        excerpt=f"The call took effect, though its own answer was lost. Found: {text}"
        if settled_by
        else text,
        trusted={path: found for path, found in fields.items() if found is not None},
    )
    if call.route and tool.rules.reply is not None and not unfinished:
        scope = {"result": value, "args": call.exchange.args, "context": job.state.context}
        try:
            record = replace(record, reply=as_text(render(tool.rules.reply, scope)))
        except MissingValue as missing:
            if settled_by:
                record = replace(record, reply=f"{tool.name} was carried out.")
            else:
                record = replace(record, note=f"The reply needs {{{{{missing}}}}}, which this result lacks.")
    job.add(record)


def fail(job: JobChange, error: str, settled_by: SettledBy) -> None:
    """Nothing happened, and the proposer is told why."""
    job.add(replace(_draft(job, error), outcome="failed", settled_by=settled_by))


def leave_unknown(job: JobChange, tool: Tool, error: str, latency_ms: float) -> None:
    """The call may have taken effect in part, and another attempt would not tell."""
    checkable = tool.rules.check is not None
    job.add(replace(_draft(job, error, latency_ms), cause="error", doubt="error", checkable=checkable))


def record_failed_attempt(
    job: JobChange, tool: Tool, cause: Cause, error: str, latency_ms: float = 0.0
) -> None:
    """An attempt gave no result."""
    call, effect = job.state.calls[0], tool.rules.effect
    # An earlier attempt's doubt stands, whatever this one says of itself.
    doubt = call.doubt if effect == "read" or cause in ("refused", "unsent") else cause
    record = replace(_draft(job, error, latency_ms), cause=cause, doubt=doubt)
    if cause != "refused" and call.attempts < most_attempts(tool, cause) and not (doubt and effect == "once"):
        job.add(replace(record, outcome="retry", retry_in=backoff(call.attempts)))
    elif doubt:
        job.add(replace(record, checkable=tool.rules.check is not None))
    else:
        job.add(replace(record, outcome="failed"))
