"""The `validate` action: checking a call that somebody else has proposed."""

from collections.abc import Mapping

from twogear.engine.catalog import Descriptor, Tool
from twogear.engine.contracts import AgentState, Decision, Event
from twogear.engine.repair import repair
from twogear.engine.risk import higher, raised_risk
from twogear.system1 import limits
from twogear.system1.outputs import Refusal, output_of, refused


def proposed_call(state: AgentState) -> Event | None:
    last = state.recent_events[-1] if state.recent_events else None
    return (
        last if last and last.type == "tool_call" and last.status in (None, "proposed", "pending") else None
    )


def validate(state: AgentState, call: Event, tools: Mapping[str, Tool], stamp: dict[str, str]) -> Decision:
    """Rules decide this, hence the confidence. It says nothing of whether the tool is the right one."""
    name = call.name or ""
    tool = tools.get(name) or Tool(descriptor=Descriptor(name=name))
    tool = limits.as_offered(state, tool)
    args, origins, issues = repair(tool, call.args or {}, state.context)
    raised = raised_risk(tool, args, state.context)
    risk = higher(tool.rules.risk, raised)
    refusal = limits.prohibition(state, tool, risk)
    if not refusal and name not in limits.offered(state, tools):
        refusal = Refusal("unknown_tool", "block")
    if not refusal and not issues:
        refusal = limits.schema_refusal(state, tool, args) or limits.need_of_person(state, tool, risk)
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
