"""Checking a call against the limits that a state brings along, and writing the `DecisionOutput`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from twogear.engine.arguments.repair import repair
from twogear.engine.arguments.validation import argument_fault, schema_fault
from twogear.engine.policy.risk import higher, is_destructive, raised_risk
from twogear.engine.spec.agent import Risk
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState, CatalogEntry, Decision, DecisionOutput, Event


@dataclass(frozen=True)
class Refusal:
    reason: str
    action: Literal["escalate", "block", "noop"] = "escalate"
    fallback: Literal["none", "system2", "human"] = "system2"


def output_of(action: str, reason: str, **fields: Any) -> DecisionOutput:
    return DecisionOutput.model_validate({"decision": action, "reason_code": reason} | fields)


def refused(state: AgentState, refusal: Refusal, confidence: float, **fields: Any) -> DecisionOutput:
    spent = state.budget.tokens_left is not None and state.budget.tokens_left <= 0
    fallback = "human" if spent and refusal.action != "block" else refusal.fallback
    return output_of(refusal.action, refusal.reason, confidence=confidence, fallback=fallback, **fields)


def offered(state: AgentState, known: Collection[str]) -> set[str]:
    listed = {entry.name for entry in state.tool_catalog} or set(known)
    return listed - set(state.policy.forbidden_tools)


def _entries_for(state: AgentState, tool: Tool) -> list[CatalogEntry]:
    return [entry for entry in state.tool_catalog if entry.name == tool.name]


def declared_risk(state: AgentState, tool: Tool) -> Risk:
    return higher(tool.rules.risk, *(entry.risk for entry in _entries_for(state, tool)))


def as_offered(state: AgentState, tool: Tool) -> Tool:
    """With the catalog's risk if that is higher, and its schema and server if the tool has none."""
    if not (entries := _entries_for(state, tool)):
        return tool
    descriptor, schema = tool.descriptor, entries[0].input_schema
    if schema and not descriptor.input_schema.get("properties") and not schema_fault(schema):
        descriptor = descriptor.model_copy(update={"input_schema": schema})
    rules = tool.rules.model_copy(update={"risk": declared_risk(state, tool)})
    return Tool(descriptor=descriptor, rules=rules, server=tool.server or entries[0].mcp_server)


def schema_refusal(state: AgentState, tool: Tool, args: dict[str, Any]) -> Refusal | None:
    schemas = (entry.input_schema for entry in _entries_for(state, tool) if entry.input_schema)
    return Refusal("invalid_argument") if any(argument_fault(args, schema) for schema in schemas) else None


def prohibition(state: AgentState, tool: Tool, risk: Risk) -> Refusal | None:
    policy = state.policy
    cost = max([tool.rules.cost_usd, *(entry.cost_usd for entry in _entries_for(state, tool))])
    if tool.name in policy.forbidden_tools:
        return Refusal("forbidden_tool", "block", "none")
    if policy.max_cost_usd is not None and cost > policy.max_cost_usd:
        return Refusal("over_cost_limit", "block", "none")
    if policy.destructive_action_mode == "block" and is_destructive(tool, risk):
        return Refusal("destructive_action", "block", "none")
    return None


def need_of_person(state: AgentState, tool: Tool, risk: Risk) -> Refusal | None:
    if state.policy.destructive_action_mode == "escalate" and is_destructive(tool, risk):
        return Refusal("destructive_action", fallback="human")
    if any(entry.requires_confirmation for entry in _entries_for(state, tool)):
        return Refusal("needs_confirmation", fallback="human")
    return None


def proposed_call(state: AgentState) -> Event | None:
    last = state.recent_events[-1] if state.recent_events else None
    return (
        last if last and last.type == "tool_call" and last.status in (None, "proposed", "pending") else None
    )


def validate(state: AgentState, call: Event, tools: Mapping[str, Tool], stamp: dict[str, str]) -> Decision:
    """Rules decide this, hence the confidence. It says nothing of whether the tool is the right one."""
    name = call.name or ""
    tool = tools.get(name) or Tool(descriptor=Descriptor(name=name))
    tool = as_offered(state, tool)
    args, origins, issues = repair(tool, call.args or {}, state.context)
    raised = raised_risk(tool, args, state.context)
    risk = higher(tool.rules.risk, raised)
    refusal = prohibition(state, tool, risk)
    if not refusal and name not in offered(state, tools):
        refusal = Refusal("unknown_tool", "block")
    if not refusal and not issues:
        refusal = schema_refusal(state, tool, args) or need_of_person(state, tool, risk)
    if refusal:
        return Decision(refused(state, refusal, 1.0, candidates=[], **stamp), risk=raised)
    output = output_of(
        "validate",
        "schema_issues" if issues else "arguments_repaired" if origins else "arguments_valid",
        tool=name,
        args_template=None if issues else args,
        confidence=1.0,
        fallback="system2" if issues else "none",
        issues=issues or None,
        candidates=[],
        **stamp,
    )
    return Decision(output, {} if issues else args, origins, risk=raised)
