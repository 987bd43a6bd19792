"""Transitions of a job as a whole: its start, what reaches it from outside, its end, and a retry."""

from collections import deque

from twogear.engine.job import records as r
from twogear.engine.job.conversation import Notes
from twogear.engine.job.encoding import Record
from twogear.engine.job.state import Ending, Escalation, Hold, Item, JobState, Timer
from twogear.engine.job.transcript import Message
from twogear.engine.job.transitions.calls import look_again, send_back
from twogear.engine.job.transitions.playbooks import watch_children
from twogear.engine.spec.agent import Budget
from twogear.schemas.system1 import Event


def no_change(state: JobState, record: Record) -> None:
    pass


def started(state: JobState, record: r.Started) -> None:
    state.id, state.agent, state.parent = record.job, record.agent, record.parent
    state.started_by, state.started_locally = record.by, record.local
    state.goal, state.context, state.salt = record.goal, record.context, record.salt
    state.task, state.limits, state.thread = record.task, record.limits, record.conversation or record.session
    state.budget_changes, state.within = dict(record.budget), record.within
    state.asked_by, state.informed_by = record.asked_by, set(record.authors)
    state.notes, state.in_session = Notes(record) if state.thread else None, record.session is not None
    state.provenance.add_context(state.context)
    if not record.external:
        state.provenance.add_user_text(state.goal)
    hear_of(state, state.task.earlier)


def hear_of(state: JobState, earlier: list[Message]) -> None:
    seen = state.provenance
    for message in earlier:
        # An earlier answer may repeat what a tool said.
        (seen.add_user_text if message["role"] == "user" else seen.add_tool_text)(message["text"])


def pinned(state: JobState, record: r.Pinned) -> None:
    state.agent_version, state.catalog_version = record.agent_version, record.catalog_version
    state.has_planner, state.longest_call = record.has_planner, record.longest_call
    set_budget(state, Budget.model_validate(record.budget))
    send_back(state)


def set_budget(state: JobState, of_agent: Budget) -> None:
    seconds = min(of_agent.time, state.limits.seconds or of_agent.time)
    state.budget = of_agent.model_copy(update={"time": seconds} | state.budget_changes)


def held(state: JobState, record: r.Held) -> None:
    state.wait_for(Hold(record.reason))
    look_again(state)
    if state.call and record.reason == "same_call_unresolved":
        state.call.held_behind = True


def restored(state: JobState, record: r.Restored) -> None:
    state.restored = True


def event_received(state: JobState, record: r.EventReceived) -> None:
    state.keys.add(record.key or "")
    state.mailbox.append(record)


def steered(state: JobState, record: r.Steered) -> None:
    state.keys.add(record.key or "")
    state.messages.append(record.text)
    state.steered_by.add(record.by)
    state.provenance.add_user_text(record.text)
    state.note(Event(type="user_message", text=record.text))
    if not (state.calls or state.reservation):
        # Whatever System 1 is working out, it has not read this. An LLM's reply is paid for, and is kept.
        state.escalation, state.ticket = state.escalation or Escalation("user_message"), state.records


def cancel_requested(state: JobState, record: r.CancelRequested) -> None:
    state.ending = Ending("cancelled", record.reason)
    state.stop_waiting(Item, Timer)
    watch_children(state)


def undo_begun(state: JobState, record: r.UndoBegun) -> None:
    assert state.frame is not None
    while state.calls[0].phase != "playing":
        state.calls.popleft()
    state.set_aside, state.calls, state.frame.need, state.waits = list(state.calls), deque(), None, []


def ended(state: JobState, record: r.Ended) -> None:
    state.ending = Ending(
        record.status,
        record.stop_reason,
        record.output,
        record.completed_by,
        record.error,
        record.verified,
        record.result,
    )
    state.ended, state.waits = True, []


def retried(state: JobState, record: r.Retried) -> None:
    state.ended, state.ending, state.rejected = False, None, set()
    state.budget_changes |= record.budget
    state.budget = state.budget.model_copy(update=record.budget)
    state.limits = r.Limits()
    state.malformed_replies = state.refused_turns = state.asked_after_rejection = state.repeats = 0
    if state.set_aside is not None:
        state.calls, state.set_aside = deque(state.set_aside), None
    for write in state.sent.values():
        write.undo_failure = None
    if frame := state.frame:
        frame.trouble, frame.reread, frame.retried = None, None, True
        if frame.unexamined and any(
            read.position == frame.unexamined[0] for read in frame.expectations.values()
        ):
            frame.unexamined = None  # That read is about to be repeated.
    if children := state.children:
        # If it was the budget that ran out, the children that failed for reasons of their own stay as they are.
        children.to_retry = [
            index
            for index, child in enumerate(children.started)
            if child.status in ("failed", "stopped")
            and (not children.exhausted or (child.stop_reason or "").startswith("budget_"))
        ]
        children.exhausted = None
        watch_children(state)
    look_again(state)
    send_back(state)
