"""The one gate. Every call passes it, whoever proposed it, and it fails closed."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from twogear.engine.arguments.amounts import as_numbers
from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.policy.risk import higher, raised_risk
from twogear.engine.policy.rules import ConditionError, Policy
from twogear.engine.spec.agent import Risk
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Origin

Outcome = Literal["allow", "escalate", "approval", "block"]


@dataclass(frozen=True)
class Tenant:
    id: str
    scope: str = "default"


@dataclass(frozen=True)
class Proposal:
    tool: Tool
    args: dict[str, Any]
    origin: dict[str, Origin]
    source: str
    confidence: float = 1.0
    certified: bool = False
    assurance: str | None = None
    """Why System 1 may take the call."""
    risk: Risk | None = None
    """The class that System 1 puts the call in, if that is above its tool's."""
    request: str | None = ""
    """The user's text. None leaves the risk as it is given, as release 0.1's verdicts did."""


@dataclass(frozen=True)
class History:
    """What the job knows of this very call."""

    rejected: bool = False
    just_done: bool = False
    done_before: bool = False
    shown: bool = False
    """It has been sent for approval."""
    approved: bool = False
    sent_by_another: bool = False
    guessed: bool = False
    """It rests on a choice of System 1's whose error is not bounded."""


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    message: str = ""
    rule: int | None = None
    """The position in the policy of the rule that decided."""
    risk: Risk = "low"


def judge(
    proposal: Proposal,
    policy: Policy,
    tenant: Tenant,
    context: dict[str, Any],
    history: History | None = None,
) -> Verdict:
    """An unsure guess is withdrawn. Of the rest, block beats approval, which beats escalation, which beats allow."""
    history, tool = history or History(), proposal.tool
    # System 1's rating is of its own arguments, so an invalid call has none worth computing.
    fault = argument_fault(proposal.args, tool.descriptor.input_schema)
    reach = (
        None
        if fault or proposal.request is None
        else raised_risk(tool, proposal.args, context, proposal.request)
    )
    risk = higher(tool.rules.risk, proposal.risk, reach)
    verdict = None if history.shown else _unsure(proposal, risk, policy)
    if verdict is None and fault:
        verdict = Verdict("block", "invalid_arguments", fault)
    verdict = verdict or _in_light_of(history, proposal, _by_policy(proposal, risk, policy, tenant, context))
    return replace(verdict, risk=risk)


def _unsure(proposal: Proposal, risk: Risk, policy: Policy) -> Verdict | None:
    if proposal.source != "system1":
        return None
    if not (proposal.certified or proposal.assurance or risk == "low"):
        return Verdict("escalate", "uncertified", "nothing shows that System 1 may take this risk")
    floor = policy.spec.confidence_floor.for_risk(risk, certified=proposal.assurance == "certified")
    if not proposal.confidence >= floor:
        return Verdict("escalate", "low_confidence", f"the floor for {risk} risk is {floor}")
    return None


def _by_policy(
    proposal: Proposal, risk: Risk, policy: Policy, tenant: Tenant, context: dict[str, Any]
) -> Verdict:
    rules = proposal.tool.rules
    if rules.scope not in ("default", tenant.scope):
        return Verdict("block", "out_of_scope", f"this tenant does not have the scope {rules.scope!r}")
    values = {
        "tool": proposal.tool.name,
        "args": normalize(as_numbers(proposal.args, proposal.tool.descriptor.input_schema)),
        "origin": proposal.origin,
        "risk": risk,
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

    def by_rule(outcome: Outcome, index: int) -> Verdict:
        return Verdict(
            outcome, "policy_rule", f"the rule `{policy.spec.rules[index].condition}` applies", index
        )

    if "block" in matched:
        return by_rule("block", matched["block"])
    if "escalate_human" in matched:
        return by_rule("approval", matched["escalate_human"])
    if rules.needs_approval_at(risk):
        return Verdict("approval", "needs_approval", f"this tool needs approval (its risk is {risk})")
    if "escalate_system2" in matched:
        return by_rule("escalate", matched["escalate_system2"])
    return Verdict("allow", "within_policy")


def _in_light_of(history: History, proposal: Proposal, verdict: Verdict) -> Verdict:
    by_machine = proposal.source != "human"
    if verdict.outcome == "block":
        return verdict
    if by_machine and history.rejected:
        return Verdict("block", "already_rejected", "a person has rejected this very call")
    if by_machine and history.just_done:
        return Verdict("block", "already_done", "this very call has already succeeded, and is not repeated")
    if history.approved:
        return Verdict("allow", "approved")
    if history.shown:
        return Verdict(
            "approval", "approval_void", "the call or its tool has changed since it was first shown"
        )
    if history.sent_by_another:
        why = "a job that has ended sent this very call, and its outcome is unknown"
        return Verdict("approval", "unresolved_twin", why)
    if verdict.outcome != "escalate" and by_machine and history.done_before:
        return Verdict("approval", "repeated_write", "this job has made this very call before")
    if verdict.outcome == "allow" and history.guessed and proposal.tool.rules.risk != "low":
        why = "it rests on a choice of System 1's whose error is not bounded"
        return Verdict("approval", "uncertified_choice", why)
    return verdict
