"""The route for an outside agent's calls. Each is a job of its own, so one that waits holds up no other."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from twogear.api.guards import ExactJson
from twogear.api.native.jobs import MAX_WAIT_SECONDS, Body, Id, awaited
from twogear.api.service import Caller, Shared, large_reply
from twogear.api.starting import Order, start
from twogear.api.watcher import ended, paused
from twogear.engine.spec.fields import Name
from twogear.engine.templates import as_text, excerpt
from twogear.schemas.api import Job
from twogear.schemas.calls import CallState

router = APIRouter(route_class=ExactJson)

Label = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]

_USUAL_WAIT_SECONDS = 30
_WAITS_FOR = {
    "approval": "waits for a person's approval",
    "unknown_outcome": "may or may not have taken effect, and waits until that is known",
    "question": "waits for a person's answer",
    "halted": "waits, because calls are halted",
    "tool_changed": "waits until a person has reviewed a change to its tool",
    "same_call_unresolved": "waits until the outcome of an identical call is known",
    "timer": "waits for a set time",
    "event": "waits for an outside event",
    "children": "waits for the jobs that it started",
}
_REFUSALS = ("blocked", "rejected", "approval_expired", "budget_")


class NewCall(Body):
    tool: Label
    args: dict[str, Any] = {}
    id: Id
    session: Label | None = None
    agent: Name | None = None
    context: dict[str, Any] = {}
    wait: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)] | None = None
    """Seconds to wait for the call to end. Unset: until it has ended or waits for something."""


def state_of(call_id: str, job: Job) -> CallState:
    edits = [
        f"An approver changed the arguments of {call['tool']} to {excerpt(as_text(call['args']))}."
        for call in job.edited
    ]
    state = CallState(id=call_id, job=job.id, status="ok", message=" ".join(edits) or None)
    if job.status == "completed":
        # A playbook with no `result` answers with its reply. A tool's None stays None.
        replies = job.result is None and job.completed_by == "code"
        return state.model_copy(update={"result": job.output if replies else job.result})
    if job.status == "running":
        return state.model_copy(update={"status": "running", "message": "This call is still running."})
    if job.status == "waiting":
        reason = job.pending[0].kind if job.pending else job.held or ""
        message = (
            f"This call {_WAITS_FOR.get(reason, 'is held, and goes on by itself or when a person acts')}."
        )
        if reason == "unknown_outcome":  # The tool's own error is what lets a model change course.
            message = f"{job.pending[0].message or message} A person or a check will settle it."
        return state.model_copy(update={"status": "waiting", "message": message})
    reason = job.stop_reason or job.status
    message = job.error or f"This call has ended without a result ({reason.replace('_', ' ')})."
    if reason.startswith("budget_") and job.session:
        message = (
            f"The session has used up its budget. {message} Start a new session, or raise the agent's budget."
        )
    if job.unresolved_step is not None:
        message = f"{message} It may still have taken effect, so check before making it again."
    message = " ".join([*edits, message])
    refused = reason.startswith(_REFUSALS) and job.unresolved_step is None
    return state.model_copy(update={"status": "blocked" if refused else "failed", "message": message})


@router.post("/calls", response_model=CallState)
async def make_call(new: NewCall, who: Caller, service: Shared) -> Response:
    """Pass a call through the gate. The same `id` again starts nothing, and gives the call's state."""
    order = Order(await service.agent(new.agent), new.context, call=(new.tool, new.args), session=new.session)
    # The prefix keeps a key that can only make calls from taking the ids of other jobs.
    job, _ = await start(service, who, f"call-{new.id}", order)
    wanted, seconds = (paused, _USUAL_WAIT_SECONDS) if new.wait is None else (ended, new.wait)
    return await large_reply(state_of(new.id, await awaited(service, job, wanted, seconds)))
