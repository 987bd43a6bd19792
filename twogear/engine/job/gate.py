"""The one gate. Every call passes it, whoever proposed it, and it fails closed."""

from dataclasses import dataclass
from typing import Any, Literal

from twogear.engine.arguments.repair import repair
from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.job import inbox, machine
from twogear.engine.job.records import Source
from twogear.engine.job.state import Call, Ending, JobState, fingerprint_of
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.rules import ConditionError, Policy
from twogear.engine.spec.agent import Approval
from twogear.engine.spec.catalog import Definition, Tool
from twogear.schemas.system1 import Origin


@dataclass(frozen=True)
class Tenant:
    id: str
    scope: str = "default"


@dataclass(frozen=True)
class Proposal:
    tool: Tool
    args: dict[str, Any]
    origin: dict[str, Origin]
    source: Source
    confidence: float = 1.0
    certified: bool = False


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["allow", "escalate", "approval", "block"]
    reason: str
    message: str = ""
    rule: int | None = None
    """The position in the policy of the rule that decided."""


def unsure(proposal: Proposal, policy: Policy) -> Verdict | None:
    if proposal.source != "system1":
        return None
    risk = proposal.tool.rules.risk
    if not proposal.certified and risk != "low":
        return Verdict("escalate", "uncertified", "too few labels to let System 1 take this risk")
    floor = policy.spec.confidence_floor.for_risk(risk)
    if not proposal.confidence >= floor:
        return Verdict("escalate", "low_confidence", f"the floor for {risk} risk is {floor}")
    return None


def judge(proposal: Proposal, policy: Policy, tenant: Tenant, context: dict[str, Any]) -> Verdict:
    """Block beats approval, which beats escalation, which beats allow."""
    rules = proposal.tool.rules
    if fault := argument_fault(proposal.args, proposal.tool.descriptor.input_schema):
        return Verdict("block", "invalid_arguments", fault)
    if rules.scope not in ("default", tenant.scope):
        return Verdict("block", "out_of_scope", f"this tenant does not have the scope {rules.scope!r}")
    values = {
        "tool": proposal.tool.name,
        "args": proposal.args,
        "origin": proposal.origin,
        "risk": rules.risk,
        "source": proposal.source,
        "confidence": float(proposal.confidence),
        "estimated_cost_usd": float(rules.cost_usd),
        "mcp_scope": rules.scope,
        "tenant": {"id": tenant.id, "scope": tenant.scope},
        "context": context,
    }
    matched: dict[str, int] = {}
    for index, (rule, condition) in enumerate(zip(policy.spec.rules, policy.conditions, strict=True)):
        if rule.then == "escalate_system2" and proposal.source != "system1":
            continue
        try:
            if condition.holds(values):
                matched.setdefault(rule.then, index)
        except ConditionError as error:
            return Verdict("block", "rule_error", f"the rule `{rule.condition}` failed: {error}", index)

    def by_rule(outcome: Literal["escalate", "approval", "block"], index: int) -> Verdict:
        return Verdict(
            outcome, "policy_rule", f"the rule `{policy.spec.rules[index].condition}` applies", index
        )

    if "block" in matched:
        return by_rule("block", matched["block"])
    if "escalate_human" in matched:
        return by_rule("approval", matched["escalate_human"])
    if rules.needs_approval:
        return Verdict("approval", "needs_approval", f"this tool needs approval (its risk is {rules.risk})")
    if "escalate_system2" in matched:
        return by_rule("escalate", matched["escalate_system2"])
    return Verdict("allow", "within_policy")


def approval_terms(tool: Tool) -> Approval:
    return tool.rules.approval if isinstance(tool.rules.approval, Approval) else Approval()


def origins(state: JobState, call: Call) -> dict[str, Origin]:
    """System 1 and an editor say where their values came from. The planner's are traced."""
    args = call.exchange.args
    return {name: call.origin.get(name) or state.provenance.origin_of(args[name]) for name in args}


def _proposal(state: JobState, call: Call, tool: Tool) -> tuple[Proposal, bool]:
    """The call as it will be judged, shown and run, and whether its arguments had to be repaired."""
    args, origin = normalize(call.exchange.args), origins(state, call)
    repaired = False
    if call.source == "system2":
        mended, changed, issues = repair(tool, args, state.context)
        # A missing value is filled, and an option respelled. A value of the wrong type goes back to the planner.
        if (
            changed
            and not issues
            and all(args.get(name) is None or type(args[name]) is type(mended[name]) for name in changed)
        ):
            args, origin, repaired = mended, origin | changed, True
    if call.raised_risk:
        waived = tool.rules.approval == "none"
        raised = {"risk": call.raised_risk} | (
            {"approval": None} if waived and call.raised_risk == "critical" else {}
        )
        tool = Tool(
            descriptor=tool.descriptor, rules=tool.rules.model_copy(update=raised), server=tool.server
        )
    return Proposal(tool, args, origin, call.source, call.confidence, call.certified), repaired


def _in_light_of_job(
    state: JobState, call: Call, proposal: Proposal, verdict: Verdict, digest: str
) -> Verdict:
    tool = proposal.tool
    if verdict.outcome == "block":
        return verdict
    fingerprint, by_machine = fingerprint_of(tool.name, proposal.args), call.source != "human"
    if by_machine and fingerprint in state.rejected:
        return Verdict("block", "already_rejected", "a person has rejected this very call")
    if by_machine and (fingerprint == state.last_write or fingerprint in state.handed_over_writes):
        return Verdict("block", "already_done", "this very call has already succeeded, and is not repeated")
    if call.approved_digest == digest:
        return Verdict("allow", "approved")
    if call.sent_for_approval:
        return Verdict(
            "approval", "approval_void", "the call or its tool has changed since it was first shown"
        )
    if call.has_twin:
        return Verdict(
            "approval",
            "unresolved_twin",
            "a job that has ended sent this very call, and its outcome is unknown",
        )
    if verdict.outcome != "escalate" and by_machine and fingerprint in state.writes:
        return Verdict("approval", "repeated_write", "this job has made this very call before")
    if verdict.outcome == "allow" and state.run and state.run.guessed and tool.rules.risk != "low":
        return Verdict(
            "approval", "uncertified_choice", "it rests on a choice of System 1's whose error is not bounded"
        )
    return verdict


def gate(job: JobChange, definition: Definition, policy: Policy, tenant: Tenant) -> None:
    """Judge the job's next call, and record the verdict."""
    state = job.state
    call = state.calls[0]
    step, args = call.step or state.usage.steps + 1, normalize(call.exchange.args)
    data: dict[str, Any] = {"step": step, "source": call.source, "policy_version": policy.version}
    tool = definition.tools.get(call.exchange.tool)
    if tool is None:
        # The name is the proposer's own text, so it belongs with the content.
        why: dict[str, Any] = {
            "args": args,
            "message": f"there is no tool named {call.exchange.tool[:100]!r}",
        }
        job.add("verdict", {**data, "tool": None, "outcome": "block", "reason": "unknown_tool"}, why)
        return
    proposal, repaired = _proposal(state, call, tool)
    args = proposal.args
    digest = state.call_digest(step, tool, args)
    verdict = (None if call.sent_for_approval else unsure(proposal, policy)) or _in_light_of_job(
        state, call, proposal, judge(proposal, policy, tenant, state.context), digest
    )
    over_budget = state.usage.exceeded(state.budget, cost_usd=tool.rules.cost_usd)
    if over_budget and verdict.outcome in ("allow", "approval") and not call.doubt:
        machine.end(job, Ending("stopped", over_budget))
        return
    data |= {"tool": tool.name, "tool_version": tool.version, "digest": digest, "tenant_scope": tenant.scope}
    data |= {"outcome": verdict.outcome, "reason": verdict.reason, "rule": verdict.rule}
    if repaired:
        data["repaired"] = True
    if tool.name in definition.playbooks:
        data["playbook"] = True
    if verdict.reason == "approved":
        data["approved_by"] = call.approved_by
    why = {"args": args, "origin": proposal.origin, "message": verdict.message}
    job.add("verdict", data, why)
    if verdict.outcome == "approval":
        inbox.ask_for_approval(job, call, approval_terms(tool), data, why)
