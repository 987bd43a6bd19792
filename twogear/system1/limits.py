"""The limits that a state brings along, which the gate does not see. They can only tighten."""

from collections.abc import Collection
from typing import Any

from twogear.engine.catalog import Tool
from twogear.engine.contracts import AgentState, CatalogEntry
from twogear.engine.risk import higher, is_destructive
from twogear.engine.schemas import argument_fault, schema_fault
from twogear.engine.spec import Risk
from twogear.system1.outputs import Refusal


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
