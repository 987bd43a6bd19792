"""Finding, reading, starting and cancelling jobs."""

import json
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, get_args

from fastapi import Depends, Query, Response

from twogear.api import spreadsheet
from twogear.api.console.cards import LARGEST_CONTENT
from twogear.api.console.forms import parse_json
from twogear.api.console.pages import go_to, page_router
from twogear.api.console.text import segment
from twogear.api.console.visit import Days, Visit, Visitor
from twogear.api.native import audit
from twogear.api.native.jobs import NewEvent, NewJob, Retry, cancel_job, retry_job, send_event, start_job
from twogear.engine.audit.describe import Entry, entries
from twogear.engine.audit.verification import Broken
from twogear.engine.audit.words import limit_of
from twogear.engine.canonical import version_of
from twogear.engine.errors import Conflict, InvalidRequest
from twogear.engine.invisible import exact_json
from twogear.engine.job import machine, requests
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Decided, Metered, Source, Status
from twogear.engine.job.state import JobState, Timer
from twogear.schemas.api import Break, Job, Verification
from twogear.store import jobs, links, switches
from twogear.store.database import Connection
from twogear.store.reporting import search, waiting
from twogear.store.reporting.search import Search

router = page_router()

_PAGE = 50
_CHILDREN_SHOWN = 12
_BEFORE_CITED = 10
_EXPORTED_AT_ONCE = 1000
_SOURCES = get_args(Source)
_MOVED_ON = "The job has moved on since this was shown, so nothing was done. Load the page again."


async def _search(
    days: Days,
    q: Annotated[str, Query(max_length=200)] = "",
    status: Status | Literal["held", ""] = "",
    agent: str = "",
    parent: str = "",
    session: str = "",
) -> Search:
    return Search(q.strip(), status or None, agent or None, *days, parent or None, session or None)


Wanted = Annotated[Search, Depends(_search)]


@router.get("/jobs")
async def list_jobs(
    visit: Visitor, wanted: Wanted, before: Annotated[int | None, Query(ge=1, lt=2**63)] = None
) -> Response:
    agent, agents = await visit.agents(None)
    async with visit.snapshot() as connection:
        found = await search.search(connection, wanted, before, _PAGE)
        named = await search.named(connection, wanted.words) if wanted.words and not before else []
    return await visit.page(
        "jobs",
        jobs=[*named, *(job for job in found.jobs if job not in named)],
        found=found,
        query=visit.query("q", "status", "agent", "since", "until", "parent", "session"),
        before=before,
        statuses=(*get_args(Status), "held"),
        agent=agent,
        agents=agents,
        attempt=secrets.token_hex(16),
    )


@router.get("/jobs.csv")
async def export_jobs(visit: Visitor, wanted: Wanted) -> Response:
    def row(job: dict[str, Any]) -> list[Any]:
        usage, steps = job["usage"], job["usage"].get("decided_by", {})
        return [
            *(job[name] for name in ("id", "agent", "status", "goal", "created_at", "ended_at")),
            *(steps.get(source, 0) for source in _SOURCES),
            *(
                usage.get("tokens", 0),
                None if usage.get("unpriced_tokens") else usage.get("cost_usd", 0),
                job["head"],
            ),
        ]

    async def batches() -> AsyncIterator[spreadsheet.Rows]:
        before = None
        while True:
            async with visit.service.long_reads, visit.service.transaction(visit.who) as connection:
                found = await search.search(connection, wanted, before, _EXPORTED_AT_ONCE)
            yield map(row, found.jobs)
            if (before := found.before) is None:
                return

    header = ["job", "agent", "status", "request", "started", "ended", *(f"steps_by_{s}" for s in _SOURCES)]
    return spreadsheet.download("jobs.csv", [*header, "tokens", "cost_usd", "chain_head"], batches())


def _context(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return parse_json(text, "The context is not JSON. Correct it, or write one name=value on each line.")
    pairs = [line.partition("=") for line in text.split("\n") if line.strip()]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise InvalidRequest("A line of the context is not name=value. Write it like email=ann@example.com.")
    return {name.strip(): value.strip() for name, _, value in pairs}


@router.post("/jobs")
async def start(visit: Visitor) -> Response:
    new = NewJob(
        goal=visit.form.get("goal", ""),
        id=visit.form.get("id", "").strip() or None,
        context=_context(visit.form.get("context", "")),
        agent=visit.field("agent"),
    )
    # A form that is sent twice has the same `attempt`, and starts one job. One that was changed starts another.
    attempt = visit.field("attempt") and exact_json(visit.form)
    started = await start_job(new, visit.who, visit.service, attempt)
    if new.id and started.status_code != 201:
        raise Conflict(
            f"There is already a job {new.id!r}, so nothing was started. Choose another id, or none."
        )
    return go_to(visit.request, f"/jobs/{segment(json.loads(bytes(started.body))['id'])}")


async def _verification(visit: Visit, job: Job, ref: JobRef, whole_register: bool) -> Verification | None:
    if whole_register:
        return Verification(**json.loads(bytes((await audit.verify(visit.who, visit.service, job.id)).body)))
    if job.status == "running":
        return None  # Its page is drawn again at every step.
    try:
        async with visit.snapshot() as connection:
            await search.verify_job(connection, ref.uid)
    except Broken as broken:
        return Verification(ok=False, jobs=1, records=job.records, broken=Break(**broken.summary()))
    return Verification(ok=True, jobs=1, records=job.records, broken=None)


@dataclass(frozen=True)
class Prospects:
    """What a job waits for, and what a person can do about it."""

    event: str | None = None
    until: datetime | None = None
    undoes: bool = False
    """Whether cancelling it is known to undo its writes."""
    can_retry: bool = False
    limit: tuple[str, float] | None = None
    """The one that it has stopped at."""


def _prospects(job: Job, state: JobState | None) -> Prospects:
    if state is None:
        return Prospects()
    timer, limit = state.wait(Timer), limit_of(job.stop_reason)
    return Prospects(
        timer.event if timer else None,
        datetime.fromtimestamp(timer.until, UTC) if timer and timer.until else None,
        machine.can_be_undone(state),
        requests.why_not_retry(state) is None,
        (limit, getattr(state.budget, limit)) if limit else None,
    )


@router.get("/jobs/{job_id}")
async def show_job(
    job_id: str,
    visit: Visitor,
    start: audit.Start = 0,
    verify: bool = False,
    record: audit.Start = 0,
    seen: str | None = None,
) -> Response:
    """Answers 204 if the job is still as the page that asks has `seen` it."""
    async with visit.snapshot() as connection:
        ref = await jobs.find(connection, job_id)
        header = (
            await waiting.count(connection, waiting.Filter(visit.who)),
            await switches.halts(connection, visit.who),
        )
        standings, children = await search.children(connection, ref.uid, _CHILDREN_SHOWN)
        state = version_of(repr([await jobs.progress(connection, ref), header, standings, children]))
        if state == seen:
            return Response(status_code=204)
        job = Job(**await jobs.view(connection, ref))
        before = await search.turn_before(connection, ref)
        turning_point = await search.turning_point(connection, ref.uid)
        (listed,) = await search.named(connection, job.id)
        read = await links.page(connection, ref.uid, start, LARGEST_CONTENT)
        if read and read[-1].seq < record < job.records:
            read = await links.page(connection, ref.uid, start := record - _BEFORE_CITED, LARGEST_CONTENT)
    verification, folded = await _verification(visit, job, ref, verify), None
    if verification and verification.ok and job.status in ("waiting", "stopped", "failed"):
        async with visit.snapshot() as connection:
            folded = await search.state_of(connection, ref)
    return await visit.page(
        "job",
        job=job,
        inputs=listed["inputs"],
        prospects=_prospects(job, folded),
        turning_point=turning_point,
        attempt=secrets.token_hex(16),
        before=before,
        children=children,
        standings=standings,
        state=state,
        start=start,
        cited=record or None,
        entries=list(entries(read)),
        verification=verification,
        whole_register=verify,
    )


@router.post("/jobs/{job_id}/cancel")
async def cancel(job_id: str, visit: Visitor) -> Response:
    await cancel_job(job_id, visit.who, visit.service)
    return go_to(visit.request, f"/jobs/{segment(job_id)}")


async def _is_as_shown(visit: Visit, connection: Connection, ref: JobRef) -> bool:
    return visit.field("shown") == str(await search.turning_point(connection, ref.uid))


@router.post("/jobs/{job_id}/retry")
async def retry(job_id: str, visit: Visitor) -> Response:
    async with visit.snapshot() as connection:
        if not await _is_as_shown(visit, connection, await jobs.find(connection, job_id)):
            raise Conflict(_MOVED_ON)
    limit, problem = visit.field("limit"), "The new limit is not a number. Write it like 50, with no unit."
    budget = {limit: parse_json(visit.form.get("to", ""), problem)} if limit else {}
    await retry_job(job_id, visit.who, visit.service, Retry(budget=budget))
    return go_to(visit.request, f"/jobs/{segment(job_id)}")


@router.post("/jobs/{job_id}/events")
async def send(job_id: str, visit: Visitor) -> Response:
    """A form that is sent twice has the same `attempt`, and counts once."""
    data, problem = visit.field("data"), 'The data is not JSON. Write it like {"complete": true}.'
    new = NewEvent(
        name=visit.field("name"),
        data=data and parse_json(data, problem),
        text=visit.form.get("text"),
        id=version_of(exact_json(visit.form)),
    )
    if new.name:
        # A late event would be kept for the job's next wait, which the page did not show. Only with the
        # job locked is it known that nobody else has sent one, and that the wait's time is not up.
        ref = await visit.service.job(visit.who, job_id)
        async with visit.service.change(ref, "event") as edit:
            if not (edit.job.state.wait(Timer) and await _is_as_shown(visit, edit.connection, ref)):
                raise Conflict(_MOVED_ON)
            requests.send_event(edit.job, new.name, new.data, new.id, by=visit.who.name)
    else:
        await send_event(job_id, new, visit.who, visit.service)
    return go_to(visit.request, f"/jobs/{segment(job_id)}")


@router.get("/jobs/{job_id}/records.csv")
async def export_records(job_id: str, visit: Visitor) -> Response:
    ref = await visit.service.job(visit.who, job_id)

    def row(entry: Entry) -> list[Any]:
        link, step = entry.link, entry.says
        spent = entry.record if isinstance(entry.record, Metered) else None
        return [
            *(link.seq, link.at, link.kind, step.who, step.title),
            "\n".join(filter(None, [*step.calls, step.note, step.quote])),
            spent.confidence if isinstance(spent, Decided) else None,
            *(
                (spent.latency_ms, None if spent.unpriced_tokens else spent.cost_usd)
                if spent
                else (None, None)
            ),
            *(exact_json(link.data), link.content and link.content.decode(errors="replace"), link.hash),
        ]

    async def batches() -> AsyncIterator[spreadsheet.Rows]:
        start = 0
        while True:
            async with visit.service.transaction(visit.who) as connection:
                read = await links.page(connection, ref.uid, start, LARGEST_CONTENT)
            if not read:
                return
            yield map(row, entries(read))
            start = read[-1].seq + 1

    header = ["seq", "at", "kind", "who", "what", "detail", "confidence", "latency_ms", "cost_usd"]
    return spreadsheet.download(f"{job_id}.csv", [*header, "data", "content", "hash"], batches())


@router.get("/jobs/{job_id}/audit.jsonl")
async def export_signed(job_id: str, visit: Visitor) -> Response:
    response = await audit.export(visit.who, visit.service, job_id)
    response.headers.update(spreadsheet.attachment(f"{job_id}.audit.jsonl"))
    return response
