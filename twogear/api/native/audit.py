"""Routes for reading, verifying, exporting and erasing the audit."""

import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, aclosing
from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import PlainValidator

from twogear.api import spreadsheet
from twogear.api.service import Caller, Service, Shared, reply
from twogear.api.watcher import WANTED, Until
from twogear.engine.audit.chain import Link
from twogear.engine.audit.export import Exporter
from twogear.engine.audit.verification import Broken, Verifier
from twogear.engine.canonical import loads
from twogear.engine.invisible import exact_json
from twogear.engine.job.records import Source
from twogear.engine.policy.roles import ADMIN, OPERATOR, Principal
from twogear.schemas.api import AuditRecord, Job, RecordPage, Verification, to_json
from twogear.schemas.insights import CallOutcome, CallRecord
from twogear.store import agents, history, jobs, keys, links
from twogear.store.keys import load_signer
from twogear.store.reporting import calls

router = APIRouter()

Start = Annotated[int, Query(ge=0, lt=2**31)]
_BRIEF_CONTENT_BYTES = 256 * 2**10
_CALLS_AT_ONCE = 200


def _day_or_moment(text: str) -> date | datetime:
    try:
        given = date.fromisoformat(text) if len(text) <= len("2030-01-31") else datetime.fromisoformat(text)
    except ValueError:
        given = None
    if given is None or not 1000 < given.year < 9000:
        raise ValueError("it is no time. Write it like 2030-01-31 or 2030-01-31T09:00:00Z")
    return given


Moment = Annotated[date | datetime | None, PlainValidator(_day_or_moment, json_schema_input_type=str)]


def _record(link: Link) -> AuditRecord:
    try:
        content = loads(link.content) if link.content else None
    except ValueError:
        content = None  # Damaged. Verification says so; the rest of the record is still worth showing.
    fields = {key: getattr(link, key) for key in AuditRecord.model_fields}
    return AuditRecord(**fields | {"content": content})


@router.get("/jobs/{job_id}/records", response_model=RecordPage)
async def job_records(
    job_id: str,
    who: Caller,
    service: Shared,
    start: Start = 0,
    wait: Annotated[float, Query(ge=0, le=30)] = 0,
    until: Until = "paused",
    full: bool = False,
) -> Response:
    """A page of records. `full` adds large contents.

    Waits up to `wait` seconds for one while the job runs, or with `until=ended` until it has ended.
    """
    ref = await service.job(who, job_id)
    await service.watcher.wait(ref, lambda now: now.records > start or WANTED[until](now), wait)
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        status, count = await jobs.progress(connection, ref)
        page = await links.page(
            connection, ref.uid, start, largest_content=None if full else _BRIEF_CONTENT_BYTES
        )
    more = bool(page) and page[-1].seq + 1 < count
    return reply({"records": [_record(link) for link in page], "status": status, "more": more})


@router.delete("/jobs/{job_id}/content", response_model=Job)
async def erase_job(job_id: str, who: Caller, service: Shared) -> Response:
    """Erase an ended job's goal, arguments, results, answers and files, and those of its conversation's later jobs."""
    ref = await service.job(who, job_id)
    who.require(ADMIN, "erase content")
    async with service.transaction(who) as connection:
        await jobs.erase(connection, ref, who.name)
    return reply(Job(**await service.view(ref)))


@router.get("/audit/register", response_model=RecordPage)
async def register_records(who: Caller, service: Shared, start: Start = 0) -> Response:
    """The tenant's own chain: job starts and ends, keys, switches, policies."""
    async with service.transaction(who) as connection:
        page = await links.page(connection, await links.chain(connection), start)
    return reply({"records": [_record(link) for link in page], "status": None, "more": bool(page)})


def _moment(given: date | datetime | None, *, days_on: int = 0) -> datetime | None:
    if given is None or isinstance(given, datetime):
        return given and given.replace(tzinfo=given.tzinfo or UTC)
    return datetime(given.year, given.month, given.day, tzinfo=UTC) + timedelta(days=days_on)


async def _calls(who: Principal, service: Service, wanted: calls.Filter) -> AsyncIterator[list[CallRecord]]:
    before = None
    while True:
        async with service.long_reads, service.database.transaction(who.tenant, "snapshot") as connection:
            batch = await calls.newest(connection, wanted, before, _CALLS_AT_ONCE)
            before = await calls.position(connection, batch[-1].job, batch[-1].seq) if batch else None
        yield batch
        if len(batch) < _CALLS_AT_ONCE:
            return


def calls_as_csv(who: Principal, service: Service, wanted: calls.Filter) -> Response:
    def row(call: CallRecord) -> Iterable[object]:
        args = None if call.args is None else exact_json(call.args)
        return (dict(call) | {"args": args, "approved_by": ", ".join(call.approved_by)}).values()

    batches = ([list(row(call)) for call in batch] async for batch in _calls(who, service, wanted))
    return spreadsheet.download("calls.csv", list(CallRecord.model_fields), batches)


@router.get("/audit/calls", response_model=list[CallRecord])
async def list_calls(
    who: Caller,
    service: Shared,
    tool: str | None = None,
    approved_by: str | None = None,
    source: Source | None = None,
    outcome: CallOutcome | None = None,
    since: Moment = None,
    until: Moment = None,
    format: Literal["json", "csv"] | None = None,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Every call that matches, newest first. A date alone is that whole day, and a time with no zone is UTC."""
    wanted = calls.Filter(tool, approved_by, source, outcome, _moment(since), _moment(until, days_on=1))
    if format == "csv" or (format is None and accept.startswith("text/csv")):
        return calls_as_csv(who, service, wanted)

    async def chunks() -> AsyncIterator[str]:
        separator = ""
        yield "["
        async for batch in _calls(who, service, wanted):
            for call in batch:
                yield separator + to_json(call)
                separator = ",\n"
        yield "]"

    return StreamingResponse(chunks(), media_type="application/json")


@router.get("/audit/verify", response_model=Verification)
async def verify(who: Caller, service: Shared, job: str | None = None) -> Response:
    """Verify one job, or all of the tenant's. For an operator, all of every tenant's."""
    tenants = [who.tenant]
    if job is None and who.has(OPERATOR):
        async with service.transaction(who) as connection:
            tenants = await keys.tenants(connection) or tenants
    verifier, problem, tenant = Verifier(only_job=job), None, who.tenant
    try:
        for tenant in tenants:
            async with (
                service.long_reads,
                aclosing(history.entries(service.database, tenant, job)) as entries,
            ):
                async for entry in entries:
                    verifier.feed(entry)
            verifier.finish()
            async with service.transaction(who) as connection:
                verifier.check_against(
                    await agents.intact_versions(connection), await keys.tenants(connection)
                )
    except Broken as broken:
        problem = broken.summary()
        if tenant != who.tenant:
            problem["message"] = f"tenant {tenant}, {problem['message']}"
    if job is not None and not problem:
        await service.job(who, job)
    return reply({"ok": not problem, "jobs": verifier.jobs, "records": verifier.records, "broken": problem})


@router.get("/audit/export", response_class=StreamingResponse)
async def export(who: Caller, service: Shared, job: str | None = None) -> Response:
    """The tenant's audit, or one job's with the register, as signed JSON Lines."""
    if job is not None:
        await service.job(who, job)
    named = service.settings.signing_key
    exporter = Exporter(load_signer(named or service.settings.home / "signing.key", create=named is None))

    with ExitStack() as cleanup:
        # Written out first, so that a slow reader holds no connection and a failure is an error, not a cut file.
        spool = cleanup.enter_context(tempfile.TemporaryFile())
        spool.write(exporter.header(who.tenant, job, who.name, datetime.now(UTC)))
        async with (
            service.long_reads,
            aclosing(history.entries(service.database, who.tenant, job)) as entries,
        ):
            async for entry in entries:
                spool.write(exporter.entry(entry))
        spool.write(exporter.signature())
        spool.seek(0)
        cleanup.pop_all()

    def chunks() -> Iterator[bytes]:
        with spool:
            while chunk := spool.read(2**18):
                yield chunk

    return StreamingResponse(chunks(), media_type="application/jsonl")
