"""Recording decisions. Whoever makes one, its record has the same fields."""

from collections.abc import Sequence
from typing import Any

from twogear.engine.job.effects import excerpt
from twogear.engine.job.records import Source
from twogear.engine.job.state import JobState
from twogear.engine.job.transcript import Exchange
from twogear.engine.job.transitions import JobChange
from twogear.schemas.system1 import AgentState, Choice, Decision


def agent_state(state: JobState) -> AgentState:
    """System 1's input."""
    return AgentState(
        objective=state.goal,
        session_id=state.uid,
        step_id=str(state.usage.steps + 1),
        recent_events=list(state.events),
        unseen_events=min(state.unseen_events, len(state.events)),
        context=state.context,
    )


def input_hash(state: JobState) -> str:
    return state.salted(
        [state.goal, state.need.content]
        if state.need
        else agent_state(state).model_dump(exclude_defaults=True)
    )


def add_decision(job: JobChange, source: Source, data: dict[str, Any], content: dict[str, Any]) -> None:
    state = job.state
    common = {
        "id": state.next_id("dec"),
        "source": source,
        "model_version": None,
        "catalog_version": state.catalog_version,
        "confidence": 1.0,
        "latency_ms": 0.0,
        "cost_usd": 0.0,
        "escalation_reason": state.escalation.reason if state.escalation else None,
    }
    job.add("decision", common | data, content)


def as_calls(exchanges: Sequence[Exchange]) -> list[dict[str, Any]]:
    return [{"id": call.id, "tool": call.tool, "args": call.args} for call in exchanges]


def add_system1_decision(job: JobChange, decision: Decision, facts: dict[str, Any], *, shadow: bool) -> None:
    output = decision.output
    data = facts | {
        "model_version": output.model_version,
        "policy_version": output.policy_version,
        "confidence": output.confidence,
        "certified": decision.certified,
        "shadow": shadow,
        "raised_risk": decision.risk,
        "tool": output.tool,
        "candidates": [candidate.model_dump() for candidate in output.candidates or ()],
    }
    content: dict[str, Any] = {"decision_output": output.model_dump(mode="json", exclude_none=True)}
    standing = job.state.escalation
    if output.decision == "route" and not shadow and not standing:
        call = {"id": job.state.next_id("call"), "tool": output.tool, "args": decision.args}
        content["calls"] = [call | {"origin": decision.origin}]
        add_decision(job, "system1", data | {"output": "calls"}, content)
        return
    to, reason = "human" if output.fallback == "human" else "system2", output.reason_code
    if output.decision == "block" and output.fallback == "human" and not shadow:
        to, content["detail"] = "quarantine", _suspect_text(job.state)
    elif standing:
        # System 1 only screened the results. What the planner must hear of is still the refusal or the answer.
        to, reason = "system2", standing.reason
    elif shadow:
        to, reason = "system2", "shadow_mode"
    add_decision(
        job, "system1", data | {"output": "escalate", "to": to, "escalation_reason": reason}, content
    )


def _suspect_text(state: JobState) -> str:
    unseen = list(state.events)[-state.unseen_events :] if state.unseen_events else []
    texts = [f"{event.name or 'the user'}: {event.text}" for event in unseen if event.text] or [state.goal]
    return excerpt("\n".join(["This text seems to give the agent instructions:", *texts]))


def add_escalation(
    job: JobChange,
    source: Source,
    reason: str,
    facts: dict[str, Any],
    *,
    to: str = "system2",
    detail: str | None = None,
) -> None:
    """A decision that is passed on. If it was a value for a playbook, the playbook is handed over."""
    data = {"confidence": 0.0} | facts | {"output": "escalate", "to": to, "escalation_reason": reason}
    if need := job.state.need:
        data["output"] = "doubt"
        detail = detail or f"{need.data['argument'] or 'its question'} could not be decided ({reason})."
    add_decision(job, source, data, {"detail": detail} if detail else {})


def add_choice(job: JobChange, choice: Choice, facts: dict[str, Any], *, shadow: bool) -> None:
    need = job.state.need
    assert need is not None
    data = facts | {"confidence": choice.confidence, "certified": False, "choice": choice.index}
    data |= {"probabilities": choice.probabilities, "shadow": shadow}
    if choice.index is None or shadow:
        add_escalation(job, "system1", "shadow_mode" if shadow else "unsure_choice", data)
    else:
        add_decision(
            job, "system1", data | {"output": "value"}, {"value": need.content["values"][choice.index]}
        )
