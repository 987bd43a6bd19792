"""Finding out, with a read, whether a call with an unknown outcome took effect.

"It happened" is believed at once. "It did not" may only mean "not yet", so it is believed once the call
can no longer be under way, and never after a time-out: there the call was seen to be still running.
"""

from dataclasses import dataclass, replace
from typing import Any

from twogear.engine.arguments.validation import normalize
from twogear.engine.job import effects
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Checked, Checking
from twogear.engine.job.state import Call
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import Proposal, judge
from twogear.engine.policy.origins import least_trusted
from twogear.engine.policy.rules import Condition, ConditionError
from twogear.engine.spec.agent import Check
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import MissingValue, references, render
from twogear.schemas.system1 import Origin

_SETTLING_SECONDS = 2.0
_MOST_CHECKS = 12


@dataclass(frozen=True)
class Probe:
    check: Check
    tool: Tool
    args: dict[str, Any]


def _origin(template: Any, of_call: dict[str, Origin]) -> Origin:
    """An argument that is copied from the call keeps the trust that it had there."""
    paths = [path.split(".") for path in references(template)]
    copied = [of_call.get("".join(path[1:2]), "generated") for path in paths if path[0] == "args"]
    return least_trusted(["context", *copied])


def begin(job: JobChange, terms: Terms) -> Probe | None:
    """Pass the check through the gate and put it on record, or leave the outcome to a person."""
    state, call, tools = job.state, job.state.calls[0], terms.definition.tools
    check = tools[call.exchange.tool].rules.check
    assert check is not None
    tool, key = tools[check.tool], state.idempotency_key(call.id)
    try:
        args = normalize(
            render(check.args, {"args": call.exchange.args, "context": state.context, "idempotency_key": key})
        )
    except MissingValue as missing:
        job.add(
            Checked(
                step=call.id, finding="cannot_tell", error=f"the check needs {missing}, which has no value"
            )
        )
        return None
    origin = {name: _origin(part, state.origins(call)) for name, part in check.args.items()}
    verdict = judge(Proposal(tool, args, origin, "code"), terms.policy, terms.tenant, state.context)
    cost = tool.rules.cost_usd
    if (
        verdict.outcome != "allow"
        or call.checks >= _MOST_CHECKS
        or state.usage.exceeded(state.budget, cost_usd=cost)
    ):
        why = verdict.message or "the job has no budget left for another check"
        job.add(Checked(step=call.id, finding="cannot_tell", error=f"the check may not run: {why}"))
        return None
    job.add(
        Checking(
            step=call.id,
            tool=tool.name,
            policy_version=terms.policy.version,
            cost_usd=cost,
            args=args,
            origin=origin,
        )
    )
    return Probe(check, tool, args)


def _quiet_at(call: Call, tool: Tool) -> float:
    if call.doubt == "error":
        return call.doubted_at + _SETTLING_SECONDS
    if call.doubt == "timeout":
        return call.doubted_at + tool.timeout
    # A worker that only seemed dead has until then to report that the call timed out.
    return call.claimed_at + tool.timeout + _SETTLING_SECONDS


def conclude(job: JobChange, tool: Tool, probe: Probe, value: Any, latency_ms: float) -> None:
    call = job.state.calls[0]
    record = Checked(step=call.id, finding="cannot_tell", latency_ms=latency_ms, result=value)
    try:
        values = {"result": value, "args": call.exchange.args}
        done = Condition(probe.check.done_if, tuple(values)).holds(values)
    except ConditionError as error:
        job.add(replace(record, error=f"done_if failed: {error}"))
        return
    wait = _quiet_at(call, tool) - job.now
    # The read must have begun after the quiet time, not merely have ended after it.
    if not done and wait + latency_ms / 1000 > 0:
        pause = max(0.0, wait if call.checks >= _MOST_CHECKS - 2 else min(wait, effects.backoff(call.checks)))
        job.add(replace(record, finding="not_yet", retry_in=pause + 0.05))
    elif done:
        job.add(replace(record, finding="done"))
        effects.succeed(job, tool, value, settled_by="check", answered_by=probe.tool)
    elif call.doubt == "timeout":
        job.add(replace(record, error="the call may still be running"))
    else:
        exhausted = call.attempts >= effects.most_attempts(tool, call.doubt)
        job.add(replace(record, finding="not_done"))
        if exhausted:
            effects.fail(job, call.error, "check")


def record_failed_check(
    job: JobChange, probe: Probe, error: str, latency_ms: float, *, transient: bool
) -> None:
    call = job.state.calls[0]
    record = Checked(
        step=call.id, finding="cannot_tell", latency_ms=latency_ms, error=f"the check failed: {error}"
    )
    again = transient and call.checks <= probe.tool.rules.retries
    job.add(replace(record, finding="not_yet", retry_in=effects.backoff(call.checks)) if again else record)
