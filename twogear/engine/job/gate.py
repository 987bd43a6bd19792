"""Putting a job's next call to the gate, and recording the verdict."""

import math
from dataclasses import dataclass, replace

from twogear.engine.arguments.repair import credentials_for, repair
from twogear.engine.arguments.validation import normalize
from twogear.engine.job import inbox, machine, waits
from twogear.engine.job.records import Judged
from twogear.engine.job.state import Call, JobState, fingerprint_of
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import History, Proposal, Tenant, Verdict, judge
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition, Tool


@dataclass(frozen=True)
class Terms:
    """What a job runs under at this moment."""

    definition: Definition
    policy: Policy
    tenant: Tenant
    as_of_0_1: bool = False
    """To replay a verdict of that release, which raised risk for System 1 alone and let a person repeat a write."""


def _proposal(state: JobState, call: Call, tool: Tool, terms: Terms) -> tuple[Proposal, bool]:
    """The call as it will be judged, shown and run, and whether its arguments had to be repaired."""
    args, origin, repaired = normalize(call.exchange.args), state.origins(call), False
    if tool.built_in:
        args = {name: value for name, value in args.items() if value is not None}
    elif call.source in ("system2", "external"):
        if given := credentials_for(tool, args, state.context):
            args, origin, repaired = args | given, origin | dict.fromkeys(given, "context"), True
        mended, changed, issues = repair(tool, args, state.context)
        # A missing value is filled, and an option respelled. A value of the wrong type goes back to the planner.
        # An outside agent is not told of repairs, so what it gave is never altered.
        altered = [name for name in changed if args.get(name) is not None]
        harmless = all(
            call.source == "system2" and type(args[each]) is type(mended[each]) for each in altered
        )
        if changed and not issues and harmless:
            args, origin, repaired = mended, origin | changed, True
    proposal = Proposal(tool, args, origin, call.source, request=None if terms.as_of_0_1 else state.goal)
    if route := call.route:
        confidence = route.confidence if call.source == "system1" else 1.0
        proposal = replace(proposal, confidence=confidence, certified=bool(route.certified))
        proposal = replace(proposal, assurance=route.assurance, risk=route.raised_risk)
    return proposal, repaired


def _history(state: JobState, call: Call, proposal: Proposal, digest: str, terms: Terms) -> History:
    tool, sent = proposal.tool, state.sent.get(call.id)
    is_write = tool.rules.effect != "read"
    # Each undo takes back a write of its own, however alike they are.
    fingerprint = None if call.purpose else fingerprint_of(tool.name, proposal.args)
    return History(
        results=state.results,
        tools=terms.definition.tools,
        rejected=fingerprint in state.rejected,
        took_effect=sent is not None and sent.outcome == "ok",
        just_done=fingerprint == state.last_write or fingerprint in state.handed_over_writes,
        done_before=call.done_in_family
        or (fingerprint in state.writes and not (terms.as_of_0_1 and call.source == "human")),
        shown=call.sent_for_approval,
        approvers=inbox.approvers(call, digest, inbox.summary_of(state, call, tool, proposal.args))
        if call.approvals
        else (),
        sent_by_another=call.has_duplicate,
        guessed=bool(state.frame and state.frame.guessed and not call.purpose),
        overtaken=bool(state.messages) and is_write and not call.id and call.source in ("system1", "system2"),
        restored=state.restored and is_write and tool.name not in terms.definition.playbooks,
    )


def _within_means(job: JobChange, call: Call, proposal: Proposal, verdict: Verdict) -> Verdict | None:
    """None if the job stops or pauses instead."""
    state, tool = job.state, proposal.tool
    if verdict.outcome not in ("allow", "approval") or call.doubt:
        return verdict
    if verdict.outcome == "approval" and call.purpose == "preview":
        return Verdict(
            "block", verdict.reason, "a preview cannot wait for approval", verdict.rule, verdict.risk
        )
    if tool.built_in and (fault := waits.fault_in(proposal.args, job.now)):
        return Verdict("block", "invalid_arguments", fault, risk=verdict.risk)
    if (reason := over_budget(state, call, tool)) is None:
        return verdict
    if call.purpose == "undo":
        return Verdict("block", reason, "the job has no budget left for it", risk=verdict.risk)
    machine.stop_at_budget(job, reason)
    return None


def over_budget(state: JobState, call: Call, tool: Tool) -> str | None:
    """Undoing is limited by its cost alone."""
    if call.purpose == "undo" or state.must_undo:
        unlimited = state.budget.model_copy(update={"steps": math.inf, "tokens": math.inf, "time": math.inf})
        return state.usage.exceeded(unlimited, cost_usd=tool.rules.cost_usd) if tool.rules.cost_usd else None
    return state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd)


def judge_call(job: JobChange, terms: Terms) -> None:
    state, call = job.state, job.state.calls[0]
    # The name of an unknown tool is the proposer's own text, so it belongs with the content.
    record = Judged(
        step=state.id_of(call),
        source=call.source,
        policy_version=terms.policy.version,
        tenant_scope=terms.tenant.scope,
        tool=None,
        outcome="block",
        reason="unknown_tool",
        args=normalize(call.exchange.args),
        message=f"there is no tool named {call.exchange.tool[:100]!r}",
    )
    if (tool := terms.definition.tools.get(call.exchange.tool)) is None:
        job.add(record)
        return
    proposal, repaired = _proposal(state, call, tool, terms)
    digest = state.call_digest(record.step, tool, proposal.args)
    ruled = judge(
        proposal, terms.policy, terms.tenant, state.context, _history(state, call, proposal, digest, terms)
    )
    if (verdict := _within_means(job, call, proposal, ruled)) is None:
        return
    playbook = terms.definition.playbooks.get(tool.name)
    job.add(
        replace(
            record,
            tool=tool.name,
            tool_version=tool.version,
            digest=digest,
            outcome=verdict.outcome,
            reason=verdict.reason,
            rule=verdict.rule,
            risk=verdict.risk,
            repaired=repaired,
            playbook=playbook is not None,
            undoes=playbook is not None and playbook.on_failure == "undo",
            terms=verdict.terms,
            approved_by=call.approvals[-1].approver.name if verdict.reason == "approved" else None,
            args=proposal.args,
            origin=proposal.origin,
            message=verdict.message,
        )
    )
    if tool.built_in and verdict.outcome == "allow":
        job.add(waits.of_call(record.step, proposal.args, job.now))
