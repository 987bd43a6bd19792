"""Finding out, with a read, whether a call with an unknown outcome took effect.

"It happened" is believed at once. "It did not" may only mean "not yet", so it is believed once the call
can no longer be under way, and never after a time-out: there the call was seen to be still running.
"""

from dataclasses import dataclass
from typing import Any

from twogear.engine.arguments.validation import normalize
from twogear.engine.job import effects
from twogear.engine.job.gate import Proposal, Tenant, judge, origins
from twogear.engine.job.state import Call
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.origins import least_trusted
from twogear.engine.policy.rules import Condition, ConditionError, Policy
from twogear.engine.spec.agent import Check
from twogear.engine.spec.catalog import Definition, Tool
from twogear.engine.templates import MissingValue, references, render
from twogear.schemas.system1 import Origin

_SETTLING_SECONDS = 2.0
_MOST_CHECKS = 12


@dataclass(frozen=True)
class Probe:
    check: Check
    tool: Tool
    args: dict[str, Any]


def _add_finding(job: JobChange, finding: str, data: dict[str, Any], content: dict[str, Any]) -> None:
    job.add("checked", {"step": job.state.calls[0].step, "finding": finding, **data}, content)


def _origin(template: Any, of_call: dict[str, Origin]) -> Origin:
    """An argument that is copied from the call keeps the trust that it had there."""
    paths = [path.split(".") for path in references(template)]
    copied = [of_call.get("".join(path[1:2]), "generated") for path in paths if path[0] == "args"]
    return least_trusted(["context", *copied])


def begin(job: JobChange, definition: Definition, policy: Policy, tenant: Tenant) -> Probe | None:
    """Pass the check through the gate and put it on record, or leave the outcome to a person."""
    state, call = job.state, job.state.calls[0]
    check = definition.tools[call.exchange.tool].rules.check
    assert check is not None
    tool = definition.tools[check.tool]
    key = state.idempotency_key(call.step)
    scope = {"args": call.exchange.args, "context": state.context, "idempotency_key": key}
    try:
        args = normalize(render(check.args, scope))
    except MissingValue as missing:
        _add_finding(job, "cannot_tell", {}, {"error": f"the check needs {missing}, which has no value"})
        return None
    origin = {name: _origin(part, origins(state, call)) for name, part in check.args.items()}
    verdict = judge(Proposal(tool, args, origin, "code"), policy, tenant, state.context)
    spent = call.checks >= _MOST_CHECKS or state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd)
    if verdict.outcome != "allow" or spent:
        why = verdict.message or "the job has no budget left for another check"
        _add_finding(job, "cannot_tell", {}, {"error": f"the check may not run: {why}"})
        return None
    data = {"step": call.step, "tool": tool.name, "policy_version": policy.version}
    job.add("checking", data | {"cost_usd": tool.rules.cost_usd}, {"args": args, "origin": origin})
    return Probe(check, tool, args)


def _quiet_at(call: Call, tool: Tool) -> float:
    if call.doubt == "error":
        return call.doubted_at + _SETTLING_SECONDS
    if call.doubt == "timeout":
        return call.doubted_at + tool.timeout
    # A worker that only seemed dead has until then to report that the call timed out.
    return call.claimed_at + tool.timeout + _SETTLING_SECONDS


def conclude(job: JobChange, tool: Tool, probe: Probe, value: Any, facts: dict[str, Any]) -> None:
    call = job.state.calls[0]
    try:
        values = {"result": value, "args": call.exchange.args}
        done = Condition(probe.check.done_if, tuple(values)).holds(values)
    except ConditionError as error:
        _add_finding(job, "cannot_tell", facts, {"result": value, "error": f"done_if failed: {error}"})
        return
    wait = _quiet_at(call, tool) - job.now
    # The read must have begun after the quiet time, not merely have ended after it.
    if not done and wait + facts["latency_ms"] / 1000 > 0:
        pause = max(0.0, wait if call.checks >= _MOST_CHECKS - 2 else min(wait, effects.backoff(call.checks)))
        _add_finding(job, "not_yet", facts | {"retry_in": pause + 0.05}, {"result": value})
    elif done:
        _add_finding(job, "done", facts, {"result": value})
        effects.succeed(job, tool, value, {"settled_by": "check"}, answered_by=probe.tool)
    elif call.doubt == "timeout":
        _add_finding(job, "cannot_tell", facts, {"result": value, "error": "the call may still be running"})
    else:
        exhausted = call.attempts >= effects.most_attempts(tool, call.doubt)
        _add_finding(job, "not_done", facts, {"result": value})
        if exhausted:
            effects.fail(job, call.error, {"settled_by": "check"})


def record_failed_check(
    job: JobChange, probe: Probe, error: str, facts: dict[str, Any], *, transient: bool
) -> None:
    checks = job.state.calls[0].checks
    if transient and checks <= probe.tool.rules.retries:
        _add_finding(job, "not_yet", facts | {"retry_in": effects.backoff(checks)}, {"error": error})
    else:
        _add_finding(job, "cannot_tell", facts, {"error": f"the check failed: {error}"})
