"""Asking people."""

from typing import Any

from twogear.engine.job.records import ItemKind
from twogear.engine.job.state import Call, Escalation
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.agent import Approval


def _ask(job: JobChange, kind: ItemKind, data: dict[str, Any], content: dict[str, Any]) -> None:
    terms: dict[str, Any] = {"role": None, "not_by": [], "expires_at": None}
    job.add("asked", {"item": job.state.next_id("item"), "kind": kind, **terms, **data}, content)


def _authors(job: JobChange, call: Call) -> list[str]:
    return sorted({job.state.started_by, *call.authors})


def ask_for_approval(
    job: JobChange, call: Call, terms: Approval, verdict: dict[str, Any], why: dict[str, Any]
) -> None:
    data = {key: verdict[key] for key in ("step", "tool", "digest", "reason")}
    data["role"] = terms.role
    data["not_by"] = _authors(job, call) if terms.four_eyes else []
    data["expires_at"] = job.now + terms.expires if terms.expires else None
    _ask(job, "approval", data, why)


def ask_question(job: JobChange, call: Call) -> None:
    data = {"step": job.state.usage.steps + 1, "reason": "planner_asked"}
    _ask(job, "question", data, {"message": str(call.exchange.args.get("question", ""))})


def ask_for_harness(job: JobChange, call: Call, prompt: str) -> None:
    """The question may be a request for approval over there, so it goes to the tool's approvers."""
    data: dict[str, Any] = {"step": call.step, "tool": call.exchange.tool, "reason": "harness_asked"}
    data["role"] = call.role
    data["not_by"] = _authors(job, call) if call.four_eyes else []
    _ask(job, "question", data, {"message": prompt, "args": call.exchange.args})


def ask_for_outcome(job: JobChange, call: Call) -> None:
    _ask(
        job,
        "unknown_outcome",
        {
            "step": call.step,
            "tool": call.exchange.tool,
            "reason": call.doubt,
            "role": call.role,
            "not_by": _authors(job, call) if call.four_eyes else [],
        },
        {
            "args": call.exchange.args,
            "message": f"This call may or may not have taken effect: {call.error}",
            "idempotency_key": job.state.idempotency_key(call.step),
        },
    )


def ask_to_take_over(job: JobChange, escalation: Escalation) -> None:
    _ask(
        job,
        "quarantine" if escalation.to == "quarantine" else "escalation",
        {"reason": escalation.reason, "candidates": job.state.candidates},
        {"message": escalation.detail, "goal": job.state.goal},
    )
