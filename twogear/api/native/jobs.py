"""Routes for jobs and the inbox."""

import asyncio
import secrets
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from twogear.api.downloads import download
from twogear.api.guards import ExactJson
from twogear.api.refusals import Refused
from twogear.api.service import Caller, Service, Shared, reply, storable_name
from twogear.api.watcher import WANTED, Until, Wanted
from twogear.engine.canonical import canonical, loads, version_of
from twogear.engine.errors import Conflict, InvalidRequest, Unavailable
from twogear.engine.job import answers, machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Action, Status
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.fields import Name
from twogear.schemas.api import Item, Job
from twogear.store import inbox, jobs, links, workspace
from twogear.store.journal import Edit, JobEnded

router = APIRouter(route_class=ExactJson)

MAX_WAIT_SECONDS = 300
Limit = Annotated[int, Query(ge=1, le=1000)]
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NewJob(Body):
    goal: str
    id: Annotated[str, Field(max_length=200), AfterValidator(storable_name)] | None = None
    context: dict[str, Any] = {}
    agent: Name | None = None


class NewAnswer(Body):
    action: Action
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


async def awaited(service: Service, ref: JobRef, wanted: Wanted, seconds: float) -> Job:
    """The job once it is as wanted, or else as it stands when the time is up."""
    await service.watcher.wait(ref, wanted, seconds)
    try:
        return Job(**await service.view(ref))
    except Unavailable as error:
        raise Refused(
            503, "interrupted", f"The job is stored and goes on, but cannot be read. {error}"
        ) from None


async def _require_same(service: Service, ref: JobRef, job_id: str, agent: str, new: NewJob) -> None:
    async with service.database.transaction(ref.tenant) as connection:
        first = (await links.page(connection, ref.uid, 0))[0]
    asked = {"agent": agent, "goal": new.goal, "context": new.context}

    def difference() -> str | None:
        stored = asked | first.data | loads(first.content or "{}")
        return next((name for name in asked if canonical(asked[name]) != canonical(stored[name])), None)

    if other := await asyncio.to_thread(difference):
        raise Conflict(f"The job {job_id!r} exists, with another {other}. Nothing was started. Use a new id.")


@router.post(
    "/jobs", response_model=Job, status_code=201, responses={200: {"description": "It already existed"}}
)
async def start_job(
    new: NewJob,
    who: Caller,
    service: Shared,
    idempotency_key: Annotated[str | None, Header()] = None,
    wait: Wait = 0,
    until: Until = "paused",
) -> Response:
    """The same `id`, or with no id the same `Idempotency-Key`, is the same job, and starts nothing.

    With `wait`, the answer comes once the job has ended or waits, or after that many seconds.
    """
    if not new.goal.strip():
        raise InvalidRequest("The goal is empty. Say what the job should do.")
    agent = await service.agent(new.agent)
    job_id = new.id or f"job_{version_of(idempotency_key) if idempotency_key else secrets.token_hex(8)}"
    if ref := await service.journal.start(who, job_id, agent, new.goal, new.context):
        await service.wake(agent, ref, "started")
        return reply(await awaited(service, ref, WANTED[until], wait), 201)
    ref = await service.job(who, job_id)
    await _require_same(service, ref, job_id, agent, new)
    return reply(await awaited(service, ref, WANTED[until], wait))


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
async def show_job(
    job_id: str, who: Caller, service: Shared, wait: Wait = 0, until: Until = "paused"
) -> Response:
    """Waits up to `wait` seconds until the job no longer runs, or with `until=ended` until it has ended."""
    return reply(await awaited(service, await service.job(who, job_id), WANTED[until], wait))


@router.get("/jobs/{job_id}/files/{path:path}")
async def download_file(job_id: str, path: str, who: Caller, service: Shared) -> Response:
    """A file of the job's workspace, such as an image that an MCP tool returned."""
    await service.job(who, job_id)
    async with service.transaction(who) as connection:
        conversation, _ = await workspace.conversation_of(connection, job_id)
        return download(path, await workspace.get(connection, conversation, path))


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
