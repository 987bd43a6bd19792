"""What a job does next, given its state."""

from dataclasses import replace

from twogear.engine.job import inbox
from twogear.engine.job import records as r
from twogear.engine.job.commands import Activity, Command
from twogear.engine.job.state import Backoff, Ending, JobState, NextCheck, OpenChildren, Timer
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Definition
from twogear.engine.templates import excerpt

PATIENCE = 3
"""How many times in a row a job puts up with the same call, a refused turn or a malformed reply."""

# A signal ends a hold at once. The timer is for a lost signal, and for holds that nobody signals.
HOLD_SECONDS = 30.0
_RESERVED_ELSEWHERE_SECONDS = 1.0


def due(state: JobState, now: float) -> Activity | None:
    """The kind of work that there is to do at this moment, if any."""
    pause = state.wait(Backoff) or state.wait(NextCheck)
    return None if state.ended or _is_waiting(state) or (pause and now < pause.until) else _work(state)


def _is_waiting(state: JobState) -> bool:
    """For something other than its own next attempt. A check goes on beside the item that it may close."""
    checks = state.wait(NextCheck) or (state.call and state.call.is_checking)
    return bool((state.item and not checks) or state.wait(Timer) or state.wait(OpenChildren))


def _work(state: JobState) -> Activity:
    if undo_is_next(state):
        return "gate"
    if state.need:
        return "plan" if state.need.kind == "generate" else "decide"
    if state.call:
        return "gate" if state.call.phase in ("proposed", "asking", "playing") else "execute"
    return "plan" if state.escalation and not state.awaits_screening else "decide"


def undo_is_next(state: JobState) -> bool:
    """An unknown outcome is settled first, and each undo before the next."""
    call = state.call
    if not state.must_undo or call is None:
        return state.must_undo
    return state.set_aside is None and not (
        call.is_write_in_flight or call.phase in ("unknown", "undecidable")
    )


def deadline(state: JobState) -> float | None:
    """When the job's wait for a person, a time or an event runs out."""
    item, timer = state.item, state.wait(Timer)
    return item.asked.expires_at if item else timer.until if timer else None


def next_command(job: JobChange) -> Command:
    state, item = job.state, job.state.item
    waits_for = f"a person ({item.kind} {item.id})" if item else state.held or ""
    if _is_waiting(state):
        until = deadline(state)
        return Command("record", None if until is None else max(until - job.now, 0.01), waits_for=waits_for)
    pause = state.wait(Backoff) or state.wait(NextCheck)
    after = max(pause.until - job.now if pause else 0.0, job.pause or 0.0)
    # Only a name that the gate has passed is the agent file's, and not a model's text.
    call = state.call
    summary = f"{call.verdict.tool}, step {call.id}" if call and call.verdict else ""
    return Command(
        _work(state), after, summary=summary, waits_for=waits_for or ("the next attempt" if after else "")
    )


def pin(job: JobChange, definition: Definition) -> None:
    job.add(
        r.Pinned(
            agent_version=definition.version,
            catalog_version=definition.catalog_version,
            budget=definition.budget.model_dump(),
            has_planner=definition.has_planner,
            longest_call=max((tool.timeout for tool in definition.tools.values()), default=0.0),
        )
    )


def hold(job: JobChange, reason: str, retry_in: float = HOLD_SECONDS) -> None:
    job.pause = retry_in
    if job.state.held != reason:
        job.add(r.Held(reason=reason))


def stop_at_budget(job: JobChange, reason: str) -> None:
    """Unless the lack comes from what related jobs have only set aside, most of which they will give back."""
    if job.state.usage.elsewhere.reserved_tokens and reason in ("budget_tokens", "budget_cost"):
        job.pause = _RESERVED_ELSEWHERE_SECONDS
    else:
        end(job, Ending("stopped", reason))


def request_cancel(job: JobChange, reason: str, *, by: str | None) -> None:
    if not job.state.ending:
        job.add(r.CancelRequested(reason=reason, by=by))
    settle(job)


def expire(job: JobChange) -> None:
    """Record what the passing of time, or an event that has come, decides."""
    state, item, timer = job.state, job.state.item, job.state.wait(Timer)
    if item and item.asked.expires_at is not None and job.now >= item.asked.expires_at:
        job.add(r.Expired(item=item.id))
    elif timer and any(event.name == timer.event for event in state.mailbox):
        job.add(r.WaitEnded(outcome="event"))
    elif timer and timer.until is not None and job.now >= timer.until:
        job.add(r.WaitEnded(outcome="elapsed"))


def settle(job: JobChange) -> None:
    """Record whatever follows from the state alone: an expiry, a question for a person, the end."""
    state = job.state
    if state.ended:
        return
    expire(job)
    ending = state.ending or _stop_condition(state)
    if ending is None or state.must_undo:
        _ask_if_needed(job)
    # A write in flight, and any child, is seen to its end, so that the record says what it did.
    elif not ((state.call and state.call.is_write_in_flight) or state.wait(OpenChildren)):
        end(job, ending)


def _stop_condition(state: JobState) -> Ending | None:
    call = state.call
    if _is_waiting(state) or state.reservation or not state.agent_version or state.children:
        return None
    if call and (call.phase == "claimed" or call.doubt):
        return None  # Finding out what a write did comes before any budget.
    is_new = not (call and (call.id or call.purpose))
    reason = state.usage.exceeded(state.budget, steps=int(is_new))
    if not call and state.limits.rounds and state.rounds >= state.limits.rounds:
        reason = "budget_steps"
    elif state.malformed_replies > PATIENCE:
        reason = "malformed_replies"
    elif state.refused_turns > PATIENCE or state.asked_after_rejection >= PATIENCE:
        reason = "repeated_refusals"
    elif call and is_new and state.repeats >= PATIENCE and call.fingerprint == state.last_run:
        reason = "repeated_call"
    return Ending("stopped", reason) if reason else None


def _ask_if_needed(job: JobChange) -> None:
    state, call, escalation = job.state, job.state.call, job.state.escalation
    if state.item:
        return
    if call and call.phase == "undecidable":
        inbox.ask_for_outcome(job, call)
    elif call and call.exchange.tool == ASK_USER and call.source == "system2":
        inbox.ask_question(job, call)
    elif (
        escalation
        and state.agent_version
        and state.phase == "deciding"
        and (escalation.to != "system2" or not state.has_planner)
    ):
        inbox.ask_to_take_over(job, escalation)


def abandon_request(job: JobChange) -> None:
    """An LLM request that nobody waits for any longer may still be billed."""
    if lost := job.state.reservation:
        job.add(
            r.LlmFailed(
                cause="abandoned",
                tokens=lost.tokens,
                cost_usd=lost.cost_usd,
                unpriced_tokens=lost.unpriced_tokens,
            )
        )


def end(job: JobChange, ending: Ending) -> None:
    state, call = job.state, job.state.call
    abandon_request(job)
    record = r.Ended(
        status=ending.status,
        stop_reason=ending.stop_reason,
        completed_by=ending.completed_by,
        verified=ending.verified,
        unresolved_step=call.id if call and (call.doubt or call.is_write_in_flight) else None,
        usage=state.usage.summary(),
        output=ending.output,
        error=ending.error,
        result=ending.result,
        edited=list(state.edited),
    )
    if state.set_aside is not None:
        record = _with_undoing(state, record)
    elif ending.status == "stopped" and can_be_undone(state):
        standing = "Its writes stand. Retry it to go on, or cancel it to undo them."
        record = replace(record, error=" ".join(filter(None, [record.error, standing])))
    if state.notes:
        job.add(state.notes.at(record))
    job.add(record)


def can_be_undone(state: JobState) -> bool:
    left = (write.undo and not (write.undoes or write.undone) for write in state.sent.values())
    return bool(state.frame and state.frame.undoes and any(left))


def _with_undoing(state: JobState, record: r.Ended) -> r.Ended:
    writes = [
        (step, each)
        for step, each in reversed(state.sent.items())
        if each.outcome == "ok" and not each.undoes
    ]
    lines = [
        f"Undone: {each.tool} (step {step})."
        if each.undone
        else f"Not undone: {each.tool} (step {step}). {each.undo_failure or 'No undo is known for it.'}"
        for step, each in writes
    ]
    if children := state.completed_children:
        listed = excerpt(", ".join(each.job or "" for each in children), 1000)
        lines.append(f"Not undone: the writes of the child jobs that completed, {listed}.")
    return replace(
        record,
        undone=[r.Write(step=step, tool=each.tool) for step, each in writes if each.undone],
        not_undone=[r.Write(step=step, tool=each.tool) for step, each in writes if not each.undone]
        + children,
        error="\n".join(filter(None, [record.error, *lines])) or None,
    )
