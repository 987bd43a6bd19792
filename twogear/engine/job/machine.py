"""What a job does next, given its state."""

from twogear.engine.job import inbox
from twogear.engine.job.commands import Activity, Command
from twogear.engine.job.records import CancelRequested, Ended, Expired, Held, LlmFailed, Pinned
from twogear.engine.job.state import Backoff, Ending, JobState
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Definition

PATIENCE = 3
"""How many times in a row a job puts up with the same call, a refused turn or a malformed reply."""

# A signal ends a hold at once. The timer is for a lost signal, and for holds that nobody signals.
_RECHECK_SECONDS = {"same_call_unresolved": 5.0}
_DEFAULT_RECHECK_SECONDS = 300.0


def due(state: JobState, now: float) -> Activity | None:
    """The kind of work that there is to do at this moment, if any."""
    backoff = state.wait(Backoff)
    return None if state.ended or state.item or (backoff and now < backoff.until) else _work(state)


def _work(state: JobState) -> Activity:
    if state.need:
        return "plan" if state.need.kind == "generate" else "decide"
    if state.call:
        return "gate" if state.call.phase in ("proposed", "asking", "playing") else "execute"
    return "plan" if state.escalation and not state.awaits_screening else "decide"


def next_command(state: JobState, now: float) -> Command:
    if item := state.item:
        after = None if item.until is None else max(item.until - now, 0.01)
        return Command("record", after, waits_for=f"a person ({item.kind} {item.id})")
    if held := state.held:
        return Command(_work(state), _RECHECK_SECONDS.get(held, _DEFAULT_RECHECK_SECONDS), waits_for=held)
    if (backoff := state.wait(Backoff)) and backoff.until > now:
        return Command(_work(state), backoff.until - now, waits_for="the next attempt")
    return Command(_work(state), summary=_summary(state))


def _summary(state: JobState) -> str:
    """For Temporal's UI. Only a name that the gate has passed is the agent file's, and not a model's text."""
    call = state.call
    return f"{call.verdict.tool}, step {call.id}" if call and call.verdict else ""


def pin(job: JobChange, definition: Definition) -> None:
    job.add(
        Pinned(
            agent_version=definition.version,
            catalog_version=definition.catalog_version,
            budget=definition.budget.model_dump(),
            has_planner=definition.has_planner,
            longest_call=max((tool.timeout for tool in definition.tools.values()), default=0.0),
        )
    )


def hold(job: JobChange, reason: str) -> None:
    job.found_held = True
    if job.state.held != reason:
        job.add(Held(reason=reason))


def request_cancel(job: JobChange, reason: str, *, by: str | None) -> None:
    if not job.state.ending:
        job.add(CancelRequested(reason=reason, by=by))
    settle(job)


def expire(job: JobChange) -> None:
    """Record what the passing of time has decided."""
    item = job.state.item
    if item and item.until is not None and job.now >= item.until:
        job.add(Expired(item=item.id))


def settle(job: JobChange) -> None:
    """Record whatever follows from the state alone: an expiry, a question for a person, the end."""
    state = job.state
    if state.ended:
        return
    expire(job)
    if ending := state.ending or _stop_condition(state):
        # A write in flight is seen to its end, so that the record says what it did.
        if not (state.call and state.call.is_write_in_flight):
            end(job, ending)
    elif not state.item:
        _ask_if_needed(job)


def _stop_condition(state: JobState) -> Ending | None:
    call = state.call
    if state.item or state.reservation or not state.agent_version:
        return None
    if call and (call.phase == "claimed" or call.doubt):
        return None  # Finding out what a write did comes before any budget.
    reason = state.usage.exceeded(state.budget, steps=0 if call and call.id else 1)
    if not call and state.limits.rounds and state.rounds >= state.limits.rounds:
        reason = "budget_steps"
    elif state.malformed_replies > PATIENCE:
        reason = "malformed_replies"
    elif state.refused_turns > PATIENCE or state.asked_after_rejection >= PATIENCE:
        reason = "repeated_refusals"
    elif call and not call.id and state.repeats >= PATIENCE and call.fingerprint == state.last_run:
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
    state, call = job.state, job.state.call
    if lost := state.reservation:
        job.add(
            LlmFailed(
                cause="abandoned",
                tokens=lost.tokens,
                cost_usd=lost.cost_usd,
                unpriced_tokens=lost.unpriced_tokens,
            )
        )
    job.add(
        Ended(
            status=ending.status,
            stop_reason=ending.stop_reason,
            completed_by=ending.completed_by,
            verified=ending.verified,
            unresolved_step=call.id if call and (call.doubt or call.is_write_in_flight) else None,
            usage=state.usage.summary(),
            output=ending.output,
            error=ending.error,
        )
    )
