"""Asking people."""

from twogear.engine.job.records import Asked
from twogear.engine.job.state import Call, Escalation
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Tool

_MAY_SAY_MORE = ". The request may say more than this call does, so read it before you approve"


def _barred(job: JobChange, call: Call, four_eyes: bool) -> list[str]:
    return sorted({job.state.started_by, *call.authors}) if four_eyes else []


def ask_for_approval(job: JobChange, call: Call, tool: Tool) -> None:
    verdict, terms = call.verdict, tool.rules.approval_terms
    assert verdict is not None
    unfamiliar = call.source == "system1" and call.route and call.route.familiar is False
    job.add(
        Asked(
            item=job.state.next_id("item"),
            kind="approval",
            step=call.id,
            tool=tool.name,
            digest=verdict.digest,
            reason=verdict.reason,
            role=terms.role,
            not_by=_barred(job, call, terms.four_eyes),
            expires_at=job.now + terms.expires if terms.expires else None,
            args=verdict.args,
            origin=verdict.origin,
            message=verdict.message + (_MAY_SAY_MORE if unfamiliar else ""),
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
            not_by=_barred(job, call, call.four_eyes),
            message=prompt,
            args=call.exchange.args,
        )
    )


def ask_for_outcome(job: JobChange, call: Call) -> None:
    job.add(
        Asked(
            item=job.state.next_id("item"),
            kind="unknown_outcome",
            step=call.id,
            tool=call.exchange.tool,
            reason=call.doubt,
            role=call.role,
            not_by=_barred(job, call, call.four_eyes),
            args=call.exchange.args,
            message=f"This call may or may not have taken effect: {call.error}",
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
            message=escalation.detail,
            goal=job.state.goal,
        )
    )
