"""Finding out, with a read, whether a call with an unknown outcome took effect.

A check can prove that a write happened, never that it will not. So "not found" goes to a person, while the
check goes on at growing intervals. Only a tool's `resend_after` lets it send the call again.
"""

from dataclasses import dataclass, replace
from typing import Any

from twogear.engine.job import effects, inbox
from twogear.engine.job.gate import Terms, over_budget
from twogear.engine.job.records import Checked, Checking
from twogear.engine.job.state import Call
from twogear.engine.job.transitions import JobChange
from twogear.engine.paths import MissingValue
from twogear.engine.policy.gate import History, Proposal, judge
from twogear.engine.policy.rules import Condition, ConditionError
from twogear.engine.spec.agent import Check
from twogear.engine.spec.catalog import Tool

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 3600.0


@dataclass(frozen=True)
class Probe:
    check: Check
    tool: Tool
    args: dict[str, Any]


def _pause(job: JobChange, call: Call) -> float:
    """Half of the time so far."""
    return min(max((job.now - call.doubted_at) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def begin(job: JobChange, terms: Terms) -> Probe | None:
    """Pass the check through the gate and put it on record, or leave the outcome to a person."""
    state, call, tools = job.state, job.state.calls[0], terms.definition.tools
    check, cannot_tell = tools[call.exchange.tool].rules.check, Checked(step=call.id, finding="cannot_tell")
    if check is None:
        job.add(replace(cannot_tell, error="the tool no longer has a check"))
        return None
    if call.is_checking:
        record_failed_check(job, tools[check.tool], effects.INTERRUPTED, 0.0, transient=True)
        return None
    try:
        read = inbox.derived_call(state, call, check, idempotency_key=state.idempotency_key(call.id))
    except MissingValue as missing:
        job.add(replace(cannot_tell, error=f"the check needs {missing}, which has no value"))
        return None
    tool, cost = tools[check.tool], tools[check.tool].rules.cost_usd
    proposal = Proposal(tool, read.args, read.origin, "code")
    verdict = judge(proposal, terms.policy, terms.tenant, state.context, History(state.results, tools))
    if verdict.outcome != "allow" or (cost and over_budget(state, call, tool)):
        why = verdict.message or "the job has no budget left for another check"
        job.add(replace(cannot_tell, error=f"the check may not run: {why}"))
        return None
    version = terms.policy.version
    job.add(
        Checking(
            step=call.id,
            tool=tool.name,
            policy_version=version,
            cost_usd=cost,
            args=read.args,
            origin=read.origin,
        )
    )
    return Probe(check, tool, read.args)


def conclude(job: JobChange, tool: Tool, probe: Probe, value: Any, latency_ms: float) -> None:
    call, patience = job.state.calls[0], probe.check.resend_after
    record = Checked(step=call.id, finding="not_found", latency_ms=latency_ms, result=value)
    try:
        values = {"result": value, "args": call.exchange.args}
        done = Condition(probe.check.done_if, tuple(values)).holds(values)
    except ConditionError as error:
        job.add(
            replace(
                record, finding="cannot_tell", error=f"done_if failed: {error}", retry_in=_pause(job, call)
            )
        )
        return
    if done:
        job.add(replace(record, finding="done"))
        effects.succeed(job, tool, value, settled_by="check", answered_by=probe.tool)
        return
    if patience is None:
        job.add(replace(record, retry_in=_pause(job, call)))
        return
    # A worker that only seemed dead may have sent the call at any time within its time-out.
    sent_by = max(call.doubted_at, call.claimed_at + tool.timeout if call.doubt == "interrupted" else 0.0)
    # The read must have begun after that time, not merely have ended after it.
    if (left := sent_by + patience - job.now) + latency_ms / 1000 > 0:
        job.add(replace(record, finding="not_yet", retry_in=min(max(left, 0.0) + 0.05, _pause(job, call))))
        return
    exhausted = call.attempts >= effects.most_attempts(tool, call.doubt)
    job.add(replace(record, finding="not_done"))
    if exhausted:
        effects.fail(job, tool, call.error, "check")


def record_failed_check(
    job: JobChange, check: Tool, error: str, latency_ms: float, *, transient: bool
) -> None:
    """The check is tried again in any case, since what it reads may yet come to exist."""
    call = job.state.calls[0]
    record = Checked(
        step=call.id, finding="cannot_tell", latency_ms=latency_ms, error=f"the check failed: {error}"
    )
    if transient and call.checks <= check.rules.retries:
        job.add(replace(record, finding="not_yet", retry_in=effects.backoff(call.checks)))
    else:
        job.add(replace(record, retry_in=_pause(job, call)))
