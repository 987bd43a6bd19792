"""What callers ask of a job besides answers: to begin with a given call, to take an event or a message, to go on."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from twogear.engine import limits
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import dumps
from twogear.engine.errors import Conflict, InvalidRequest, TooLarge
from twogear.engine.job import decisions, inbox, machine
from twogear.engine.job import records as r
from twogear.engine.job.conversation import remembered
from twogear.engine.job.encoding import Json, decode
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.job.transitions.life import hear_of
from twogear.engine.spec.agent import Budget
from twogear.engine.spec.catalog import Definition


def goal_for(name: str, *, external: bool = False) -> str:
    """It holds no input, since a value in the goal would count as the user's own words."""
    return f"Call {name[:100]}." if external else f"Run the playbook {name}."


def memory(content: Json) -> r.Remembered:
    record = decode(r.Remembered.KIND, {}, content)
    assert isinstance(record, r.Remembered)
    return record


def recall(state: JobState, memories: Iterable[r.Remembered]) -> None:
    """Tell a job that has just started what the earlier jobs of its conversation or session left, oldest first."""
    said = []
    for memory in memories:
        said += memory.said
        state.recalled += memory.results
    if state.in_session:
        hear_of(state, said)
    else:
        hear_of(state, remembered(said))
        state.task = replace(state.task, earlier=remembered([*said, *state.task.earlier]))
    for call in state.recalled:
        state.learn(call.tool, call.args, call.trusted, is_read=call.read)
        state.provenance.add_trusted(call.trusted if isinstance(call.trusted, dict) else {"": call.trusted})
        state.provenance.add_tool_text(call.excerpt)


def call_of_playbook(definition: Definition, name: str, inputs: dict[str, Any]) -> r.ProposedCall:
    """An authenticated caller gave the inputs, so they are as trusted as its context."""
    if name not in definition.playbooks:
        known = ", ".join(definition.playbooks)
        remedy = f"Use one of: {known}." if known else "Add one under `playbooks` in its file."
        raise InvalidRequest(f"{definition.name} has no playbook {name[:100]!r}. {remedy}")
    if fault := argument_fault(inputs, definition.tools[name].descriptor.input_schema):
        raise InvalidRequest(f"These inputs do not fit {name}: {fault}. Correct them; nothing was started.")
    return r.ProposedCall(id="call", tool=name, args=inputs, origin=dict.fromkeys(inputs, "context"))


def begin_with(
    job: JobChange, definition: Definition, source: r.Source, call: r.ProposedCall, policy: str
) -> None:
    """The job is for this one call, and ends with it."""
    state = job.state
    machine.pin(job, definition)
    record = replace(
        decisions.draft(state, source, policy),
        output="calls",
        final=True,
        by=state.started_by if source == "external" else None,
        tool=call.tool if call.tool in definition.tools else None,
        input_hash=state.salted([call.tool, call.args]),
        calls=[replace(call, id=state.next_id("call"))],
    )
    job.add(record)


def _key(state: JobState, given: str | None) -> str | None:
    return None if given is None else state.salted(["event", given])


def has_received(state: JobState, event_id: str | None) -> bool:
    return _key(state, event_id) in state.keys


def _require_listening(state: JobState) -> None:
    if state.ending:
        raise Conflict(
            f"The job is ending as {state.ending.status}, and takes no more events. Nothing was stored."
        )


def send_event(job: JobChange, name: str, data: Any, event_id: str | None, *, by: str) -> None:
    """It is kept until a wait takes it. One id counts once."""
    state = job.state
    if has_received(state, event_id):
        return
    _require_listening(state)
    if len(dumps(data, ensure_ascii=False).encode(errors="surrogatepass")) > limits.MAX_EVENT_BYTES:
        raise TooLarge("An event's data may be 1 MiB. Send a reference, and let a tool read the rest.")
    if len(state.mailbox) >= limits.MAX_UNREAD_EVENTS:
        raise TooLarge(
            f"The job holds {len(state.mailbox):,} events that no wait has taken. Check the event's name."
        )
    job.add(r.EventReceived(by=by, key=_key(state, event_id), name=name, payload=data))
    machine.settle(job)


def steer(job: JobChange, text: str, event_id: str | None, *, by: str) -> None:
    """The planner, or with none a person, reads it before choosing again. Nothing that waits is withdrawn."""
    state = job.state
    if has_received(state, event_id):
        return
    _require_listening(state)
    if not text.strip():
        raise InvalidRequest("The message is empty. Say what the job should do.")
    if len(text) > limits.MAX_MESSAGE_CHARACTERS or len(state.messages) >= limits.MAX_UNREAD_MESSAGES:
        raise TooLarge(
            f"A job holds {limits.MAX_UNREAD_MESSAGES} unread messages of {limits.MAX_MESSAGE_CHARACTERS:,} "
            "characters each. Send a shorter one, or wait until the others are read."
        )
    job.add(r.Steered(by=by, key=_key(state, event_id), text=text))
    if state.item and state.item.kind == "approval":
        job.add(replace(state.item.asked, message=inbox.with_messages(state.item.asked.message, [text])))
    machine.settle(job)


def cancel(job: JobChange, reason: str, *, by: str | None) -> None:
    """A job that has ended stays as it is, unless it has left writes that cancelling would undo."""
    state = job.state
    children = state.children.started if state.children else []
    of_children = state.status == "stopped" and any(child.status == "stopped" for child in children)
    if state.ended and not state.erased and (machine.can_be_undone(state) or of_children):
        job.add(r.Retried(by=by or "Temporal", budget={}))
    machine.request_cancel(job, reason, by=by)


def why_not_retry(state: JobState) -> str | None:
    if state.erased:
        return "The job's content is erased, so it cannot go on. Start a new job."
    if not state.ended or state.status not in ("failed", "stopped"):
        return f"The job is {state.status}. Only a job that has failed or stopped can be retried."
    if any(write.undone for write in state.sent.values()):
        return "The job's writes were undone, so there is nothing to go on from. Start a new job."
    if state.turns and state.turns[0].source == "external" and not (state.calls or state.set_aside):
        return "The job's one call has been answered. Send it again as a new call."
    return None


def retry(job: JobChange, budget: Mapping[str, Any], *, by: str) -> None:
    """Go on from the record. `budget` replaces those limits, which count all that the job has used."""
    state = job.state
    if refusal := why_not_retry(state):
        raise Conflict(refusal)
    try:
        changes = Budget.model_validate(budget).model_dump(include=set(budget))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidRequest(
            f"The budget's {fault['loc'][0]!r} is wrong ({fault['msg']}). Give steps, cost_usd, tokens or time."
        ) from None
    reason = (state.ending and state.ending.stop_reason) or ""
    limit = {"budget_cost": "cost_usd"}.get(reason, reason.removeprefix("budget_"))
    has_own_limits = state.limits != r.Limits()
    if (
        reason.startswith("budget_")
        and not has_own_limits
        and changes.get(limit, 0) <= getattr(state.budget, limit)
    ):
        raise InvalidRequest(
            f"The job stopped at its limit of {getattr(state.budget, limit):g} for {limit}, and would again. "
            f"Give a higher one: --budget {limit}=N."
        )
    job.add(r.Retried(by=by, budget=changes))
    machine.settle(job)
