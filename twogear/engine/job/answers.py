"""People's answers to inbox items."""

from dataclasses import dataclass, replace
from typing import Any

from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.canonical import digest
from twogear.engine.errors import Forbidden, InvalidRequest
from twogear.engine.job import decisions, effects, machine
from twogear.engine.job.records import Action, Answered, ItemKind, ProposedCall
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.catalog import Definition, Tool

_ACCEPTED: dict[ItemKind, tuple[tuple[Action, ...], str]] = {
    "approval": (("approve", "reject"), "`approve` or `reject`"),
    "quarantine": (("approve", "reject"), "`approve` to release it, or `reject`"),
    "question": (("answer", "reject"), "`answer` or `reject`"),
    "escalation": (("answer", "reject"), "`answer` or `reject`"),
    "unknown_outcome": (("done", "retry", "failed"), "`resolve` with --done, --retry or --failed"),
}


@dataclass(frozen=True)
class Answer:
    action: Action
    reason: str | None = None
    text: str | None = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    result: Any = None


def answer(
    job: JobChange, definition: Definition, policy_version: str, who: Principal, given: Answer
) -> None:
    """Record an answer to the job's open item. A refused answer leaves the item open."""
    item = job.state.item
    assert item is not None
    actions, remedy = _ACCEPTED[item.kind]
    if given.action not in actions:
        raise InvalidRequest(f"{item.id} is of the kind {item.kind}. Use {remedy}.")
    if item.role:
        who.require(item.role, f"decide {item.id}")
    if given.action in ("approve", "retry", "answer") and who.name in item.not_by:
        raise Forbidden(
            f"{who.name!r} asked for this call, and it needs four eyes. Have someone else release it."
        )
    call = job.state.call
    record = Answered(
        item=item.id, kind=item.kind, action=given.action, by=who.name, reason=given.reason or None
    )
    record = replace(record, step=call.id if call else None)
    if given.action == "approve" and item.kind == "approval":
        _approve(job, definition, given, record)
    elif given.action == "answer" and item.kind == "escalation":
        _take_over(job, definition, given, record, policy_version)
    elif given.tool or given.args:
        raise InvalidRequest(f"This answer to {item.id} takes no tool or arguments. Leave them out.")
    elif given.action == "answer":
        job.add(replace(record, text=_text(given, "Give the answer as text.")))
    else:
        job.add(record)
        if given.action == "done" and call:
            effects.succeed(job, definition.tools[call.exchange.tool], given.result, settled_by="human")
        elif given.action == "failed":
            effects.fail(
                job, f"{who.name} found that it did not take effect. {given.reason or ''}".strip(), "human"
            )
    machine.settle(job)


def _text(given: Answer, remedy: str) -> str:
    if not given.text or not given.text.strip():
        raise InvalidRequest(f"The answer is empty. {remedy}")
    return given.text


def _valid(tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    if fault := argument_fault(args, tool.descriptor.input_schema):
        raise InvalidRequest(
            f"These arguments do not fit {tool.name}: {fault}. Correct them; the item still waits."
        )
    normalized: dict[str, Any] = normalize(args)
    return normalized


def _approve(job: JobChange, definition: Definition, given: Answer, record: Answered) -> None:
    state, call = job.state, job.state.calls[0]
    tool, shown, changes = definition.tools[call.exchange.tool], call.exchange.args, given.args or {}
    kept = {name: value for name, value in shown.items() if name not in changes}
    args = _valid(tool, kept | {name: value for name, value in changes.items() if value is not None})
    edited = digest(args) != digest(shown)
    if edited:
        before = state.origins(call)
        same = {name for name in args if name in shown and digest(args[name]) == digest(shown[name])}
        record = replace(
            record, args=args, origin={name: before[name] if name in same else "user" for name in args}
        )
    # Under four-eyes an edit is a new request: it takes a second person to approve it.
    binds = not (edited and tool.rules.approval_terms.four_eyes)
    job.add(replace(record, edited=edited, digest=state.call_digest(call.id, tool, args) if binds else None))


def _take_over(
    job: JobChange, definition: Definition, given: Answer, record: Answered, policy_version: str
) -> None:
    state = job.state
    decision = replace(
        decisions.draft(state, "human", policy_version), by=record.by, input_hash=decisions.input_hash(state)
    )
    if given.tool is None and given.args is None:
        text = _text(given, "Give the final text, or a tool and its arguments.")
        decision = replace(decision, output="answer", answer=text)
    elif given.text:
        raise InvalidRequest("An escalation is answered with final text or with a tool call. Give only one.")
    elif given.tool is None or given.tool not in definition.tools:
        raise InvalidRequest(
            f"Name one of the agent's tools: {', '.join(definition.tools) or 'it has none'}."
        )
    else:
        args = _valid(definition.tools[given.tool], given.args or {})
        call = ProposedCall(
            id=state.next_id("call"), tool=given.tool, args=args, origin=dict.fromkeys(args, "user")
        )
        decision = replace(decision, output="calls", tool=given.tool, calls=[call])
    job.add(replace(record, policy_version=policy_version))
    job.add(decision)
