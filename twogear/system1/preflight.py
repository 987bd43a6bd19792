"""A decision outside a job: the router's prediction, put through the gate and the state's own limits."""

from pathlib import Path
from typing import Any

from twogear.engine.arguments.repair import repair
from twogear.engine.arguments.validation import argument_fault, schema_fault
from twogear.engine.canonical import version_of
from twogear.engine.policy.gate import Proposal, Tenant, judge
from twogear.engine.policy.risk import higher, is_destructive
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import Floors, PolicySpec, Risk
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState, CatalogEntry, Decision, DecisionOutput, Event
from twogear.system1.compiler import compile_state
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import RememberingEncoder, load_encoder
from twogear.system1.router import MORE_LIKELY_THAN_NOT, Query, Router
from twogear.system1.trained import fit_router

Refusal = tuple[str, str]
"""An outcome of the gate, and a reason code."""

_ACTIONS: dict[str, dict[str, Any]] = {
    "block": {"decision": "block", "fallback": "none"},
    "approval": {"decision": "escalate", "fallback": "human"},
    "escalate": {"decision": "escalate", "fallback": "system2"},
}


class Preflight:
    def __init__(self, router: Router, policy: Policy | None = None) -> None:
        """With no policy, that of an agent file which has none."""
        self.router, self._policy_version = router, policy.version if policy else "none"
        floors = Floors(low=0, medium=0) if router.max_error >= 1 else Floors()
        self._policy = policy or Policy(PolicySpec(confidence_floor=floors))

    def decide(self, state: AgentState) -> DecisionOutput:
        audit_id = f"dec_{version_of([repr(state), self.router.version, self._policy_version])}"
        query = Query(state, audit_id, self._policy_version, offered=self._offered(state))
        (decision,) = self.router.decide_many([query])
        output, last = decision.output, next(reversed(state.recent_events), None)
        if self.router.stale or output.reason_code == "instruction_text":
            pass
        elif last and last.type == "tool_call" and last.status in (None, "proposed", "pending"):
            output = self._validated(state, last, output)
        else:
            output = self._checked(query, decision)
        spent = state.budget.tokens_left is not None and state.budget.tokens_left <= 0
        if spent and output.decision in ("escalate", "noop"):
            return output.model_copy(update={"fallback": "human"})
        return output

    def _checked(self, query: Query, decision: Decision) -> DecisionOutput:
        state, output = query.state, decision.output
        if decision.likeliest is None:
            return output
        tool = self._tool(decision.likeliest, state)
        if refusal := _prohibition(state, tool, tool.rules.risk):
            sure = output.confidence >= max(MORE_LIKELY_THAN_NOT, state.policy.confidence_floor or 0)
            return _refused(output, refusal if sure else ("escalate", refusal[1]))
        # The request may be for a tool that the model lacks.
        if output.reason_code != "no_matching_tool" and self._differs_from_model(state):
            return _refused(output, ("escalate", "stale_model"))
        if output.decision != "route":
            return output
        if output.confidence < (state.policy.confidence_floor or 0):
            return _refused(output, ("escalate", "low_confidence"))
        return self._judged(state, tool, decision)

    def _validated(self, state: AgentState, call: Event, stamped: DecisionOutput) -> DecisionOutput:
        """Rules decide this, hence the confidence. It says nothing of whether the tool is the right one."""
        tool = self._tool(call.name or "", state)
        args, origins, issues = repair(tool, call.args or {}, state.context)
        reason = "schema_issues" if issues else "arguments_repaired" if origins else "arguments_valid"
        output = stamped.model_copy(
            update={"decision": "validate", "reason_code": reason, "confidence": 1.0, "candidates": []}
            | {"tool": tool.name, "args_template": None if issues else args, "issues": issues or None}
            | {"fallback": "system2" if issues else "none", "assurance": None}
        )
        if refusal := _prohibition(state, tool, tool.rules.risk):
            return _refused(output, refusal)
        if tool.name not in ({entry.name for entry in state.tool_catalog} or self.router.tools):
            return _refused(output, ("block", "unknown_tool")).model_copy(update={"fallback": "system2"})
        return output if issues else self._judged(state, tool, Decision(output, args, origins))

    def _judged(self, state: AgentState, tool: Tool, call: Decision) -> DecisionOutput:
        output, entries = call.output, _entries(state, tool.name)
        if any(argument_fault(call.args, entry.input_schema) for entry in entries if entry.input_schema):
            return _refused(output, ("escalate", "invalid_argument"))
        proposal = Proposal(
            tool,
            call.args,
            {name: call.origin.get(name, "generated") for name in call.args},
            "system1" if output.decision == "route" else "system2",
            output.confidence,
            assurance=output.assurance,
            risk=call.risk,
            request=compile_state(state).words,
        )
        verdict = judge(proposal, self._policy, Tenant("default"), state.context)
        refusal = _prohibition(state, tool, verdict.risk)
        if not refusal and verdict.outcome != "block":
            mode = state.policy.destructive_action_mode
            if mode == "escalate" and is_destructive(tool, verdict.risk):
                refusal = "approval", "destructive_action"
            elif any(entry.requires_confirmation for entry in entries):
                refusal = "approval", "needs_confirmation"
        if refusal or verdict.outcome != "allow":
            return _refused(output, refusal or (verdict.outcome, verdict.reason))
        raised = output.decision == "route" and verdict.risk != tool.rules.risk
        return output.model_copy(update={"reason_code": "risk_raised"}) if raised else output

    def _offered(self, state: AgentState) -> dict[str, Tool] | None:
        if not (state.tool_catalog or state.policy.forbidden_tools):
            return None
        names = {entry.name for entry in state.tool_catalog} or set(self.router.tools)
        return {name: self._tool(name, state) for name in names if not _is_forbidden(state, name)}

    def _tool(self, name: str, state: AgentState) -> Tool:
        """With the highest risk and cost that anyone gave it, and the catalog's schema if it has none."""
        tool = self.router.tools.get(name) or Tool(descriptor=Descriptor(name=name))
        if not (entries := _entries(state, name)):
            return tool
        descriptor, schema = tool.descriptor, entries[0].input_schema
        if schema and not descriptor.input_schema.get("properties") and not schema_fault(schema):
            descriptor = descriptor.model_copy(update={"input_schema": schema})
        raised: dict[str, Any] = {"risk": higher(tool.rules.risk, *(entry.risk for entry in entries))}
        raised["cost_usd"] = max([tool.rules.cost_usd, *(entry.cost_usd for entry in entries)])
        rules = tool.rules.model_copy(update=raised)
        return Tool(descriptor=descriptor, rules=rules, server=tool.server or entries[0].mcp_server)

    def _differs_from_model(self, state: AgentState) -> bool:
        known = self.router.tools
        return any(
            entry.name not in known
            or entry.description not in (None, "", known[entry.name].descriptor.description)
            for entry in state.tool_catalog
            if not _is_forbidden(state, entry.name)
        )


def _entries(state: AgentState, name: str) -> list[CatalogEntry]:
    return [entry for entry in state.tool_catalog if entry.name == name]


def _is_forbidden(state: AgentState, name: str) -> bool:
    return any(each.strip().casefold() == name.casefold() for each in state.policy.forbidden_tools)


def _prohibition(state: AgentState, tool: Tool, risk: Risk) -> Refusal | None:
    limits = state.policy
    if _is_forbidden(state, tool.name):
        return "block", "forbidden_tool"
    if limits.max_cost_usd is not None and tool.rules.cost_usd > limits.max_cost_usd:
        return "block", "over_cost_limit"
    if limits.destructive_action_mode == "block" and is_destructive(tool, risk):
        return "block", "destructive_action"
    return None


def _refused(output: DecisionOutput, refusal: Refusal) -> DecisionOutput:
    """It names no tool, so that a loop which only looks at `tool` runs nothing."""
    cleared = dict.fromkeys(("tool", "args_template", "assurance", "issues"))
    return output.model_copy(update=_ACTIONS[refusal[0]] | {"reason_code": refusal[1]} | cleared)


class OwnCatalogs:
    """Decides each state among the tools that it lists, from their names and descriptions alone."""

    def __init__(self, cache: Path, policy: Policy | None, max_error: float) -> None:
        self._encoder = RememberingEncoder(load_encoder(None, cache))
        self._policy, self._max_error = policy, max_error
        self._fitted: dict[str, Preflight] = {}

    def decide(self, state: AgentState) -> DecisionOutput:
        entries = [entry.model_dump() for entry in state.tool_catalog]
        if (key := repr(entries)) not in self._fitted:
            tools = tools_from(entries, "tool_catalog")
            router = fit_router(self._encoder, tools, [], max_error=self._max_error)
            self._fitted[key] = Preflight(router, self._policy)
        return self._fitted[key].decide(state)
