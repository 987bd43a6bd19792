"""Transitions of a playbook under way: its loops, values, waits and children."""

from datetime import UTC, datetime

from twogear.engine.job import records as r
from twogear.engine.job.state import Child, Children, Ending, Escalation, Frame, JobState, OpenChildren, Timer
from twogear.engine.job.transitions.calls import complete, look_again, settle
from twogear.engine.templates import as_text, excerpt
from twogear.schemas.system1 import Event


def playing(state: JobState) -> Frame:
    """The playbook goes on, so its newest result has passed."""
    assert state.frame is not None
    state.frame.unexamined = state.frame.reread = None
    return state.frame


def loop_begun(state: JobState, record: r.LoopBegun) -> None:
    frame = playing(state)
    frame.items, frame.results[frame.position] = record.items, []
    if not frame.items:
        frame.move_on()


def step_skipped(state: JobState, record: r.StepSkipped) -> None:
    playing(state).move_on()


def value_needed(state: JobState, record: r.ValueNeeded) -> None:
    playing(state).need = record


def supply(state: JobState, record: r.Decided) -> None:
    frame = playing(state)
    assert frame.need is not None
    argument, frame.need = frame.need.argument, None
    while state.turns and state.turns[-1].feedback:  # Failed tries at this value say nothing about the next.
        state.turns.pop()
        state.turn_count, state.malformed_replies = state.turn_count - 1, max(state.malformed_replies - 1, 0)
    if record.output == "doubt":
        frame.trouble = (record.escalation_reason or "", record.detail or "")
        return
    state.usage.decided_by[record.source] += 1
    frame.guessed |= record.source == "system1"
    if argument is None:
        frame.results[frame.position] = record.value
        frame.move_on()
    else:
        frame.supplied[argument] = record.value


def wait_begun(state: JobState, record: r.WaitBegun) -> None:
    if state.frame:
        playing(state)
    state.wait_for(Timer(record.until, record.event))


def wait_ended(state: JobState, record: r.WaitEnded) -> None:
    timer, payload = state.wait(Timer), None
    assert timer is not None
    state.stop_waiting(Timer)
    # Looking or reminding again after a wait is no loop.
    state.last_run = state.last_write = ""
    told = "The time is up" if timer.event is None else f"The event {timer.event} did not come in time"
    if record.outcome == "event":
        event = next(each for each in state.mailbox if each.name == timer.event)
        state.mailbox.remove(event)
        state.informed_by.add(event.by)
        payload, told = event.payload, f"The event {event.name} came, with {excerpt(as_text(event.payload))}"
        state.provenance.add_context({"event": payload})
    told += f". It is now {datetime.fromtimestamp(state.last_at, UTC).isoformat(timespec='seconds')}."
    if state.frame:
        state.frame.log.append(f"wait -> {told}")
        state.frame.take(payload)
        look_again(state)
        return
    state.turn_had_result = True
    state.note(Event(type="tool_result", name=state.calls[0].exchange.tool, status="ok", text=told))
    if state.calls[0].final:
        complete(state, Ending("completed", output=told, completed_by="code", result=payload))
    settle(state, told)


def watch_children(state: JobState) -> None:
    children = state.children
    if children and children.open and (state.ending or not children.can_start_one):
        state.wait_for(OpenChildren())
    else:
        state.stop_waiting(OpenChildren)


def children_begun(state: JobState, record: r.ChildrenBegun) -> None:
    frame = playing(state)
    state.usage.children += len(record.calls)
    frame.children = Children(record.calls, record.parallel)


def child_started(state: JobState, record: r.ChildStarted) -> None:
    children = state.children
    assert children is not None
    if record.again:
        children.started[record.index] = Child(record.uid, record.job)
        children.to_retry = [index for index in children.to_retry if index != record.index]
    else:
        children.started.append(Child(record.uid, record.job))
        state.child_count += 1
    children.places[record.uid] = record.index
    children.open.add(record.uid)
    watch_children(state)


def child_ended(state: JobState, record: r.ChildEnded) -> None:
    children = state.children
    assert children is not None
    children.open.remove(record.uid)
    children.started[children.places[record.uid]] = Child(
        record.uid, record.job, record.status, record.stop_reason, record.result, record.handed_over
    )
    call = children.calls[children.places[record.uid]]
    if frame := state.frame:
        frame.log.append(
            f"{call.tool}({excerpt(as_text(call.args), 500)}) as the job {record.job} -> {record.status}"
        )
    if record.status == "completed":
        state.completed_children.append(r.Write(step=state.calls[0].id, tool=call.tool, job=record.job))
    if record.stop_reason in ("budget_steps", "budget_tokens", "budget_cost"):
        children.exhausted = record.stop_reason
    watch_children(state)


def children_ended(state: JobState, record: r.ChildrenEnded) -> None:
    frame = playing(state)
    frame.children = None
    for read in frame.expectations.values():
        read.touched = True
    frame.take(record.result)


def playbook_ended(state: JobState, record: r.PlaybookEnded) -> None:
    frame, reason = state.frame, f"playbook_{record.reason}"
    assert frame is not None
    while state.calls[0].phase != "playing":
        state.calls.popleft()  # A call that was approved on a reading that no longer holds.
    call = state.calls[0]
    if record.outcome == "failed":
        # The frame stays, for the undoing and for a retry.
        state.ending = state.ending or Ending("failed", reason, error=record.told)
        return
    state.frame = None
    if record.outcome == "handed_over":
        state.handed_over_writes |= frame.writes
        state.last_refusal = Escalation(reason, detail=record.told)
    else:
        state.turn_had_result = True
        if call.ends_the_job:
            verified = bool(record.verified)
            complete(
                state,
                Ending("completed", None, record.reply, "code", verified=verified, result=record.result),
            )
    settle(state, record.told)
