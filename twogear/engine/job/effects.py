"""Claiming a call, and what its outcome means for each kind of effect."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from twogear.engine.canonical import dumps
from twogear.engine.job import inbox, machine
from twogear.engine.job.gate import Terms, over_budget
from twogear.engine.job.records import CallResult, Cause, Claimed, LateResult, Rejudged
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.limits import MAX_RESULT_BYTES
from twogear.engine.paths import MissingValue, select
from twogear.engine.policy.gate import combined
from twogear.engine.policy.origins import Provenance
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import as_text, excerpt, render

_ERROR_CHARACTERS = 4000
_CRASHES_BEFORE_A_HOLD = 2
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
    if call.doubt and tool.rules.effect == "once":
        give_up(job, tool)  # A deploy has said that repeating it is not safe after all.
        return False
    changed = (verdict.policy_version, verdict.tenant_scope) != (terms.policy.version, terms.tenant.scope)
    stale = state.frame and state.frame.stale and not (call.purpose or call.doubt)
    if changed or stale or (state.restored and tool.rules.effect != "read"):
        job.add(Rejudged(step=call.id))
        return False
    if reason := over_budget(state, call, tool):
        if call.doubt:
            give_up(job, tool)
        elif call.purpose == "undo":
            job.add(Rejudged(step=call.id))
        else:
            machine.stop_at_budget(job, reason)
        return False
    approval = call.terms or combined([tool.rules.approval_terms])
    job.add(
        Claimed(
            step=call.id,
            tool=tool.name,
            effect=tool.rules.effect,
            attempt=call.attempts + 1,
            role=next((each.role for each in approval.quorums if each.role), None),
            four_eyes=approval.four_eyes,
            digest=state.call_digest(call.id, tool, call.exchange.args),
            policy_version=verdict.policy_version,
            cost_usd=tool.rules.cost_usd,
        )
    )
    return True


def give_up(job: JobChange, tool: Tool) -> None:
    """No further attempt is made at a call that may have taken effect."""
    call = job.state.calls[0]
    job.add(replace(_draft(job, tool, call.error), doubt=call.doubt, checkable=tool.rules.check is not None))


def _draft(job: JobChange, tool: Tool, error: str = "", latency_ms: float = 0.0) -> CallResult:
    call = job.state.calls[0]
    return CallResult(
        step=call.id,
        tool=call.exchange.tool,
        effect=tool.rules.effect,
        attempt=call.attempts,
        outcome="unknown",
        latency_ms=latency_ms,
        error=excerpt(error, _ERROR_CHARACTERS),
    )


def _pruned(paths: list[list[str]], value: Any) -> Any:
    """Only what the paths name, in its own place."""
    if [] in paths:
        return value
    if isinstance(value, list):
        inner = (
            [
                p[1:] if p[0] in ("*", str(index)) else p
                for p in paths
                if p[0] == str(index) or not p[0].isdecimal()
            ]
            for index in range(len(value))
        )
        return [_pruned(rest, part) if rest else None for rest, part in zip(inner, value, strict=True)]
    if not isinstance(value, dict):
        return None
    return {
        key: _pruned(rest, part)
        for key, part in value.items()
        if (rest := [p[1:] for p in paths if p[0] in (key, "*")])
    }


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
    late_attempt: int | None = None,
    unfinished: bool = False,
    settled_by: SettledBy = None,
    answered_by: Tool | None = None,
) -> None:
    call, text = job.state.calls[0], excerpt(as_text(value))
    paths = (answered_by or tool).rules.trusted
    trusted, shaped = (
        select(paths, value),
        _pruned([path.split(".") for path in paths], value) if paths else None,
    )
    record = replace(
        _draft(job, tool, latency_ms=latency_ms),
        outcome="ok",
        attempt=late_attempt or call.attempts,
        late=late_attempt is not None,
        unfinished=unfinished,
        settled_by=settled_by,
        result=value,
        excerpt=f"The call took effect, though its own answer was lost. Found: {text}"
        if settled_by
        else text,
        trusted=trusted,
        trusted_result=None if shaped == trusted else shaped,
    )
    if tool.rules.undo and not call.purpose:
        # Made now, so that the job need not keep the result. A check's answer is not the tool's result.
        (seen := Provenance(0)).add_trusted(trusted)
        with suppress(MissingValue):
            answer = None if settled_by == "check" else value
            record = replace(
                record, undo=inbox.derived_call(job.state, call, tool.rules.undo, seen, result=answer)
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


def fail(job: JobChange, tool: Tool, error: str, settled_by: SettledBy) -> None:
    """Nothing happened, and the proposer is told why."""
    job.add(replace(_draft(job, tool, error), outcome="failed", settled_by=settled_by))


def leave_unknown(job: JobChange, tool: Tool, error: str, latency_ms: float) -> None:
    """The call may have taken effect in part, and another attempt would not tell."""
    checkable = tool.rules.check is not None
    job.add(replace(_draft(job, tool, error, latency_ms), cause="error", doubt="error", checkable=checkable))


def record_failed_attempt(
    job: JobChange, tool: Tool, cause: Cause, error: str, latency_ms: float = 0.0
) -> None:
    """An attempt gave no result."""
    call, effect = job.state.calls[0], tool.rules.effect
    # An earlier attempt's doubt stands, whatever this one says of itself.
    doubt = call.doubt if effect == "read" or cause in ("refused", "unsent") else cause
    record = replace(_draft(job, tool, error, latency_ms), cause=cause, doubt=doubt)
    if cause != "refused" and call.attempts < most_attempts(tool, cause) and not (doubt and effect == "once"):
        # The tool itself may be what stops the workers, and each takes other jobs' calls with it.
        crashes = call.interruptions + 1 - _CRASHES_BEFORE_A_HOLD if cause == "interrupted" else -1
        pause = 60.0 * 4**crashes if crashes >= 0 else backoff(call.attempts)
        job.add(replace(record, outcome="retry", retry_in=min(pause, 3600.0)))
        if crashes >= 0:
            machine.hold(job, "internal_error")
    elif doubt:
        job.add(replace(record, checkable=tool.rules.check is not None))
    else:
        job.add(replace(record, outcome="failed"))


def _after_late_failure(state: JobState, tool: Tool, cause: Cause) -> Literal["retry", "failed"] | None:
    """For a write whose attempt was given up, and has now answered. None: the job goes on as it would have."""
    call = state.calls[0]
    if call.attempts > 1 or cause not in ("refused", "unsent"):
        return None
    if cause == "refused" or state.ending or not tool.rules.retries:
        return "failed"
    return "retry" if call.phase in ("unknown", "undecidable") else None


def record_answer(
    job: JobChange,
    tool: Tool,
    step: int,
    attempt: int,
    status: Literal["ok"] | Cause,
    answer: Any,
    latency_ms: float,
) -> bool:
    """An attempt's answer: its value, or else its error. No answer to a write is dropped. True if it is late."""
    state, write = job.state, job.state.sent.get(step)
    call = state.call if state.call and state.call.id == step and state.call.phase != "playing" else None
    if write and (attempt, status) in write.answers:
        return False
    is_awaited = call is not None and (call.phase, call.attempts) == ("claimed", attempt) and not state.ended
    if call and status == "ok" and (is_awaited or write or not state.ended):
        succeed(
            job, tool, storable(answer), latency_ms=latency_ms, late_attempt=None if is_awaited else attempt
        )
    elif is_awaited and status != "ok":
        record_failed_attempt(job, tool, status, answer, latency_ms)
    elif call and write and status != "ok" and (outcome := _after_late_failure(job.state, tool, status)):
        job.add(replace(_draft(job, tool, answer, latency_ms), outcome=outcome, cause=status, late=True))
    elif status != "ok" and write:
        job.add(LateResult(step=step, tool=tool.name, attempt=attempt, outcome=status, error=answer))
    elif tool.rules.effect != "read":
        record = LateResult(step=step, tool=tool.name, attempt=attempt, outcome=status)
        if write and write.outcome == "failed":
            record = replace(record, surprise="thought_failed")
        elif write and tool.rules.effect == "once" and any(how == "ok" for _, how in write.answers):
            record = replace(record, surprise="repeated")
        job.add(record if state.erased else replace(record, result=storable(answer)))
    return not is_awaited
