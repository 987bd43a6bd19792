"""Transitions of decisions: System 1's, the planner's and people's."""

from twogear.engine.job import records as r
from twogear.engine.job.state import Approval, Call, Ending, Escalation, Item, JobState, NextCheck
from twogear.engine.job.transcript import ASK_USER, Exchange, Turn
from twogear.engine.job.transitions import playbooks
from twogear.engine.job.transitions.calls import look_again, propose_again, refuse, settle, take_up
from twogear.engine.policy.gate import Approver
from twogear.engine.policy.roles import EVERY_ROLE
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Event


def decided(state: JobState, record: r.Decided) -> None:
    source = record.source
    if source == "system2":
        state.reservation, state.llm_failures, state.llm_lost = None, 0, 0
    if source == "system1" and not state.need:
        state.candidates, state.unscreened = record.candidates or [], 0
        state.blind = bool(record.shadow or record.sampled)
    elif source in ("system2", "human") and not state.need:
        for text in state.messages[: state.messages_shown]:
            state.remember(Turn("user", message=text))
        state.messages, state.messages_shown = state.messages[state.messages_shown :], 0
    match record.output:
        case "calls":
            _begin_turn(state, record)
        case "step":
            _begin_step(state, record)
        case "value" | "doubt":
            playbooks.supply(state, record)
        case "answer":
            _answer(state, record)
        case "malformed":
            state.malformed_replies += 1
            state.remember(Turn(source, native=record.native, feedback=record.problem))
        case "escalate":
            state.escalation = Escalation(
                record.escalation_reason or "", record.to or "system2", record.detail
            )


def _answer(state: JobState, record: r.Decided) -> None:
    state.usage.decided_by[record.source] += 1
    if state.messages:
        state.remember(Turn(record.source, native=record.native, answer=record.answer))
        state.escalation = Escalation("user_message")
    else:
        done = Ending("completed", output=record.answer, completed_by=record.source, result=record.result)
        state.ending = state.ending or done


def _call_of(proposed: r.ProposedCall, record: r.Decided) -> Call:
    return Call(
        Exchange(proposed.id, proposed.tool, proposed.args),
        record.source,
        route=record if record.source == "system1" else None,
        final=record.final,
        expects=record.expects,
        purpose=record.purpose,
        serves=record.serves or 0,
        origin=proposed.origin,
        authors=(record.by,) if record.by else (),
    )


def _begin_turn(state: JobState, record: r.Decided) -> None:
    state.calls.extend(_call_of(proposed, record) for proposed in record.calls)
    state.remember(Turn(record.source, [call.exchange for call in state.calls], record.native))
    state.rounds += any(call.exchange.tool != ASK_USER for call in state.calls)
    state.turn_had_result, state.last_refusal, state.escalation = False, None, None
    state.begun_with = record.tool if record.final else state.begun_with
    for name, origin in record.calls[0].origin.items() if record.final else ():
        # The job's inputs keep their trust in whatever is taken from them.
        given = {name: record.calls[0].args[name]}
        if origin in ("context", "trusted"):
            (state.provenance.add_context if origin == "context" else state.provenance.add_trusted)(given)
        elif origin == "untrusted":
            state.provenance.add_tool_text(as_text(given[name]))


def _begin_step(state: JobState, record: r.Decided) -> None:
    state.calls.appendleft(call := _call_of(record.calls[0], record))
    if not record.purpose:
        frame = playbooks.playing(state)
        call.id, frame.spare_id = frame.spare_id, 0


def llm_reserved(state: JobState, record: r.LlmReserved) -> None:
    state.reservation, state.messages_shown = record.reserved, len(state.messages)


def llm_failed(state: JobState, record: r.LlmFailed) -> None:
    state.reservation = None
    state.llm_failures += 1
    state.llm_lost += record.tokens > 0


def asked(state: JobState, record: r.Asked) -> None:
    if record.kind == "question":
        take_up(state, state.calls[0], record.step or 0)
    elif record.kind == "escalation":
        state.messages_shown = len(state.messages)
    state.wait_for(Item(record))


def answered(state: JobState, record: r.Answered) -> None:
    state.stop_waiting(Item, NextCheck)
    match record.kind, record.action:
        case "approval", "approve":
            _approved(state, state.calls[0], record)
        case "approval", "reject":
            state.rejected.add(state.calls[0].fingerprint)
            why = f": {record.reason}" if record.reason else "."
            _turn_down(state, "rejected", f"Rejected by {record.by}{why} Do not ask for this call again.")
        case "question", "answer" if remote := state.calls[0].delegation:
            remote.answer = record.text
            look_again(state)
        case "question", "answer":
            state.informed_by.add(record.by)
            state.provenance.add_user_text(record.text)
            state.note(Event(type="user_message", text=record.text))
            settle(state, record.text)
        case "quarantine", "approve":
            state.escalation = Escalation("released_from_quarantine")
        case "unknown_outcome", action:
            look_again(state)
            if action == "retry":
                _send_again(state.calls[0])
        case "quarantine", "reject":
            state.ending = Ending("stopped", "quarantined")
        case _, "reject":
            state.ending = state.ending or Ending("stopped", "rejected")
        # Any other answer comes with a `decision` or a `result` record, which does the rest.


def _send_again(call: Call) -> None:
    propose_again(call)
    if call.terms and sum(quorum.count for quorum in call.terms.quorums) > 1:
        # What took several people to send once takes them to send twice.
        call.approvals, call.sent_for_approval = [], False


def _approved(state: JobState, call: Call, record: r.Answered) -> None:
    if record.edited:
        call.source, call.edited = "human", True
        call.origin, call.exchange.args = record.origin or {}, record.args or {}
        call.changed_by, call.authors = "An approver", (*call.authors, record.by)
    if record.digest:
        # Release 0.1 checked the role, and did not record it.
        approver = Approver(record.by, frozenset(record.roles or ()), record.interest)
        if record.roles is None:
            approver = Approver(record.by, frozenset([EVERY_ROLE]))
        call.approvals.append(Approval(approver, record.digest, record.summary))
    if record.pending:
        return
    call.phase, call.previewed = "proposed", None
    look_again(state)
    if state.frame:
        state.frame.guessed = False
    if call.verdict and call.verdict.reason == "restored":
        state.restored = False  # Calls are serial: if this one was not made, no later one was.


def _turn_down(state: JobState, reason: str, told: str) -> None:
    call, undoes = state.calls[0], state.frame and state.frame.undoes
    # With no planner to tell, handing a person's "no" to a person again would help nobody.
    external = any(turn.source == "external" for turn in state.turns)
    nobody_to_tell = (
        external or call.final or (any(each.ends_the_job for each in state.calls) and not state.has_planner)
    )
    if nobody_to_tell and not (call.doubt or undoes):
        state.ending = state.ending or Ending(
            "stopped", reason, error=told if external or call.final else None
        )
    refuse(state, reason, told)


def expired(state: JobState, record: r.Expired) -> None:
    state.stop_waiting(Item)
    _turn_down(state, "approval_expired", "Not run: nobody approved this call before the request expired.")
