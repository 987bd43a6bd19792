"""How each record changes a job's state. Every transition is here.

The state is never stored: it is `apply` folded over the job's audit chain. So what is not on record
did not happen, an activity that is run twice finds its own earlier answer, and any past state can be
rebuilt from Postgres alone. A transition reads only the record and the state, never today's agent file.

A call goes  proposed -> allowed -> claimed -> settled.  It leaves `proposed` only by a verdict, and
returns there whenever what was judged has changed. From `claimed`, a write with no clear answer goes
to `unknown` or `undecidable`, and is sent again only after its check or a person says so.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.job.budget import nano_usd
from twogear.engine.job.records import Kind, Record
from twogear.engine.job.state import (
    REMEMBERED_EVENTS,
    Call,
    Delegation,
    Ending,
    Escalation,
    Frame,
    Item,
    JobState,
)
from twogear.engine.job.transcript import ASK_USER, Exchange, Task, Turn
from twogear.engine.spec.agent import Budget
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Event

# Of a gap between two records, this much counts beyond the work that the later one reports.
# The rest was an outage, which should not spend a job's time.
_OVERHEAD_SECONDS = 5.0
_LOGGED_CHARACTERS = 4000


def apply(state: JobState, record: Record, at: float) -> None:
    data = record.data
    if not state.idle:
        backoff = max(0.0, state.not_before - state.last_at)
        worked = data.get("latency_ms", 0) / 1000 + backoff + _OVERHEAD_SECONDS
        state.usage.seconds += max(0.0, min(at - state.last_at, worked))
    state.usage.tokens += data.get("tokens", 0)
    state.usage.output_tokens += data.get("output_tokens", 0)
    state.usage.nano_usd += nano_usd(data.get("cost_usd", 0))
    state.records += 1
    state.last_at = at
    state.not_before = at + data.get("retry_in", 0)
    state.held = None
    _TRANSITIONS[record.kind](state, record)
    state.idle = state.item is not None or record.kind in ("started", "answered", "expired", "held")


def _started(state: JobState, record: Record) -> None:
    state.id, state.agent, state.started_by = record.data["job"], record.data["agent"], record.data["by"]
    state.goal, state.context = record.content["goal"], record.content["context"]
    state.salt = record.content["salt"]
    state.provenance.add_context(state.context)
    state.provenance.add_user_text(state.goal)
    state.task = Task.of(record)
    for message in state.task.earlier:
        # An earlier answer may repeat what a tool said.
        heard = (
            state.provenance.add_user_text if message["role"] == "user" else state.provenance.add_tool_text
        )
        heard(message["text"])


def _pinned(state: JobState, record: Record) -> None:
    state.agent_version, state.catalog_version = record.data["agent_version"], record.data["catalog_version"]
    state.budget = state.task.tighten(Budget.model_validate(record.data["budget"]))
    state.has_planner, state.longest_call = record.data["has_planner"], record.data["longest_call"]
    _rejudged(state, record)


def _rejudged(state: JobState, record: Record) -> None:
    if state.call and state.call.phase == "allowed":
        state.call.phase = "proposed"
        if record.data.get("has_twin"):
            state.call.has_twin, state.call.sent_for_approval, state.call.approved_digest = True, False, None


def _decision(state: JobState, record: Record) -> None:
    data, content = record.data, record.content
    source = data["source"]
    if source == "system2":
        state.reservation, state.llm_failures = None, 0
    elif source == "system1" and not state.need:
        state.candidates, state.unseen_events = data.get("candidates", []), 0
    match data["output"]:
        case "calls":
            _begin_turn(state, record)
        case "step":
            _begin_step(state, record)
        case "value" | "doubt":
            _supply(state, record)
        case "answer":
            state.usage.decided_by[source] += 1
            state.ending = state.ending or Ending("completed", output=content["answer"], completed_by=source)
        case "malformed":
            state.malformed_replies += 1
            _remember(state, Turn(source, native=content["native"], feedback=content["problem"]))
        case "escalate":
            state.escalation = Escalation(data["escalation_reason"], data["to"], content.get("detail"))


def _remember(state: JobState, turn: Turn) -> None:
    state.turns.append(turn)
    state.turn_count += 1


def _note(state: JobState, event: Event) -> None:
    events = state.events
    events.append(event)
    state.unseen_events += 1
    if len(events) > REMEMBERED_EVENTS:
        # A message may have changed what the job is for, so the last few outlive calls and results.
        messages = [index for index, each in enumerate(events) if each.type == "user_message"][-3:]
        del events[next(index for index in range(len(events)) if index not in messages)]


def _begin_turn(state: JobState, record: Record) -> None:
    data, source = record.data, record.data["source"]
    for proposed in record.content["calls"]:
        state.calls.append(
            Call(
                Exchange(proposed["id"], proposed["tool"], proposed["args"]),
                source,
                routed_by_system1=source == "system1",
                confidence=data["confidence"],
                certified=data.get("certified", False),
                raised_risk=data.get("raised_risk"),
                origin=proposed.get("origin", {}),
                authors=(data["by"],) if source == "human" else (),
            )
        )
    _remember(state, Turn(source, [call.exchange for call in state.calls], record.content.get("native")))
    state.rounds += any(call.exchange.tool != ASK_USER for call in state.calls)
    state.turn_had_result, state.last_refusal, state.escalation = False, None, None


def _playing(state: JobState) -> Frame:
    assert state.run is not None
    state.run.unexamined = None
    return state.run


def _move_on(run: Frame) -> None:
    run.supplied, run.iteration = {}, run.iteration + 1
    if run.items is None or run.iteration >= len(run.items):
        run.position, run.items, run.iteration = run.position + 1, None, 0


def _loop_begun(state: JobState, record: Record) -> None:
    run = _playing(state)
    run.items, run.results[run.position] = record.content["items"], []
    if not run.items:
        _move_on(run)


def _step_skipped(state: JobState, record: Record) -> None:
    _move_on(_playing(state))


def _begin_step(state: JobState, record: Record) -> None:
    run, (proposed,) = _playing(state), record.content["calls"]
    exchange = Exchange(proposed["id"], proposed["tool"], proposed["args"])
    state.calls.appendleft(Call(exchange, "code", origin=proposed["origin"], step=run.spare_step))
    run.spare_step = 0


def _value_needed(state: JobState, record: Record) -> None:
    _playing(state).need = record


def _supply(state: JobState, record: Record) -> None:
    run, source = _playing(state), record.data["source"]
    assert run.need is not None
    argument, run.need = run.need.data["argument"], None
    if record.data["output"] == "doubt":
        run.trouble = (record.data["escalation_reason"], record.content["detail"])
        return
    state.usage.decided_by[source] += 1
    run.guessed |= source == "system1"
    if argument is None:
        run.results[run.position] = record.content["value"]
        _move_on(run)
    else:
        run.supplied[argument] = record.content["value"]


def _step_settled(run: Frame, call: Call, told: str, record: Record | None) -> None:
    run.log.append(f"{call.exchange.tool}({as_text(call.exchange.args)}) -> {told[:_LOGGED_CHARACTERS]}")
    if record is None or record.data["outcome"] != "ok":
        run.trouble = ("call_refused" if record is None else "call_failed", f"{call.exchange.tool}: {told}")
        return
    if record.data.get("unfinished"):
        run.trouble = ("call_failed", f"{call.exchange.tool} did not finish its task: {told}")
        return
    result = record.content["result"]
    if run.items is None:
        run.results[run.position] = result
    else:
        run.results[run.position].append(result)
    if call.effect != "read":
        run.writes.add(call.fingerprint)
    run.unexamined = (run.position, result)
    _move_on(run)


def _playbook_ended(state: JobState, record: Record) -> None:
    run, data, content = _playing(state), record.data, record.content
    state.run = None
    if data["outcome"] == "handed_over":
        state.handed_over_writes |= run.writes
        state.last_refusal = Escalation(f"playbook_{data['reason']}", detail=content["told"])
    elif state.calls[0].routed_by_system1:
        state.ending = state.ending or Ending(
            "completed", None, content["reply"], "code", verified=data["verified"]
        )
    else:
        state.turn_had_result = True
    _settle(state, content["told"])


def _llm_reserved(state: JobState, record: Record) -> None:
    state.reservation = record.data["reserved"]


def _llm_failed(state: JobState, record: Record) -> None:
    state.reservation = None
    state.llm_failures += 1


def _take_up(state: JobState, call: Call) -> None:
    if not call.step:
        state.usage.decided_by[call.source] += 1
        call.step = state.usage.steps


def _verdict(state: JobState, record: Record) -> None:
    call, data = state.calls[0], record.data
    if data["outcome"] == "escalate" and not call.step:
        # System 1's guess is withdrawn. It was no step, and the planner sees it only as a candidate.
        state.calls.clear()
        state.turns.pop()
        state.turn_count -= 1
        state.rounds -= 1
        state.escalation = Escalation(data["reason"])
        return
    _take_up(state, call)
    call.exchange.args = record.content["args"]
    if data.get("repaired"):
        call.changed_by, call.origin = "The schema check", record.content["origin"]
    if data["outcome"] == "allow" and data.get("playbook"):
        call.phase = "playing"
        state.run = Frame(data["tool"], record.content["args"], record.content["origin"], call.step)
    elif data["outcome"] == "allow":
        call.phase, call.policy_version, call.tenant_scope = (
            "allowed",
            data["policy_version"],
            data["tenant_scope"],
        )
    elif data["outcome"] == "approval":
        call.phase, call.sent_for_approval = "proposed", True
    else:
        state.asked_after_rejection += data["reason"] == "already_rejected"
        _refuse(state, "blocked", f"Blocked ({data['reason']}): {record.content['message']}")


def _refuse(state: JobState, reason: str, told: str) -> None:
    if (call := state.calls[0]).doubt:
        # It may not be sent again, but an earlier attempt may have taken effect. Somebody must find out.
        call.phase = "undecidable"
        return
    state.last_refusal = Escalation(reason, detail=told)
    _settle(state, told)


def _settle(state: JobState, told: str, result: Record | None = None) -> None:
    call = state.calls.popleft()
    if call.changed_by:
        told = f"{call.changed_by} changed the arguments to {as_text(call.exchange.args)}. {told}"
    call.exchange.outcome = told
    if state.run:
        _step_settled(state.run, call, told, result)
    if state.calls:
        return
    if state.turn_had_result:
        state.refused_turns = state.malformed_replies = 0
    elif state.last_refusal:
        state.refused_turns += 1
    # System 1 decides after results. A refusal or an answer goes back to whoever can read it.
    heard_only_results = state.turn_had_result and not state.last_refusal
    state.escalation = None if heard_only_results else state.last_refusal or Escalation("user_answered")


def _asked(state: JobState, record: Record) -> None:
    data = record.data
    if data["kind"] == "question":
        _take_up(state, state.calls[0])
    state.item = Item(data["item"], data["kind"], data["role"], tuple(data["not_by"]), data["expires_at"])


def _answered(state: JobState, record: Record) -> None:
    data, content = record.data, record.content
    state.item = None
    match data["kind"], data["action"]:
        case "approval", "approve":
            call = state.calls[0]
            call.approved_digest, call.approved_by = data["digest"], data["by"]
            if state.run:
                state.run.guessed = False
            if data["edited"]:
                call.source, call.confidence, call.origin = "human", 1.0, content["origin"]
                call.changed_by, call.authors = "An approver", (*call.authors, data["by"])
                call.exchange.args = content["args"]
        case "approval", "reject":
            state.rejected.add(state.calls[0].fingerprint)
            why = f": {content['reason']}" if content.get("reason") else "."
            _turn_down(state, "rejected", f"Rejected by {data['by']}{why} Do not ask for this call again.")
        case "question", "answer" if remote := state.calls[0].delegation:
            remote.answer = content["text"]
        case "question", "answer":
            state.provenance.add_user_text(content["text"])
            _note(state, Event(type="user_message", text=content["text"]))
            _settle(state, content["text"])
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
    if any(call.routed_by_system1 for call in state.calls) and not (
        state.has_planner or state.calls[0].doubt
    ):
        state.ending = Ending("stopped", reason)
    _refuse(state, reason, told)


def _expired(state: JobState, record: Record) -> None:
    state.item = None
    _turn_down(state, "approval_expired", "Not run: nobody approved this call before the request expired.")


def _held(state: JobState, record: Record) -> None:
    state.held = record.data["reason"]


def _claimed(state: JobState, record: Record) -> None:
    call = state.calls[0]
    call.phase, call.effect, call.role = "claimed", record.data["effect"], record.data["role"]
    call.four_eyes = record.data["four_eyes"]
    call.attempts, call.claimed_at, call.checks = record.data["attempt"], state.last_at, 0


def _delegated(state: JobState, record: Record) -> None:
    call = state.calls[0]
    call.delegation = call.delegation or Delegation(accepted_at=state.last_at)
    call.delegation.follow(record.data["event"], record.content)


def _result(state: JobState, record: Record) -> None:
    call, data, content = state.calls[0], record.data, record.content
    state.item = None  # A late answer from the tool settles an unknown outcome.
    if data["outcome"] in ("ok", "failed"):
        _hear(state, call, record)
        return
    call.error = content["error"]
    if data.get("doubt"):
        call.doubt, call.doubted_at = data["doubt"], state.last_at
    call.phase = (
        "allowed" if data["outcome"] == "retry" else "unknown" if data["checkable"] else "undecidable"
    )


def _hear(state: JobState, call: Call, record: Record) -> None:
    content, succeeded = record.content, record.data["outcome"] == "ok"
    told = content["excerpt"] if succeeded else f"The call failed: {content['error']}"
    tool, fingerprint, trusted = call.exchange.tool, call.fingerprint, content.get("trusted", {})
    state.repeats = state.repeats + 1 if fingerprint == state.last_run else 1
    state.last_run, state.turn_had_result = fingerprint, True
    if succeeded and call.effect != "read":
        # An unfinished task is not "already done", but it may have done part, so a repeat needs approval.
        state.last_write = "" if record.data.get("unfinished") else fingerprint
        state.writes.add(fingerprint)
    state.provenance.add_trusted(trusted)
    state.provenance.add_tool_text(told)
    status = "ok" if succeeded else "error"
    _note(state, Event(type="tool_call", name=tool, status=status, args=call.exchange.args))
    _note(state, Event(type="tool_result", name=tool, status=status, text=told, trusted=trusted))
    if "reply" in content:
        state.ending = state.ending or Ending("completed", output=content["reply"], completed_by="code")
    _settle(state, told, record)


def _checking(state: JobState, record: Record) -> None:
    state.calls[0].checks += 1


def _checked(state: JobState, record: Record) -> None:
    call = state.calls[0]
    if record.data["finding"] == "not_done":
        call.phase, call.doubt = "allowed", None
    elif record.data["finding"] == "cannot_tell":
        call.phase = "undecidable"


def _cancel_requested(state: JobState, record: Record) -> None:
    state.ending, state.item = Ending("cancelled", record.data["reason"]), None


def _ended(state: JobState, record: Record) -> None:
    data, content = record.data, record.content
    state.ending = Ending(
        data["status"],
        data["stop_reason"],
        content["output"],
        data["completed_by"],
        content["error"],
        data["verified"],
    )
    state.ended, state.item = True, None


_TRANSITIONS: dict[Kind, Callable[[JobState, Record], None]] = {
    "started": _started,
    "pinned": _pinned,
    "decision": _decision,
    "llm_reserved": _llm_reserved,
    "llm_failed": _llm_failed,
    "verdict": _verdict,
    "rejudged": _rejudged,
    "asked": _asked,
    "answered": _answered,
    "expired": _expired,
    "held": _held,
    "claimed": _claimed,
    "delegated": _delegated,
    "result": _result,
    "checking": _checking,
    "checked": _checked,
    "loop_begun": _loop_begun,
    "step_skipped": _step_skipped,
    "value_needed": _value_needed,
    "playbook_ended": _playbook_ended,
    "cancel_requested": _cancel_requested,
    "ended": _ended,
}


@dataclass
class JobChange:
    """A state and its new records. The store commits all of them or none."""

    state: JobState
    now: float
    new_records: list[Record] = field(default_factory=list)
    found_held: bool = False
    """Whether a hold was looked into and still stands. That needs no new record."""

    def add(self, kind: Kind, data: dict[str, Any], content: dict[str, Any] | None = None) -> None:
        record = Record(kind, data, content or {})
        apply(self.state, record, self.now)
        self.new_records.append(record)
