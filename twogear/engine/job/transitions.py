"""How each record changes a job's state, and in which phases it may come.

The state is never stored: it is `apply` folded over the job's audit chain. So what is not on record
did not happen, an activity that is run twice finds its own earlier answer, and any past state can be
rebuilt from Postgres alone. A transition reads only the record and the state, never today's agent file.

A call goes  proposed -> allowed -> claimed -> settled.  It leaves `proposed` only by a verdict, and
returns there whenever what was judged has changed. From `claimed`, a write with no clear answer goes
to `unknown` or `undecidable`, and is sent again only after its check or a person says so.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.job import records as r
from twogear.engine.job.budget import nano_usd
from twogear.engine.job.encoding import Record
from twogear.engine.job.state import (
    REMEMBERED_EVENTS,
    Backoff,
    Call,
    Delegation,
    Ending,
    Escalation,
    Frame,
    Hold,
    Item,
    JobState,
    Phase,
    Wait,
)
from twogear.engine.job.transcript import ASK_USER, Exchange, Turn
from twogear.engine.spec.agent import Budget
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Event

# Of a gap between two records, this much counts beyond the work that the later one reports.
# The rest was an outage, which should not spend a job's time.
_OVERHEAD_SECONDS = 5.0
_LOGGED_CHARACTERS = 4000


class IllegalRecord(Exception):
    """The record cannot come in the job's phase. The state is as it was."""


@dataclass
class JobChange:
    """A state and its new records. The store commits all of them or none."""

    state: JobState
    now: float
    new_records: list[Record] = field(default_factory=list)
    found_held: bool = False
    """Whether a hold was looked into and still stands. That needs no new record."""

    def add(self, record: Record) -> None:
        apply(self.state, record, self.now)
        self.new_records.append(record)


def apply(state: JobState, record: Record, at: float) -> None:
    transition, phases = TRANSITIONS[type(record)]
    if state.phase not in phases:
        raise IllegalRecord(f"a record of the kind {record.KIND} cannot come in the phase {state.phase}")
    _charge(state, record, at)
    state.records = state.ticket = state.records + 1
    state.last_at = at
    _stop_waiting(state, Hold, Backoff)
    if isinstance(record, r.Metered) and record.retry_in:
        _wait(state, Backoff(at + record.retry_in))
    transition(state, record)
    state.idle = state.status == "waiting" or isinstance(record, r.Started | r.Answered | r.Expired)


def _charge(state: JobState, record: Record, at: float) -> None:
    usage, work = state.usage, record if isinstance(record, r.Metered) else r.Metered()
    if not state.idle:
        paused = backoff.until - state.last_at if (backoff := state.wait(Backoff)) else 0.0
        worked = work.latency_ms / 1000 + max(0.0, paused) + _OVERHEAD_SECONDS
        usage.seconds += max(0.0, min(at - state.last_at, worked))
    usage.tokens += work.tokens
    usage.output_tokens += work.output_tokens
    usage.unpriced_tokens += work.unpriced_tokens
    usage.nano_usd += nano_usd(work.cost_usd)


def _wait(state: JobState, wait: Wait) -> None:
    _stop_waiting(state, type(wait))
    state.waits.append(wait)


def _stop_waiting(state: JobState, *kinds: type[Wait]) -> None:
    state.waits = [each for each in state.waits if not isinstance(each, kinds)]


def _started(state: JobState, record: r.Started) -> None:
    state.id, state.agent, state.started_by = record.job, record.agent, record.by
    state.goal, state.context, state.salt = record.goal, record.context, record.salt
    state.task, state.limits, seen = record.task, record.limits, state.provenance
    seen.add_context(state.context)
    seen.add_user_text(state.goal)
    for message in state.task.earlier:
        # An earlier answer may repeat what a tool said.
        (seen.add_user_text if message["role"] == "user" else seen.add_tool_text)(message["text"])


def _pinned(state: JobState, record: r.Pinned) -> None:
    state.agent_version, state.catalog_version = record.agent_version, record.catalog_version
    state.has_planner, state.longest_call = record.has_planner, record.longest_call
    set_budget(state, Budget.model_validate(record.budget))
    if state.call and state.call.phase == "allowed":
        state.call.phase = "proposed"


def set_budget(state: JobState, of_agent: Budget) -> None:
    seconds = min(of_agent.time, state.limits.seconds or of_agent.time)
    state.budget = of_agent.model_copy(update={"time": seconds})


def _rejudged(state: JobState, record: r.Rejudged) -> None:
    call = state.calls[0]
    call.phase = "proposed"
    if record.has_twin:
        call.has_duplicate, call.sent_for_approval, call.approved_digest = True, False, None


def _decided(state: JobState, record: r.Decided) -> None:
    source = record.source
    if source == "system2":
        state.reservation, state.llm_failures, state.llm_lost = None, 0, 0
    elif source == "system1" and not state.need:
        state.candidates, state.unscreened = record.candidates or [], 0
        state.blind = bool(record.shadow or record.sampled)
    match record.output:
        case "calls":
            _begin_turn(state, record)
        case "step":
            _begin_step(state, record)
        case "value" | "doubt":
            _supply(state, record)
        case "answer":
            state.usage.decided_by[source] += 1
            state.ending = state.ending or Ending("completed", output=record.answer, completed_by=source)
        case "malformed":
            state.malformed_replies += 1
            _remember(state, Turn(source, native=record.native, feedback=record.problem))
        case "escalate":
            state.escalation = Escalation(
                record.escalation_reason or "", record.to or "system2", record.detail
            )


def _remember(state: JobState, turn: Turn) -> None:
    state.turns.append(turn)
    state.turn_count += 1


def _note(state: JobState, event: Event) -> None:
    events = state.events
    events.append(event)
    state.unscreened += 1
    if len(events) > REMEMBERED_EVENTS:
        # A message may have changed what the job is for, so the last few outlive calls and results.
        messages = [index for index, each in enumerate(events) if each.type == "user_message"][-3:]
        del events[next(index for index in range(len(events)) if index not in messages)]


def _call_of(proposed: r.ProposedCall, source: r.Source) -> Call:
    return Call(Exchange(proposed.id, proposed.tool, proposed.args), source, origin=proposed.origin)


def _begin_turn(state: JobState, record: r.Decided) -> None:
    for proposed in record.calls:
        state.calls.append(call := _call_of(proposed, record.source))
        call.route = record if record.source == "system1" else None
        call.authors = (record.by,) if record.by else ()
    _remember(state, Turn(record.source, [call.exchange for call in state.calls], record.native))
    state.rounds += any(call.exchange.tool != ASK_USER for call in state.calls)
    state.turn_had_result, state.last_refusal, state.escalation = False, None, None


def _playing(state: JobState) -> Frame:
    assert state.frame is not None
    state.frame.unexamined = None
    return state.frame


def _move_on(frame: Frame) -> None:
    frame.supplied, frame.iteration = {}, frame.iteration + 1
    if frame.items is None or frame.iteration >= len(frame.items):
        frame.position, frame.items, frame.iteration = frame.position + 1, None, 0


def _loop_begun(state: JobState, record: r.LoopBegun) -> None:
    frame = _playing(state)
    frame.items, frame.results[frame.position] = record.items, []
    if not frame.items:
        _move_on(frame)


def _step_skipped(state: JobState, record: r.StepSkipped) -> None:
    _move_on(_playing(state))


def _begin_step(state: JobState, record: r.Decided) -> None:
    frame = _playing(state)
    state.calls.appendleft(call := _call_of(record.calls[0], "code"))
    call.id, frame.spare_id = frame.spare_id, 0


def _value_needed(state: JobState, record: r.ValueNeeded) -> None:
    _playing(state).need = record


def _supply(state: JobState, record: r.Decided) -> None:
    frame = _playing(state)
    assert frame.need is not None
    argument, frame.need = frame.need.argument, None
    if record.output == "doubt":
        frame.trouble = (record.escalation_reason or "", record.detail or "")
        return
    state.usage.decided_by[record.source] += 1
    frame.guessed |= record.source == "system1"
    if argument is None:
        frame.results[frame.position] = record.value
        _move_on(frame)
    else:
        frame.supplied[argument] = record.value


def _step_settled(frame: Frame, call: Call, told: str, record: r.CallResult | None) -> None:
    tool = call.exchange.tool
    frame.log.append(f"{tool}({as_text(call.exchange.args)}) -> {told[:_LOGGED_CHARACTERS]}")
    if record is None or record.outcome != "ok":
        frame.trouble = ("call_refused" if record is None else "call_failed", f"{tool}: {told}")
        return
    if record.unfinished:
        frame.trouble = ("call_failed", f"{tool} did not finish its task: {told}")
        return
    if frame.items is None:
        frame.results[frame.position] = record.result
    else:
        frame.results[frame.position].append(record.result)
    if call.effect != "read":
        frame.writes.add(call.fingerprint)
    frame.unexamined = (frame.position, record.result)
    _move_on(frame)


def _playbook_ended(state: JobState, record: r.PlaybookEnded) -> None:
    frame, state.frame = _playing(state), None
    if record.outcome == "handed_over":
        state.handed_over_writes |= frame.writes
        state.last_refusal = Escalation(f"playbook_{record.reason}", detail=record.told)
    elif state.calls[0].route:
        done = Ending("completed", None, record.reply, "code", verified=bool(record.verified))
        state.ending = state.ending or done
    else:
        state.turn_had_result = True
    _settle(state, record.told)


def _llm_reserved(state: JobState, record: r.LlmReserved) -> None:
    state.reservation = record.reserved


def _llm_failed(state: JobState, record: r.LlmFailed) -> None:
    state.reservation = None
    state.llm_failures += 1
    state.llm_lost += record.tokens > 0


def _take_up(state: JobState, call: Call, call_id: int) -> None:
    if not call.id:
        state.usage.decided_by[call.source] += 1
        call.id = state.last_call_id = call_id


def _judged(state: JobState, record: r.Judged) -> None:
    call = state.calls[0]
    if record.outcome == "escalate" and not call.id:
        # System 1's guess is withdrawn. It was no step, and the planner sees it only as a candidate.
        state.calls.clear()
        state.turns.pop()
        state.turn_count -= 1
        state.rounds -= 1
        state.escalation = Escalation(record.reason)
        return
    _take_up(state, call, record.step)
    call.verdict, call.exchange.args = record, record.args
    if record.repaired:
        call.changed_by, call.origin = "The schema check", record.origin
    if record.outcome == "allow" and record.playbook:
        call.phase, state.frame = "playing", Frame(call.exchange.tool, record.args, record.origin, call.id)
    elif record.outcome == "allow":
        call.phase = "allowed"
    elif record.outcome == "approval":
        call.phase, call.sent_for_approval = "asking", True
    else:
        state.asked_after_rejection += record.reason == "already_rejected"
        _refuse(state, "blocked", f"Blocked ({record.reason}): {record.message}")


def _refuse(state: JobState, reason: str, told: str) -> None:
    if (call := state.calls[0]).doubt:
        # It may not be sent again, but an earlier attempt may have taken effect. Somebody must find out.
        call.phase = "undecidable"
        return
    state.last_refusal = Escalation(reason, detail=told)
    _settle(state, told)


def _settle(state: JobState, told: str, result: r.CallResult | None = None) -> None:
    call = state.calls.popleft()
    if call.changed_by:
        told = f"{call.changed_by} changed the arguments to {as_text(call.exchange.args)}. {told}"
    call.exchange.outcome = told
    if state.frame:
        _step_settled(state.frame, call, told, result)
    if state.calls:
        return
    if state.turn_had_result:
        state.refused_turns = state.malformed_replies = 0
    elif state.last_refusal:
        state.refused_turns += 1
    # System 1 decides after results. A refusal or an answer goes back to whoever can read it.
    heard_only_results = state.turn_had_result and not state.last_refusal
    state.escalation = None if heard_only_results else state.last_refusal or Escalation("user_answered")


def _asked(state: JobState, record: r.Asked) -> None:
    if record.kind == "question":
        _take_up(state, state.calls[0], record.step or 0)
    _wait(state, Item(record.item, record.kind, record.role, tuple(record.not_by), record.expires_at))


def _answered(state: JobState, record: r.Answered) -> None:
    _stop_waiting(state, Item)
    match record.kind, record.action:
        case "approval", "approve":
            call = state.calls[0]
            call.phase, call.approved_digest, call.approved_by = "proposed", record.digest, record.by
            if state.frame:
                state.frame.guessed = False
            if record.edited:
                call.source, call.origin, call.exchange.args = "human", record.origin or {}, record.args or {}
                call.changed_by, call.authors = "An approver", (*call.authors, record.by)
        case "approval", "reject":
            state.rejected.add(state.calls[0].fingerprint)
            why = f": {record.reason}" if record.reason else "."
            _turn_down(state, "rejected", f"Rejected by {record.by}{why} Do not ask for this call again.")
        case "question", "answer" if remote := state.calls[0].delegation:
            remote.answer = record.text
        case "question", "answer":
            state.provenance.add_user_text(record.text)
            _note(state, Event(type="user_message", text=record.text))
            _settle(state, record.text)
        case "quarantine", "approve":
            state.escalation = Escalation("released_from_quarantine")
        case "unknown_outcome", "retry":
            state.calls[0].phase, state.calls[0].doubt = "proposed", None
        case "quarantine", "reject":
            state.ending = Ending("stopped", "quarantined")
        case _, "reject":
            state.ending = Ending("stopped", "rejected")
        # Any other answer comes with a `decision` or a `result` record, which does the rest.


def _turn_down(state: JobState, reason: str, told: str) -> None:
    # With no planner to tell, handing a person's "no" to a person again would help nobody.
    if any(call.route for call in state.calls) and not (state.has_planner or state.calls[0].doubt):
        state.ending = Ending("stopped", reason)
    _refuse(state, reason, told)


def _expired(state: JobState, record: r.Expired) -> None:
    _stop_waiting(state, Item)
    _turn_down(state, "approval_expired", "Not run: nobody approved this call before the request expired.")


def _held(state: JobState, record: r.Held) -> None:
    _wait(state, Hold(record.reason))


def _claimed(state: JobState, record: r.Claimed) -> None:
    call = state.calls[0]
    call.phase, call.effect, call.role, call.four_eyes = (
        "claimed",
        record.effect,
        record.role,
        record.four_eyes,
    )
    call.attempts, call.claimed_at, call.checks = record.attempt, state.last_at, 0


def _delegated(state: JobState, record: r.Delegated) -> None:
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


def _call_result(state: JobState, record: r.CallResult) -> None:
    call = state.calls[0]
    _stop_waiting(state, Item)  # A late answer from the tool settles an unknown outcome.
    if record.outcome in ("ok", "failed"):
        _hear(state, call, record)
        return
    call.error = record.error
    if record.doubt:
        call.doubt, call.doubted_at = record.doubt, state.last_at
    call.phase = "allowed" if record.outcome == "retry" else "unknown" if record.checkable else "undecidable"


def _hear(state: JobState, call: Call, record: r.CallResult) -> None:
    succeeded, tool, fingerprint = record.outcome == "ok", call.exchange.tool, call.fingerprint
    told = record.excerpt if succeeded else f"The call failed: {record.error}"
    state.repeats = state.repeats + 1 if fingerprint == state.last_run else 1
    state.last_run, state.turn_had_result = fingerprint, True
    if succeeded and call.effect != "read":
        # An unfinished task is not "already done", but it may have done part, so a repeat needs approval.
        state.last_write = "" if record.unfinished else fingerprint
        state.writes.add(fingerprint)
    state.provenance.add_trusted(record.trusted)
    state.provenance.add_tool_text(told)
    status = "ok" if succeeded else "error"
    _note(state, Event(type="tool_call", name=tool, status=status, args=call.exchange.args))
    _note(state, Event(type="tool_result", name=tool, status=status, text=told, trusted=record.trusted))
    if record.reply is not None:
        state.ending = state.ending or Ending("completed", output=record.reply, completed_by="code")
    _settle(state, told, record)


def _checking(state: JobState, record: r.Checking) -> None:
    state.calls[0].checks += 1


def _checked(state: JobState, record: r.Checked) -> None:
    call = state.calls[0]
    if record.finding == "not_done":
        call.phase, call.doubt = "allowed", None
    elif record.finding == "cannot_tell":
        call.phase = "undecidable"


def _cancel_requested(state: JobState, record: r.CancelRequested) -> None:
    state.ending = Ending("cancelled", record.reason)
    _stop_waiting(state, Item)


def _ended(state: JobState, record: r.Ended) -> None:
    state.ending = Ending(
        record.status, record.stop_reason, record.output, record.completed_by, record.error, record.verified
    )
    state.ended, state.waits = True, []


_THINKING: list[Phase] = ["deciding", "needs_value"]
_ASKING: list[Phase] = ["deciding", "proposed", "asking", "claimed", "undecidable"]
_CALLING: list[Phase] = ["proposed", "asking", "allowed", "claimed", "unknown", "undecidable"]
_OPEN: list[Phase] = [*_THINKING, *_CALLING, "playing"]

TRANSITIONS: dict[type[Record], tuple[Callable[[JobState, Any], None], Collection[Phase]]] = {
    r.Started: (_started, ["new"]),
    r.Pinned: (_pinned, _OPEN),
    r.Decided: (_decided, [*_THINKING, "playing"]),
    r.LlmReserved: (_llm_reserved, _THINKING),
    r.LlmFailed: (_llm_failed, _THINKING),
    r.Judged: (_judged, ["proposed"]),
    r.Rejudged: (_rejudged, ["allowed"]),
    r.Asked: (_asked, _ASKING),
    r.Answered: (_answered, _ASKING),
    r.Expired: (_expired, ["asking"]),
    r.Held: (_held, _OPEN),
    r.Claimed: (_claimed, ["allowed"]),
    r.Delegated: (_delegated, ["claimed"]),
    r.CallResult: (_call_result, _CALLING),
    r.Checking: (_checking, ["unknown"]),
    r.Checked: (_checked, ["unknown"]),
    r.LoopBegun: (_loop_begun, ["playing"]),
    r.StepSkipped: (_step_skipped, ["playing"]),
    r.ValueNeeded: (_value_needed, ["playing"]),
    r.PlaybookEnded: (_playbook_ended, ["playing"]),
    r.CancelRequested: (_cancel_requested, _OPEN),
    r.Ended: (_ended, _OPEN),
}
"""Each kind's transition, and the phases in which it is legal."""
