"""Putting a job's next call to the gate, and recording the verdict."""

from dataclasses import dataclass, replace

from twogear.engine.arguments.repair import repair
from twogear.engine.arguments.validation import normalize
from twogear.engine.job import machine
from twogear.engine.job.records import Judged
from twogear.engine.job.state import Call, Ending, JobState, fingerprint_of
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import History, Proposal, Tenant, judge
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition, Tool


@dataclass(frozen=True)
class Terms:
    """What a job runs under at this moment."""

    definition: Definition
    policy: Policy
    tenant: Tenant
    raises_risk: bool = True
    """Off only to replay a verdict of release 0.1, which raised the risk of System 1's calls alone."""


def _proposal(state: JobState, call: Call, tool: Tool, terms: Terms) -> tuple[Proposal, bool]:
    """The call as it will be judged, shown and run, and whether its arguments had to be repaired."""
    args, origin, repaired = normalize(call.exchange.args), state.origins(call), False
    if call.source == "system2":
        mended, changed, issues = repair(tool, args, state.context)
        # A missing value is filled, and an option respelled. A value of the wrong type goes back to the planner.
        same_types = all(args.get(name) is None or type(args[name]) is type(mended[name]) for name in changed)
        if changed and not issues and same_types:
            args, origin, repaired = mended, origin | changed, True
    proposal = Proposal(tool, args, origin, call.source, request=state.goal if terms.raises_risk else None)
    if route := call.route:
        confidence = route.confidence if call.source == "system1" else 1.0
        proposal = replace(proposal, confidence=confidence, certified=bool(route.certified))
        proposal = replace(proposal, assurance=route.assurance, risk=route.raised_risk)
    return proposal, repaired


def _history(state: JobState, call: Call, proposal: Proposal, digest: str) -> History:
    fingerprint = fingerprint_of(proposal.tool.name, proposal.args)
    return History(
        rejected=fingerprint in state.rejected,
        just_done=fingerprint == state.last_write or fingerprint in state.handed_over_writes,
        done_before=fingerprint in state.writes,
        shown=call.sent_for_approval,
        approved=call.approved_digest == digest,
        sent_by_another=call.has_duplicate,
        guessed=bool(state.frame and state.frame.guessed),
    )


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
    verdict = judge(
        proposal, terms.policy, terms.tenant, state.context, _history(state, call, proposal, digest)
    )
    over_budget = state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd)
    if over_budget and verdict.outcome in ("allow", "approval") and not call.doubt:
        machine.end(job, Ending("stopped", over_budget))
        return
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
            playbook=tool.name in terms.definition.playbooks,
            approved_by=call.approved_by if verdict.reason == "approved" else None,
            args=proposal.args,
            origin=proposal.origin,
            message=verdict.message,
        )
    )


def unsure(proposal: Proposal, policy: Policy) -> None:
    """`judge` does this now."""
