"""Transitions of a call.

A call goes  proposed -> allowed -> claimed -> settled.  It leaves `proposed` only by a verdict, and
returns there whenever what was judged has changed. From `claimed`, a write with no clear answer goes
to `unknown` or `undecidable`, and is sent again only when its tool's entry or a person says so.
"""

from typing import Any

from twogear.engine.job import records as r
from twogear.engine.job.state import (
    Call,
    Delegation,
    Ending,
    Escalation,
    Expectation,
    Frame,
    Item,
    JobState,
    NextCheck,
    SentWrite,
)
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Event


def send_back(state: JobState) -> None:
    """A call that was allowed is judged again."""
    if state.call and state.call.phase == "allowed" and state.held not in ("timer", "event"):
        state.call.phase, state.ticket = "proposed", state.records


def propose_again(call: Call) -> None:
    """A write in doubt is known not to have happened."""
    call.phase, call.doubt, call.is_checking = "proposed", None, False


def look_again(state: JobState) -> None:
    """After a wait, what a playbook has read may no longer be so."""
    if state.frame and not (state.call and state.call.purpose):
        for expectation in state.frame.expectations.values():
            expectation.stale = True


def take_up(state: JobState, call: Call, call_id: int) -> None:
    if not call.id:
        state.usage.decided_by[call.source] += not call.purpose
        call.id = state.last_call_id = call_id


def judged(state: JobState, record: r.Judged) -> None:
    call = state.calls[0]
    if record.outcome == "escalate" and not call.id:
        # System 1's guess is withdrawn. It was no step, and the planner sees it only as a candidate.
        state.calls.clear()
        state.turns.pop()
        state.turn_count -= 1
        state.rounds -= 1
        state.escalation = Escalation(record.reason)
        return
    take_up(state, call, record.step)
    call.verdict, call.exchange.args = record, record.args
    if record.repaired:
        call.changed_by, call.origin = "The schema check", record.origin
    if record.outcome == "allow" and record.playbook:
        call.phase = "playing"
        state.frame = Frame(call.exchange.tool, record.args, record.origin, call.id, record.undoes)
    elif record.outcome == "allow":
        call.phase = "allowed"
    elif record.outcome == "approval":
        call.phase, call.sent_for_approval, call.terms = "asking", True, record.terms
        if record.reason == "restored":
            call.approvals = []
    else:
        state.asked_after_rejection += record.reason == "already_rejected"
        if call.final and not call.doubt:
            state.ending = state.ending or Ending("stopped", "blocked", error=record.message)
        refuse(state, "blocked", f"Blocked ({record.reason}): {record.message}")


def rejudged(state: JobState, record: r.Rejudged) -> None:
    call = state.calls[0]
    call.phase = "proposed"
    if record.has_twin:
        call.has_duplicate, call.sent_for_approval, call.approvals = True, False, []
    call.done_in_family |= record.repeated
    if record.stale:
        look_again(state)


def refuse(state: JobState, reason: str, told: str) -> None:
    if (call := state.calls[0]).doubt:
        # It may not be sent again, but an earlier attempt may have taken effect. Somebody must find out.
        call.phase = "undecidable"
        return
    if not call.purpose:
        state.last_refusal = Escalation(reason, detail=told)
    settle(state, told)


def complete(state: JobState, ending: Ending) -> None:
    """End with what code has written, unless the planner has a message to read or a schema to fill."""
    planner_needed = state.messages or (state.task.output and ending.result is None)
    if state.calls[0].final or not (state.has_planner and planner_needed):
        state.ending = state.ending or ending


def settle(state: JobState, told: str, result: r.CallResult | None = None) -> None:
    call = state.calls.popleft()
    succeeded = result if result and result.outcome == "ok" and not result.unfinished else None
    if call.changed_by:
        told = f"{call.changed_by} changed the arguments to {as_text(call.exchange.args)}. {told}"
    call.exchange.outcome = told
    if call.edited and (result or call.phase == "playing"):
        state.edited.append({"tool": call.exchange.tool, "args": call.exchange.args})
    if call.purpose:
        _serve(state, call, told, succeeded)
        return
    if frame := state.frame:
        frame.note(call, told)
        if succeeded:
            _step_succeeded(frame, call, succeeded.result)
        else:
            unfinished = " did not finish its task" if result and result.unfinished else ""
            frame.trouble = (
                "call_failed" if result else "call_refused",
                f"{call.exchange.tool}{unfinished}: {told}",
            )
    if state.calls:
        return
    if state.turn_had_result:
        state.refused_turns = state.malformed_replies = 0
    elif state.last_refusal:
        state.refused_turns += 1
    # System 1 decides after results. A refusal, an answer or a message goes back to whoever can read it.
    if state.last_refusal or not state.turn_had_result:
        state.escalation = state.last_refusal or Escalation("user_answered")
    else:
        state.escalation = Escalation("user_message") if state.messages else None


def _step_succeeded(frame: Frame, call: Call, result: Any) -> None:
    exchange = call.exchange
    if call.effect != "read":
        frame.writes.add(call.fingerprint)
        # The playbook's own write may have changed what it read about the same thing, and was meant to.
        named = [as_text(value) for value in exchange.args.values()]
        for read in frame.expectations.values():
            read.touched |= any(as_text(value) in named for value in read.call.args.values())
    elif call.expects:
        made = r.ProposedCall(id=exchange.id, tool=exchange.tool, args=exchange.args, origin=call.origin)
        iteration = None if frame.items is None else len(frame.results[frame.position])
        frame.expectations[call.id] = Expectation(frame.position, iteration, made, call.claimed_at)
    frame.take(result)


def _serve(state: JobState, call: Call, told: str, succeeded: r.CallResult | None) -> None:
    """Give a call's outcome to what code made it for."""
    if call.purpose == "preview":
        state.calls[0].previewed, state.calls[0].preview = call.fingerprint, succeeded and succeeded.result
    elif call.purpose == "undo":
        write = state.sent[call.serves]
        write.undone, write.undo_failure = succeeded is not None, None if succeeded else told
    elif frame := state.frame:
        frame.note(call, told)
        if succeeded is None:
            frame.trouble = ("call_failed", f"{call.exchange.tool} could not be read again: {told}")
            return
        read = frame.expectations[call.serves]
        if read.touched:
            read.baseline = (succeeded.result,)
        frame.reread = None if read.touched else (read, succeeded.result)
        read.stale, read.touched, read.read_at = False, False, call.claimed_at
        if read.baseline:
            return  # The playbook may compare what it read before its write with what it reads after.
        if read.iteration is None:
            frame.results[read.position] = succeeded.result
        else:
            frame.results[read.position][read.iteration] = succeeded.result


def claimed(state: JobState, record: r.Claimed) -> None:
    call = state.calls[0]
    call.phase, call.effect, call.role, call.four_eyes = (
        "claimed",
        record.effect,
        record.role,
        record.four_eyes,
    )
    call.attempts, call.claimed_at, call.checks = record.attempt, state.last_at, 0
    _sent(state, call)


def _sent(state: JobState, call: Call) -> SentWrite | None:
    if call.effect != "read" and call.attempts and call.id not in state.sent:
        undoes = call.serves if call.purpose == "undo" else None
        state.sent[call.id] = SentWrite(call.exchange.tool, call.fingerprint, undoes)
    return state.sent.get(call.id)


def delegated(state: JobState, record: r.Delegated) -> None:
    call = state.calls[0]
    remote = call.delegation = call.delegation or Delegation(accepted_at=state.last_at)
    match record.event:
        case "accepted":
            remote.response, remote.session = record.response, record.session
            remote.reported, remote.request, remote.answer = 0, None, None
        case "progress":
            remote.reported += 1
        case "question":
            remote.turn, remote.request, remote.answer = remote.turn + 1, record.request, None
            remote.prompt = record.prompt
        case "ended":
            remote.turn, remote.response, remote.request = remote.turn + 1, None, None


def result(state: JobState, record: r.CallResult) -> None:
    call = state.calls[0]
    call.effect = record.effect
    state.stop_waiting(Item, NextCheck)  # The tool's late answer, or its check's, settles an unknown outcome.
    if write := _sent(state, call):
        write.outcome, write.undo = record.outcome, record.undo
        if not record.settled_by:
            write.answers.add((record.attempt, record.cause or record.outcome))
    if record.outcome in ("ok", "failed"):
        _hear(state, call, record)
        return
    call.error = record.error
    if record.late:  # It was never sent after all. The gate judges it again, since the job has waited.
        propose_again(call)
        look_again(state)
        return
    call.interruptions += record.cause == "interrupted"
    if record.doubt:
        call.doubt, call.doubted_at = record.doubt, state.last_at
    call.phase = "allowed" if record.outcome == "retry" else "unknown" if record.checkable else "undecidable"


def _hear(state: JobState, call: Call, record: r.CallResult) -> None:
    succeeded, exchange, fingerprint = record.outcome == "ok", call.exchange, call.fingerprint
    told = record.excerpt if succeeded else f"The call failed: {record.error}"
    if succeeded:
        known = record.trusted if record.trusted_result is None else record.trusted_result
        state.learn(exchange.tool, exchange.args, known, is_read=call.effect == "read")
    state.provenance.add_trusted(record.trusted)
    state.provenance.add_tool_text(told)
    if call.purpose:
        settle(state, told, record)
        return
    state.repeats = state.repeats + 1 if fingerprint == state.last_run else 1
    state.last_run, state.turn_had_result = fingerprint, True
    if succeeded and call.effect != "read":
        # An unfinished task is not "already done", but it may have done part, so a repeat needs approval.
        state.last_write = "" if record.unfinished else fingerprint
        state.writes.add(fingerprint)
    status = "ok" if succeeded else "error"
    state.note(Event(type="tool_call", name=exchange.tool, status=status, args=exchange.args))
    state.note(
        Event(type="tool_result", name=exchange.tool, status=status, text=told, trusted=record.trusted)
    )
    if call.final and succeeded:
        complete(state, Ending("completed", output=told, completed_by=call.source, result=record.result))
    elif call.final:
        complete(state, Ending("failed", "call_failed", error=record.error))
    elif record.reply is not None:
        complete(state, Ending("completed", output=record.reply, completed_by="code"))
    settle(state, told, record)


def late_result(state: JobState, record: r.LateResult) -> None:
    if write := state.sent.get(record.step):
        write.answers.add((record.attempt, record.outcome))
        if record.outcome == "ok":
            write.outcome = "ok"
            state.writes.add(write.fingerprint)
            if write.undoes:
                state.sent[write.undoes].undone = True


def checking(state: JobState, record: r.Checking) -> None:
    state.stop_waiting(NextCheck)
    state.calls[0].checks += 1
    state.calls[0].is_checking = True


def checked(state: JobState, record: r.Checked) -> None:
    call = state.calls[0]
    call.is_checking = False
    if not record.retry_in:
        state.stop_waiting(NextCheck)
    if record.finding == "not_done":
        call.phase, call.doubt = "allowed", None
        state.stop_waiting(Item)
    elif record.finding in ("not_found", "cannot_tell"):
        call.phase = "undecidable"
