"""People's answers to inbox items."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from twogear.engine.arguments.repair import credentials_for
from twogear.engine.arguments.validation import argument_fault, normalize
from twogear.engine.canonical import digest, loads
from twogear.engine.errors import Forbidden, InvalidRequest
from twogear.engine.job import decisions, effects, inbox, machine
from twogear.engine.job.records import Action, Answered, ItemKind, ProposedCall
from twogear.engine.job.state import Call, Item, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.policy.gate import ApprovalTerms, Approver, combined, lacking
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
    _require_standing(job.state, definition, item, who, given.action)
    call = job.state.call
    record = Answered(
        item=item.id, kind=item.kind, action=given.action, by=who.name, reason=given.reason or None
    )
    record = replace(record, step=call.id if call else None)
    if given.action == "approve" and item.kind == "approval":
        _approve(job, definition, who, given, record)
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
        elif given.action == "failed" and call:
            effects.fail(
                job,
                definition.tools[call.exchange.tool],
                f"{who.name} found that it did not take effect. {given.reason or ''}".strip(),
                "human",
            )
    machine.settle(job)


def _terms(definition: Definition, call: Call) -> ApprovalTerms:
    """The verdicts of release 0.1 do not hold them."""
    recorded = call.verdict.terms if call.verdict else None
    return recorded or combined([definition.tools[call.exchange.tool].rules.approval_terms])


def _interest(state: JobState, call: Call, who: Principal) -> Literal["requester", "author"] | None:
    if who.name in inbox.requesters(state) and not who.local:
        return "requester"
    return "author" if who.name in inbox.authors(state, call) else None


def _require_standing(
    state: JobState, definition: Definition, item: Item, who: Principal, action: Action
) -> None:
    asked, call = item.asked, state.call
    roles, barred, four_eyes = [asked.role], who.name in asked.not_by, bool(call and call.four_eyes)
    if call and item.kind == "approval":
        terms = _terms(definition, call)
        needed = (
            terms.quorums
            if action == "reject"
            else lacking(terms, inbox.approvers(call, asked.digest, asked.summary))
        )
        roles, four_eyes = [each.role for each in needed if each.role] or [None], terms.four_eyes
        barred |= not terms.requester and _interest(state, call, who) == "requester"
    if action == "approve" and who.name in asked.approved_by:
        raise Forbidden(
            f"{who.name!r} has approved this call already. It takes {asked.count} different people."
        )
    if roles[0] and not any(role and who.has(role) for role in roles):
        who.require(roles[0], f"decide {item.id}")
    if barred and (four_eyes or not who.local) and action in ("approve", "retry", "answer"):
        if four_eyes:
            raise Forbidden(
                f"{who.name!r} asked for this call, and it needs four eyes. Have someone else release it."
            )
        raise Forbidden(
            f"{who.name!r} started or steered this job, and so may not release its calls. Have someone else do it, "
            "or give the tool `approval: {requester: true}`."
        )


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


def _edited(tool: Tool, call: Call, changes: dict[str, Any] | None) -> dict[str, Any]:
    """A null takes an argument out."""
    kept = {name: value for name, value in call.exchange.args.items() if name not in (changes or {})}
    return _valid(tool, kept | {name: value for name, value in (changes or {}).items() if value is not None})


def summary_after(state: JobState, definition: Definition, changes: dict[str, Any] | None) -> str | None:
    """What the call that waits for approval would do once edited. None: it would be previewed and shown anew."""
    call = state.calls[0]
    tool = definition.tools[call.exchange.tool]
    return inbox.summary_of(state, call, tool, _edited(tool, call, changes))


def _approve(job: JobChange, definition: Definition, who: Principal, given: Answer, record: Answered) -> None:
    state, call, item = job.state, job.state.calls[0], job.state.item
    assert item is not None
    tool, shown, terms = definition.tools[call.exchange.tool], call.exchange.args, _terms(definition, call)
    args = _edited(tool, call, given.args)
    edited, interest = digest(args) != digest(shown), _interest(state, call, who)
    record = replace(record, edited=edited, roles=sorted(who.roles), interest=interest)
    record = replace(
        record,
        digest=state.call_digest(call.id, tool, args),
        summary=inbox.summary_of(state, call, tool, args),
    )
    if edited:
        before = state.origins(call)
        same = {name for name in args if name in shown and digest(args[name]) == digest(shown[name])}
        record = replace(
            record, args=args, origin={name: before[name] if name in same else "user" for name in args}
        )
        # An edit is a new request. Under four-eyes its author cannot be among those who approve it.
        job.add(
            replace(record, interest=interest or "author", digest=None if terms.four_eyes else record.digest)
        )
        return
    so_far = inbox.approvers(call, record.digest, record.summary)
    pending = bool(lacking(terms, [*so_far, Approver(who.name, who.roles, interest)]))
    job.add(replace(record, pending=pending))
    if pending:
        inbox.ask_the_rest(job, call, terms, replace(item.asked, digest=record.digest))


def _typed(text: str, schema: dict[str, Any] | None) -> Any:
    if schema is None:
        return None
    try:
        fault = argument_fault(value := loads(text), schema)
    except ValueError:
        fault = "it is not JSON"
    if fault:
        raise InvalidRequest(
            f"The answer does not fit the job's `output` schema: {fault}. The item still waits."
        )
    return value


def _take_over(
    job: JobChange, definition: Definition, given: Answer, record: Answered, policy_version: str
) -> None:
    state = job.state
    decision = replace(
        decisions.draft(state, "human", policy_version), by=record.by, input_hash=decisions.input_hash(state)
    )
    if given.tool is None and given.args is None:
        text = _text(given, "Give the final text, or a tool and its arguments.")
        decision = replace(
            decision, output="answer", answer=text, result=_typed(text, state.output_schema(definition))
        )
    elif given.text:
        raise InvalidRequest("An escalation is answered with final text or with a tool call. Give only one.")
    elif given.tool is None or given.tool not in definition.tools:
        raise InvalidRequest(
            f"Name one of the agent's tools: {', '.join(definition.tools) or 'it has none'}."
        )
    else:
        tool, args = definition.tools[given.tool], given.args or {}
        args = _valid(tool, args | credentials_for(tool, args, state.context))
        call = ProposedCall(
            id=state.next_id("call"), tool=given.tool, args=args, origin=dict.fromkeys(args, "user")
        )
        decision = replace(decision, output="calls", tool=given.tool, calls=[call])
    job.add(replace(record, policy_version=policy_version))
    job.add(decision)
