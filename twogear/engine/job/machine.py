"""What a job does next, given its state."""

from twogear.engine.job import inbox
from twogear.engine.job.commands import Activity, Command
from twogear.engine.job.state import Ending, JobState
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Definition

PATIENCE = 3
"""How many times in a row a job puts up with the same call, a refused turn or a malformed reply."""

# A signal ends a hold at once. The timer is for a lost signal, and for holds that nobody signals.
_RECHECK_SECONDS = {"same_call_unresolved": 5.0}
_DEFAULT_RECHECK_SECONDS = 300.0


def due(state: JobState, now: float) -> Activity | None:
    """The activity that has work to do at this moment, if any."""
    if state.ended or state.item or now < state.not_before:
        return None
    return _activity(state)


def _activity(state: JobState) -> Activity:
    if state.need:
        return "plan" if state.need.data["kind"] == "generate" else "decide"
    if state.call:
        return "gate" if state.call.phase in ("proposed", "playing") else "execute"
    return "plan" if state.escalation and not state.awaits_screening else "decide"


def next_command(state: JobState, now: float) -> Command:
    if state.item:
        expires_at = state.item.expires_at
        return Command("record", after=None if expires_at is None else max(expires_at - now, 0.01))
    if state.held:
        return Command(_activity(state), after=_RECHECK_SECONDS.get(state.held, _DEFAULT_RECHECK_SECONDS))
    return Command(_activity(state), after=max(0.0, state.not_before - now))


def pin(job: JobChange, definition: Definition) -> None:
    job.add(
        "pinned",
        {
            "agent_version": definition.version,
            "catalog_version": definition.catalog_version,
            "budget": definition.budget.model_dump(),
            "has_planner": definition.has_planner,
            "longest_call": max((tool.timeout for tool in definition.tools.values()), default=0.0),
        },
    )


def hold(job: JobChange, reason: str) -> None:
    job.found_held = True
    if job.state.held != reason:
        job.add("held", {"reason": reason})


def request_cancel(job: JobChange, reason: str, *, by: str | None) -> None:
    if not job.state.ending:
        job.add("cancel_requested", {"reason": reason, "by": by})


def settle(job: JobChange) -> None:
    """Record whatever follows from the state alone: an expiry, a question for a person, the end."""
    state = job.state
    if state.ended:
        return
    if state.item and state.item.expires_at is not None and job.now >= state.item.expires_at:
        job.add("expired", {"item": state.item.id})
    if ending := state.ending or _stop_condition(state):
        call = state.call
        # A write in flight is seen to its end, so that the record says what it did.
        if not (call and call.phase == "claimed" and call.effect != "read"):
            end(job, ending)
    elif not state.item:
        _ask_if_needed(job)


def _stop_condition(state: JobState) -> Ending | None:
    call = state.call
    if state.item or state.reservation or not state.agent_version:
        return None
    if call and (call.phase == "claimed" or call.doubt):
        return None  # Finding out what a write did comes before any budget.
    reason = state.usage.exceeded(state.budget, steps=0 if call and call.step else 1)
    if not call and state.task.rounds and state.rounds >= state.task.rounds:
        reason = "budget_steps"
    elif state.malformed_replies > PATIENCE:
        reason = "malformed_replies"
    elif state.refused_turns > PATIENCE or state.asked_after_rejection >= PATIENCE:
        reason = "repeated_refusals"
    elif call and not call.step and state.repeats >= PATIENCE and call.fingerprint == state.last_run:
        reason = "repeated_call"
    return Ending("stopped", reason) if reason else None


def _ask_if_needed(job: JobChange) -> None:
    call, escalation = job.state.call, job.state.escalation
    if call:
        if call.phase == "undecidable":
            inbox.ask_for_outcome(job, call)
        elif call.exchange.tool == ASK_USER and call.source == "system2":
            inbox.ask_question(job, call)
    elif escalation and (escalation.to != "system2" or not job.state.has_planner):
        inbox.ask_to_take_over(job, escalation)


def end(job: JobChange, ending: Ending) -> None:
    state = job.state
    if state.reservation:
        job.add("llm_failed", {"cause": "abandoned", **state.reservation})
    call = state.call
    in_doubt = call and (call.doubt or (call.phase == "claimed" and call.effect != "read"))
    job.add(
        "ended",
        {
            "status": ending.status,
            "stop_reason": ending.stop_reason,
            "completed_by": ending.completed_by,
            "verified": ending.verified,
            "unresolved_step": call.step if call and in_doubt else None,
            "usage": state.usage.summary(),
        },
        {"output": ending.output, "error": ending.error},
    )
