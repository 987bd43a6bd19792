"""The one gate. Every call passes it, whoever proposed it, and it fails closed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from twogear.engine.arguments.amounts import as_numbers
from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.policy.risk import higher, raised_risk
from twogear.engine.policy.roles import Principal
from twogear.engine.policy.rules import ConditionError, Policy
from twogear.engine.spec.agent import Approval, Risk, RuleApproval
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
class Quorum:
    role: str | None = None
    count: int = 1


@dataclass(frozen=True)
class ApprovalTerms:
    quorums: list[Quorum]
    """All must be met. One person may count towards several."""
    expires: float | None = None
    four_eyes: bool = False
    requester: bool = False


@dataclass(frozen=True)
class Approver:
    name: str
    roles: frozenset[str]
    interest: Literal["requester", "author"] | None = None
    """Their own part in the call. A requester is an author too."""


@dataclass(frozen=True)
class History:
    """What the job knows that bears on this call."""

    results: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Its successful calls, by tool."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    rejected: bool = False
    took_effect: bool = False
    """An earlier attempt at this call has answered late."""
    just_done: bool = False
    done_before: bool = False
    shown: bool = False
    """It has been sent for approval."""
    approvers: Sequence[Approver] = ()
    sent_by_another: bool = False
    guessed: bool = False
    """It rests on a choice of System 1's whose error is not bounded."""
    overtaken: bool = False
    """It is a write that was planned before the user's latest message."""
    restored: bool = False
    """It is a write that may have been made since the backup that the database was restored from."""


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    message: str = ""
    rule: int | None = None
    """The position in the policy of the rule that decided."""
    risk: Risk = "low"
    terms: ApprovalTerms | None = None
    """Who must approve."""


def combined(approvals: Sequence[Approval]) -> ApprovalTerms:
    return ApprovalTerms(
        list(dict.fromkeys(Quorum(each.role, each.count) for each in approvals)),
        min((each.expires for each in approvals if each.expires), default=None),
        any(each.four_eyes for each in approvals),
        all(each.requester for each in approvals),
    )


def lacking(terms: ApprovalTerms, approvers: Sequence[Approver]) -> list[Quorum]:
    """How many more people of each role must approve."""
    barred = ("requester", "author") if terms.four_eyes else () if terms.requester else ("requester",)
    people = [Principal("", each.name, each.roles) for each in approvers if each.interest not in barred]
    counts = [
        len({who.name for who in people if not each.role or who.has(each.role)}) for each in terms.quorums
    ]
    return [
        Quorum(each.role, each.count - had)
        for each, had in zip(terms.quorums, counts, strict=True)
        if had < each.count
    ]


def judge(
    proposal: Proposal,
    policy: Policy,
    tenant: Tenant,
    context: dict[str, Any],
    history: History | None = None,
) -> Verdict:
    """An unsure guess is withdrawn. Of the rest, block beats approval, which beats escalation, which beats allow."""
    history, tool = history or History(), proposal.tool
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
    if verdict is None:
        ruled = _by_policy(proposal, risk, policy, tenant, context, history)
        terms = ruled.terms or combined([tool.rules.approval_terms])
        verdict = _in_light_of(history, proposal, ruled, terms)
        verdict = replace(verdict, terms=terms if verdict.outcome == "approval" else None)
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
    proposal: Proposal, risk: Risk, policy: Policy, tenant: Tenant, context: dict[str, Any], history: History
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
    approvals = [rules.approval_terms] if rules.needs_approval_at(risk) else []
    for index, (rule, condition) in enumerate(zip(policy.spec.rules, policy.conditions, strict=True)):
        if rule.then == "escalate_system2" and proposal.source != "system1":
            continue
        try:
            if not condition.holds(values | {"results": _results(rule.condition, proposal.tool, history)}):
                continue
        except ConditionError as error:
            return Verdict("block", "rule_error", f"the rule `{rule.condition}` failed: {error}", index)
        if isinstance(rule.then, RuleApproval) or rule.then == "escalate_human":
            approvals.append(
                rule.then.approval if isinstance(rule.then, RuleApproval) else rules.approval_terms
            )
        matched.setdefault("escalate_human" if isinstance(rule.then, RuleApproval) else rule.then, index)

    def by_rule(outcome: Outcome, index: int) -> Verdict:
        rule = policy.spec.rules[index]
        return Verdict(outcome, "policy_rule", rule.message or f"the rule `{rule.condition}` applies", index)

    if "block" in matched:
        return by_rule("block", matched["block"])
    if approvals:
        by_tool = Verdict("approval", "needs_approval", f"this tool needs approval (its risk is {risk})")
        verdict = by_rule("approval", matched["escalate_human"]) if "escalate_human" in matched else by_tool
        return replace(verdict, terms=combined(approvals))
    if "escalate_system2" in matched:
        return by_rule("escalate", matched["escalate_system2"])
    return Verdict("allow", "within_policy")


def _results(condition: str, tool: Tool, history: History) -> dict[str, list[dict[str, Any]]]:
    """Amounts are numbers here, as in `args`. In a result, they are the fields that the proposed tool takes as such."""

    def exact(values: Any, by: Tool) -> Any:
        return (
            normalize(as_numbers(values, by.descriptor.input_schema)) if isinstance(values, dict) else values
        )

    return {
        name: [
            {
                "args": exact(each["args"], history.tools.get(name, tool)),
                "result": exact(each["result"], tool),
            }
            for each in history.results.get(name, [])
        ]
        for name in ([tool.name, *tools_named_in(condition)] if "results" in condition else [])
    }


def tools_named_in(condition: str) -> list[str]:
    """Those whose `results` a rule reads."""
    found = re.findall(r"""\bresults\s*(?:\.\s*(\w+)|\[\s*['"]([^'"]+))""", condition)
    return [plain or quoted for plain, quoted in found]


def _in_light_of(history: History, proposal: Proposal, verdict: Verdict, terms: ApprovalTerms) -> Verdict:
    by_machine = proposal.source != "human"
    if verdict.outcome == "block":
        return verdict
    if by_machine and history.rejected:
        return Verdict("block", "already_rejected", "a person has rejected this very call")
    if history.took_effect or (by_machine and history.just_done):
        return Verdict("block", "already_done", "this very call has already succeeded, and is not repeated")
    if history.overtaken:
        why = "the user has sent a message since this call was planned. Read it, and ask again if it still stands"
        return Verdict("escalate" if proposal.source == "system1" else "block", "user_message", why)
    if history.restored:
        why = "the database was restored from a backup, and this call may have been made since. If so, reject it"
        return Verdict("approval", "restored", why)
    if not lacking(terms, history.approvers):
        return Verdict("allow", "approved")
    if history.approvers and verdict.outcome == "approval":
        return verdict
    if history.shown:
        return Verdict(
            "approval", "approval_void", "the call, its tool or its summary has changed since it was shown"
        )
    if history.sent_by_another:
        why = "another job sent this very call and lost its answer. It has taken effect there, or may have"
        return Verdict("approval", "unresolved_twin", why)
    if verdict.outcome != "escalate" and history.done_before:
        why = "this job, or one of its family, has already made this very call, and it took effect"
        return Verdict("approval", "repeated_write", why)
    if verdict.outcome == "allow" and history.guessed and proposal.tool.rules.risk != "low":
        why = "it rests on a choice of System 1's whose error is not bounded"
        return Verdict("approval", "uncertified_choice", why)
    return verdict
