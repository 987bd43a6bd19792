"""Asking people."""

from dataclasses import replace
from typing import Any

from twogear.engine.arguments.validation import normalize
from twogear.engine.job.records import Asked, ProposedCall
from twogear.engine.job.state import Call, Escalation, JobState, fingerprint_of
from twogear.engine.job.transitions import JobChange
from twogear.engine.paths import MissingValue
from twogear.engine.policy.gate import ApprovalTerms, Approver, lacking
from twogear.engine.policy.origins import Provenance, least_trusted
from twogear.engine.spec.agent import Invocation
from twogear.engine.spec.catalog import Tool
from twogear.engine.templates import as_text, excerpt, references, render
from twogear.schemas.system1 import Origin

_MAY_SAY_MORE = ". The request may say more than this call does, so read it before you approve"
_SUMMARY_CHARACTERS = 1000


def derived_call(
    state: JobState, call: Call, template: Invocation, trusted: Provenance | None = None, **more: Any
) -> ProposedCall:
    """A check, preview or undo of a call. A value that is copied from the call keeps the trust that it had."""
    of_call = state.origins(call)
    args = normalize(render(template.args, {"args": call.exchange.args, "context": state.context} | more))

    def origin(name: str) -> Origin:
        paths = [path.split(".") for path in references(template.args[name])]
        copied = [of_call.get("".join(path[1:2]), "generated") for path in paths if path[0] == "args"]
        if any(path[0] == "result" for path in paths):
            copied.append(
                "trusted" if trusted and trusted.origin_of(args[name]) == "trusted" else "untrusted"
            )
        return least_trusted(["context", *copied])

    return ProposedCall(
        id="call", tool=template.tool, args=args, origin={name: origin(name) for name in args}
    )


def preview_of(state: JobState, call: Call, tool: Tool, args: dict[str, Any]) -> ProposedCall | None:
    try:
        return derived_call(state, call, tool.rules.preview, args=args) if tool.rules.preview else None
    except MissingValue:
        return None


def fingerprint(call: ProposedCall) -> str:
    return fingerprint_of(call.tool, call.args)


def summary_of(state: JobState, call: Call, tool: Tool, args: dict[str, Any]) -> str | None:
    """What the call would do with these arguments. None if that cannot be said, as when they need another preview."""
    if tool.rules.summary is None:
        return None
    scope = {"args": args, "context": state.context}
    if (read := preview_of(state, call, tool, args)) and call.previewed == fingerprint(read):
        scope["preview"] = call.preview
    try:
        return excerpt(as_text(render(tool.rules.summary, scope)), _SUMMARY_CHARACTERS)
    except MissingValue:
        return None


def approvers(call: Call, digest: str | None, summary: str | None) -> list[Approver]:
    """Those who approved this very call, and were told that it would do this."""
    return [each.approver for each in call.approvals if (each.digest, each.summary) == (digest, summary)]


def authors(state: JobState, call: Call) -> set[str]:
    return {*requesters(state), *call.authors, *state.informed_by}


def requesters(state: JobState) -> set[str]:
    """Whoever has steered a job has asked for what its planner does."""
    return {
        state.started_by,
        *state.asked_by,
        *(state.steered_by if any(turn.source == "system2" for turn in state.turns) else ()),
    }


def _barred(state: JobState, call: Call, *, four_eyes: bool, requester: bool = True) -> list[str]:
    if four_eyes:
        return sorted(authors(state, call))
    return (
        []
        if requester
        else sorted(requesters(state) - ({state.started_by} if state.started_locally else set()))
    )


def with_messages(text: str | None, messages: list[str]) -> str | None:
    """Whoever decides must know what the user has said since the call was planned."""
    return excerpt("\n".join(filter(None, [text, *(f"The user adds: {each}" for each in messages)]))) or None


def ask_for_approval(job: JobChange, call: Call, tool: Tool) -> None:
    state, verdict = job.state, call.verdict
    assert verdict is not None and verdict.terms is not None
    unfamiliar = call.source == "system1" and call.route and call.route.assurance and not call.route.familiar
    why = verdict.message.rstrip(".") + _MAY_SAY_MORE if unfamiliar else verdict.message
    asked = Asked(
        item=state.next_id("item"),
        kind="approval",
        step=call.id,
        tool=tool.name,
        digest=verdict.digest,
        reason=verdict.reason,
        expires_at=job.now + verdict.terms.expires if verdict.terms.expires else None,
        args=verdict.args,
        origin=verdict.origin,
        message=with_messages(why, state.messages),
        summary=summary_of(state, call, tool, verdict.args),
        goal=excerpt(state.goal, _SUMMARY_CHARACTERS),
    )
    ask_the_rest(job, call, verdict.terms, asked)


def ask_the_rest(job: JobChange, call: Call, terms: ApprovalTerms, asked: Asked) -> None:
    """Put the item to those who are still needed."""
    given = approvers(call, asked.digest, asked.summary)
    names, needed = sorted({each.name for each in given}), lacking(terms, given) or terms.quorums
    barred = _barred(job.state, call, four_eyes=terms.four_eyes, requester=terms.requester)
    job.add(
        replace(
            asked,
            role=next((each.role for each in needed if each.role), None),
            not_by=sorted({*barred, *names}),
            count=len(names) + max(each.count for each in needed),
            approved_by=names,
        )
    )


def ask_question(job: JobChange, call: Call) -> None:
    item, step, text = (
        job.state.next_id("item"),
        job.state.id_of(call),
        str(call.exchange.args.get("question", "")),
    )
    job.add(Asked(item=item, kind="question", step=step, reason="planner_asked", message=text))


def ask_for_harness(job: JobChange, call: Call, prompt: str) -> None:
    """The question may be a request for approval over there, so it goes to the tool's approvers."""
    job.add(
        Asked(
            item=job.state.next_id("item"),
            kind="question",
            step=call.id,
            tool=call.exchange.tool,
            reason="harness_asked",
            role=call.role,
            not_by=_barred(job.state, call, four_eyes=call.four_eyes),
            message=prompt,
            args=call.exchange.args,
        )
    )


def ask_for_outcome(job: JobChange, call: Call) -> None:
    """Sending a call again is for those who may approve it."""
    requester = not call.approvals or any(each.approver.interest == "requester" for each in call.approvals)
    job.add(
        Asked(
            item=job.state.next_id("item"),
            kind="unknown_outcome",
            step=call.id,
            tool=call.exchange.tool,
            reason=call.doubt,
            role=call.role,
            not_by=_barred(job.state, call, four_eyes=call.four_eyes, requester=requester),
            args=call.exchange.args,
            message=f"This call may or may not have taken effect: {call.error}",
            summary=call.approvals[-1].summary if call.approvals else None,
            idempotency_key=job.state.idempotency_key(call.id),
        )
    )


def ask_to_take_over(job: JobChange, escalation: Escalation) -> None:
    job.add(
        Asked(
            item=job.state.next_id("item"),
            kind="quarantine" if escalation.to == "quarantine" else "escalation",
            reason=escalation.reason,
            candidates=job.state.candidates,
            message=with_messages(escalation.detail, job.state.messages),
            goal=job.state.goal,
        )
    )
