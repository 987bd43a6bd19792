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
from twogear.api.service import Caller, Service, Shared, large_reply, reply, storable_name
from twogear.api.starting import Order, start
from twogear.api.watcher import WANTED, Until, Wanted, paused
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import loads, version_of
from twogear.engine.errors import Conflict, InvalidRequest, Unavailable
from twogear.engine.job import answers, machine, requests
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Action, Status
from twogear.engine.limits import MAX_NAME_CHARACTERS
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.fields import Name
from twogear.schemas.api import Item, Job
from twogear.store import inbox, jobs, workspace
from twogear.store.journal import Edit, JobEnded

router = APIRouter(route_class=ExactJson)

MAX_WAIT_SECONDS = 300
Limit = Annotated[int, Query(ge=1, le=1000)]
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


Id = Annotated[str, Field(max_length=200), AfterValidator(storable_name)]


class NewJob(Body):
    goal: str | None = None
    playbook: Name | None = None
    inputs: dict[str, Any] | None = None
    id: Id | None = None
    context: dict[str, Any] = {}
    agent: Name | None = None


class ShownJob(Job):
    children_running: bool
    """Whether it waits for children of which one, or a descendant of one, is running."""


class NewEvent(Body):
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)] | None = None
    data: Any = None
    text: str | None = None
    """A message for the planner, instead of an event."""
    id: Annotated[str, Field(min_length=1, max_length=200)] | None = None


class Retry(Body):
    budget: dict[str, Any] = {}
    """Limits that replace the agent's. They count all that the job has used."""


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
    answers.answer(edit.job, (await edit.terms()).definition, edit.policy_version, who, given)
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


async def _typed(
    service: Service, who: Principal, agent: str, playbook: str, texts: dict[str, Any]
) -> dict[str, Any]:
    """Text stays text if its input takes that. Otherwise it is JSON, or left for the schema to refuse."""
    async with service.transaction(who) as connection:
        tool = (await service.definition(connection, agent)).tools.get(playbook)

    def typed(name: str, text: Any) -> Any:
        if (
            tool
            and isinstance(text, str)
            and argument_fault({name: text}, tool.descriptor.only(name).input_schema)
        ):
            with suppress(ValueError, RecursionError):
                if not isinstance(value := loads(text), str) and not argument_fault(
                    {name: value}, tool.descriptor.only(name).input_schema
                ):
                    return value
        return text

    return await asyncio.to_thread(lambda: {name: typed(name, text) for name, text in texts.items()})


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
    inputs_as_text: Annotated[
        bool, Query(description="Read each input as the type that it is declared with.")
    ] = False,
) -> Response:
    """The same `id`, or with no id the same `Idempotency-Key`, is the same job, and starts nothing.

    With `wait`, the answer comes once the job has ended or waits, or after that many seconds.
    """
    if new.goal is not None and (new.playbook or new.inputs is not None):
        raise InvalidRequest("A job has a goal or a playbook. Drop `goal`, or `playbook` and `inputs`.")
    if not (new.playbook or (new.goal and new.goal.strip())):
        raise InvalidRequest("The goal is empty. Say what the job should do, or name a playbook.")
    agent, inputs = await service.agent(new.agent), new.inputs or {}
    if new.playbook and inputs_as_text:
        inputs = await _typed(service, who, agent, new.playbook, inputs)
    order = Order(agent, new.context, new.goal or "", (new.playbook, inputs) if new.playbook else None)
    job_id = new.id or f"job_{version_of(idempotency_key) if idempotency_key else secrets.token_hex(8)}"
    ref, is_new = await start(service, who, job_id, order)
    return await large_reply(await awaited(service, ref, WANTED[until], wait), 201 if is_new else 200)


@router.get("/jobs", response_model=list[Job])
async def list_jobs(
    who: Caller,
    service: Shared,
    status: Status | None = None,
    session: str | None = None,
    before: str | None = None,
    limit: Limit = 100,
) -> Response:
    """Newest first. For the next page, pass the last job's id as `before`."""
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        return reply(
            [
                Job(**job)
                for job in await jobs.newest(
                    connection, status=status, session=session, before=before, limit=limit
                )
            ]
        )


@router.get("/jobs/{job_id}", response_model=ShownJob)
async def show_job(
    job_id: str, who: Caller, service: Shared, wait: Wait = 0, until: Until = "paused"
) -> Response:
    """Waits up to `wait` seconds until the job no longer runs, or with `until=ended` until it has ended."""
    ref = await service.job(who, job_id)
    job = await awaited(service, ref, WANTED[until], wait)
    busy = job.held == "children" and not paused((await service.watcher.progress([ref.uid]))[ref.uid])
    if job.held == "children" and not busy:
        job = Job(**await service.view(ref))  # The last child may have ended just now.
    return await large_reply(ShownJob.model_construct(**dict(job), children_running=busy))


@router.get("/jobs/{job_id}/files/{path:path}")
async def download_file(job_id: str, path: str, who: Caller, service: Shared) -> Response:
    """A file of the job's workspace, such as an image that an MCP tool returned."""
    await service.job(who, job_id)
    async with service.transaction(who) as connection:
        conversation, _ = await workspace.conversation_of(connection, job_id)
        return download(path, await workspace.get(connection, conversation, path))


@router.post("/jobs/{job_id}/cancel", response_model=Job)
async def cancel_job(job_id: str, who: Caller, service: Shared) -> Response:
    """Ends the job at once, or as soon as a write in flight has answered. An ended job undoes the writes that it
    has left, if its playbook says so, and otherwise stays as it is."""
    ref = await service.job(who, job_id)
    edit = await service.journal.cancel(ref, by=who.name)
    if edit.job.new_records:
        about = "retried" if edit.was_ended else "cancelled"
        await service.wake(edit.job.state.agent, ref, about, ended=edit.job.state.ended)
    return reply(Job(**await service.view(ref)))


@router.post("/jobs/{job_id}/events", response_model=Job)
async def send_event(job_id: str, new: NewEvent, who: Caller, service: Shared) -> Response:
    """An event, which is kept until the job waits for it, or with `text` a message. One `id` counts once."""
    if (new.name is None) == (new.text is None) or (new.text is not None and new.data is not None):
        raise InvalidRequest("Send an event's name with its data, or else a text for the planner.")
    ref = await service.job(who, job_id)
    try:
        async with service.change(ref, "event") as edit:
            if new.name:
                requests.send_event(edit.job, new.name, new.data, new.id, by=who.name)
            else:
                requests.steer(edit.job, new.text or "", new.id, by=who.name)
    except JobEnded as ended:
        # The event that ended the job may be sent again by a caller who missed the answer.
        async with service.journal.edit(ref, by_workflow=False, after_end=True) as edit:
            if not requests.has_received(edit.job.state, new.id):
                raise Conflict(f"{ended} An ended job takes no events, so this one was not stored.") from None
    return reply(Job(**await service.view(ref)))


@router.post("/jobs/{job_id}/retry", response_model=Job)
async def retry_job(job_id: str, who: Caller, service: Shared, retry: Retry | None = None) -> Response:
    """Go on with a failed or stopped job from its record. No write is repeated."""
    ref = await service.job(who, job_id)
    await service.journal.retry(ref, retry.budget if retry else {}, by=who.name)
    job = Job(**await service.view(ref))
    await service.wake(job.agent, ref, "retried")
    return reply(job)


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
