"""Routes for reading, verifying, exporting and erasing the audit."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from twogear.api.service import Caller, Shared, reply
from twogear.engine.audit.chain import Link
from twogear.engine.audit.export import Exporter
from twogear.engine.audit.verification import Broken, Verifier
from twogear.engine.policy.roles import ADMIN, OPERATOR
from twogear.schemas.api import AuditRecord, Job, RecordPage, Verification
from twogear.store import agents, history, jobs, keys, links
from twogear.store.keys import load_signer

router = APIRouter()

Start = Annotated[int, Query(ge=0, lt=2**31)]
_BRIEF_CONTENT_BYTES = 256 * 2**10


def _record(link: Link) -> AuditRecord:
    try:
        content = json.loads(link.content) if link.content else None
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
    full: bool = False,
) -> Response:
    """A page of records. While the job runs, wait up to `wait` seconds for one. `full` adds large contents."""
    ref, deadline, pause = await service.job(who, job_id), time.monotonic() + wait, 0.01
    while True:
        async with service.database.transaction(who.tenant, "snapshot") as connection:
            status, count = await jobs.progress(connection, ref)
            if count > start or status != "running" or time.monotonic() >= deadline:
                page = await links.page(
                    connection, ref.uid, start, largest_content=None if full else _BRIEF_CONTENT_BYTES
                )
                more = bool(page) and page[-1].seq + 1 < count
                return reply({"records": [_record(link) for link in page], "status": status, "more": more})
        await asyncio.sleep(pause := min(pause * 1.5, 0.25))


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
