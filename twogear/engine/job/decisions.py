"""Recording decisions. Each begins as a `draft`, to which its maker adds what it knows."""

from collections.abc import Sequence
from dataclasses import replace

from twogear.engine.job.encoding import encode
from twogear.engine.job.records import Decided, ProposedCall, Purpose, Ranked, Recipient, Source
from twogear.engine.job.state import JobState
from twogear.engine.job.transcript import Exchange
from twogear.engine.job.transitions import JobChange
from twogear.engine.templates import excerpt
from twogear.schemas.system1 import AgentState, Choice, Decision


def agent_state(state: JobState) -> AgentState:
    """System 1's input."""
    return AgentState(
        objective=state.goal,
        session_id=state.uid,
        step_id=str(state.usage.steps + 1),
        recent_events=list(state.events),
        unseen_events=min(state.unscreened, len(state.events)),
        context=state.context,
    )


def input_hash(state: JobState) -> str:
    need = state.need
    return state.salted(
        [state.goal, encode(need)[1]] if need else agent_state(state).model_dump(exclude_defaults=True)
    )


def draft(state: JobState, source: Source, policy_version: str) -> Decided:
    return Decided(
        id=state.next_id("dec"),
        source=source,
        output="escalate",
        catalog_version=state.catalog_version,
        policy_version=policy_version,
        escalation_reason=state.escalation.reason if state.escalation else None,
    )


def as_calls(exchanges: Sequence[Exchange]) -> list[ProposedCall]:
    return [ProposedCall(id=call.id, tool=call.tool, args=call.args) for call in exchanges]


def add_call_for(
    job: JobChange, purpose: Purpose, serves: int, call: ProposedCall, policy_version: str
) -> None:
    """A call that code makes for the sake of another step."""
    state = job.state
    record = replace(
        draft(state, "code", policy_version), output="step", purpose=purpose, serves=serves, tool=call.tool
    )
    job.add(
        replace(record, input_hash=state.salted(call.args), calls=[replace(call, id=state.next_id("call"))])
    )


def add_system1_decision(job: JobChange, decision: Decision, draft: Decided, *, shadow: bool) -> None:
    state, output = job.state, decision.output
    record = replace(
        draft,
        model_version=output.model_version,
        confidence=output.confidence,
        certified=decision.certified,
        assurance=decision.assurance,
        familiar=decision.familiar,
        shadow=shadow,
        raised_risk=decision.risk,
        tool=output.tool,
        candidates=[Ranked(tool=each.tool, probability=each.probability) for each in output.candidates or ()],
        decision_output=output.model_dump(exclude_none=True),
    )
    sampled = draft.sampled and state.has_planner
    if output.decision == "route" and output.tool and not (shadow or sampled or state.escalation):
        call = ProposedCall(
            id=state.next_id("call"), tool=output.tool, args=decision.args, origin=decision.origin
        )
        job.add(replace(record, output="calls", calls=[call]))
        return
    to: Recipient = "human" if output.fallback == "human" else "system2"
    reason, detail = output.reason_code, None
    if output.decision == "block" and output.fallback == "human" and not shadow:
        to, detail = "quarantine", _suspect_text(state)
    elif state.escalation:
        # System 1 only screened the results. What the planner must hear of is still the refusal or the answer.
        to, reason = "system2", state.escalation.reason
    elif shadow:
        to, reason = "system2", "shadow_mode"
    elif sampled and to == "system2":
        reason = "sampled"
    job.add(replace(record, output="escalate", to=to, escalation_reason=reason, detail=detail))


def _suspect_text(state: JobState) -> str:
    new = state.events[-state.unscreened :] if state.unscreened else []
    texts = [f"{event.name or 'the user'}: {event.text}" for event in new if event.text] or [state.goal]
    return excerpt("\n".join(["This text seems to give the agent instructions:", *texts]))


def add_escalation(
    job: JobChange,
    draft: Decided,
    reason: str,
    *,
    to: Recipient = "system2",
    detail: str | None = None,
    confidence: float = 0.0,
) -> None:
    """A decision that is passed on. If it was a value for a playbook, the playbook is handed over."""
    record = replace(
        draft, output="escalate", to=to, escalation_reason=reason, detail=detail, confidence=confidence
    )
    if need := job.state.need:
        detail = detail or f"{need.argument or 'its question'} could not be decided ({reason})."
        record = replace(record, output="doubt", detail=detail)
    job.add(record)


def add_choice(job: JobChange, choice: Choice, draft: Decided, *, shadow: bool) -> None:
    need = job.state.need
    assert need is not None
    record = replace(
        draft, certified=False, choice=choice.index, probabilities=choice.probabilities, shadow=shadow
    )
    if choice.index is None or shadow:
        add_escalation(
            job, record, "shadow_mode" if shadow else "unsure_choice", confidence=choice.confidence
        )
    else:
        job.add(
            replace(record, output="value", confidence=choice.confidence, value=need.values[choice.index])
        )
