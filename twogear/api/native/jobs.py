"""Routes for jobs and the inbox."""

import secrets
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from twogear.api.service import Caller, Service, Shared, reply, storable_name
from twogear.engine.canonical import version_of
from twogear.engine.errors import Conflict, InvalidRequest
from twogear.engine.job import answers, machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Status
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.fields import Name
from twogear.schemas.api import Item, Job
from twogear.store import inbox, jobs
from twogear.store.journal import Edit, JobEnded

router = APIRouter()

Limit = Annotated[int, Query(ge=1, le=1000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewJob(Body):
    goal: str
    id: Annotated[str, Field(max_length=200), AfterValidator(storable_name)] | None = None
    context: dict[str, Any] = {}
    agent: Name | None = None


class NewAnswer(Body):
    action: answers.Action
    reason: str | None = None
    text: str | None = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    result: Any = None


async def cancel(service: Service, who: Principal, ref: JobRef) -> None:
    with suppress(JobEnded):
        async with service.change(ref, "cancelled") as edit:
            machine.request_cancel(edit.job, "cancelled", by=who.name)


async def take_answer(
    service: Service, edit: Edit, who: Principal, item_id: str, given: answers.Answer
) -> bool:
    """False if the job no longer waits on this item."""
    state = edit.job.state
    if state.item is None or state.item.id != item_id:
        return False
    definition = await service.versions.definition(edit.connection, state.agent_version)
    answers.answer(edit.job, definition, edit.policy_version, who, given)
    return True


@router.post(
    "/jobs", response_model=Job, status_code=201, responses={200: {"description": "It already existed"}}
)
async def start_job(
    new: NewJob, who: Caller, service: Shared, idempotency_key: Annotated[str | None, Header()] = None
) -> Response:
    """The same `id`, or with no id the same `Idempotency-Key`, is the same job, and starts nothing."""
    if not new.goal.strip():
        raise InvalidRequest("The goal is empty. Say what the job should do.")
    agent = await service.agent(new.agent)
    job_id = new.id or f"job_{version_of(idempotency_key) if idempotency_key else secrets.token_hex(8)}"
    ref = await service.journal.start(who, job_id, agent, new.goal, new.context)
    if ref is None:
        return reply(Job(**await service.view(await service.job(who, job_id))))
    await service.wake(agent, ref, "started")
    return reply(Job(**await service.view(ref)), 201)


@router.get("/jobs", response_model=list[Job])
async def list_jobs(
    who: Caller, service: Shared, status: Status | None = None, before: str | None = None, limit: Limit = 100
) -> Response:
    """Newest first. For the next page, pass the last job's id as `before`."""
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        return reply(
            [Job(**job) for job in await jobs.newest(connection, status=status, before=before, limit=limit)]
        )


@router.get("/jobs/{job_id}", response_model=Job)
async def show_job(job_id: str, who: Caller, service: Shared) -> Response:
    return reply(Job(**await service.view(await service.job(who, job_id))))


@router.post("/jobs/{job_id}/cancel", response_model=Job)
async def cancel_job(job_id: str, who: Caller, service: Shared) -> Response:
    """Ends the job at once, or as soon as a write in flight has answered. An ended job stays as it is."""
    ref = await service.job(who, job_id)
    await cancel(service, who, ref)
    return reply(Job(**await service.view(ref)))


@router.get("/inbox", response_model=list[Item])
async def list_inbox(who: Caller, service: Shared, after: str | None = None, limit: Limit = 100) -> Response:
    """Oldest first. For the next page, pass the last item's id as `after`."""
    async with service.transaction(who) as connection:
        return reply([Item(**item) for item in await inbox.pending(connection, after=after, limit=limit)])


@router.post("/inbox/{item_id}", response_model=Job)
async def answer_item(item_id: str, given: NewAnswer, who: Caller, service: Shared) -> Response:
    """Of several answers the first counts. The others get 409."""
    async with service.transaction(who) as connection:
        entry = await inbox.entry(connection, item_id)
    taken = False
    try:
        async with service.change(entry.job, item_id) as edit:
            taken = await take_answer(service, edit, who, item_id, answers.Answer(**dict(given)))
    except JobEnded:
        pass
    if taken:
        return reply(Job(**await service.view(entry.job)))
    async with service.transaction(who) as connection:
        entry = await inbox.entry(connection, item_id)
    how = f"{entry.outcome}, by {entry.decided_by}" if entry.decided_by else entry.outcome
    raise Conflict(f"{item_id} is already decided ({how}). This answer changed nothing.")
