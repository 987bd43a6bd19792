"""Reading many jobs' records in order: for verification, export, replay and learning."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace

from twogear.engine.audit.chain import Link
from twogear.engine.audit.replay import PastRecord
from twogear.engine.audit.verification import Heading
from twogear.engine.canonical import loads
from twogear.engine.job.encoding import Unreadable, encode
from twogear.engine.job.records import Started
from twogear.store import journal, links
from twogear.store.database import Connection, Database


async def entries(
    database: Database, tenant: str, job_id: str | None = None
) -> AsyncGenerator[Heading | Link, None]:
    """The register, then each job, all from one snapshot."""
    async with database.transaction(tenant, "snapshot") as connection:
        headings = await connection.fetch(
            "SELECT id, register::text, NULL, NULL, records, head, NULL, NULL FROM tenants"
        )
        after = 0
        while headings:
            for row in headings:
                heading = Heading(*tuple(row)[:8])
                yield heading
                async for link in links.read(connection, heading.chain):
                    yield link
                after = row.get("number", after)
            headings = await connection.fetch(
                """SELECT tenant, uid::text, id, status, records, head, agent, usage, number FROM jobs
                   WHERE number > $1 AND ($2::text IS NULL OR id = $2) ORDER BY number LIMIT 500""",
                *(after, job_id),
            )


_BATCH_RECORDS = 500
_BATCH_BYTES = 8 * 2**20
_JOBS_AT_ONCE = 200
_WHICH = (
    "($1::text IS NULL OR agent = $1) AND ($2::text IS NULL OR id = $2) AND ($3::text IS NULL OR status = $3)"
)


@dataclass(frozen=True)
class History:
    """The jobs that there were when it was selected, however many start while it is read."""

    database: Database
    tenant: str
    which: tuple[str | None, str | None, str | None]
    jobs: int
    first: int
    last: int

    @classmethod
    async def select(
        cls,
        database: Database,
        tenant: str,
        *,
        agent: str | None,
        job: str | None = None,
        status: str | None = None,
        newest: int | None = None,
    ) -> "History":
        async with database.transaction(tenant) as connection:
            row = await connection.fetchrow(
                f"""SELECT count(*), coalesce(min(number), 0), coalesce(max(number), 0)
                    FROM (SELECT number FROM jobs WHERE {_WHICH} ORDER BY number DESC LIMIT $4) chosen""",
                *(agent, job, status, newest),
            )
        assert row is not None
        return cls(database, tenant, (agent, job, status), *row)

    async def batches(self) -> AsyncIterator[list[PastRecord]]:
        after = self.first - 1
        while True:
            async with self.database.transaction(self.tenant) as connection:
                rows = await connection.fetch(
                    f"""SELECT number, id, uid::text, records FROM jobs
                        WHERE {_WHICH} AND number > $4 AND number <= $5 ORDER BY number LIMIT $6""",
                    *(*self.which, after, self.last, _JOBS_AT_ONCE),
                )
            if not rows:
                return
            after = rows[-1]["number"]
            unread = deque((row["id"], row["uid"], 0, row["records"]) for row in rows)
            while unread:
                yield await self._batch(unread)

    async def _batch(self, unread: deque[tuple[str, str, int, int]]) -> list[PastRecord]:
        batch: list[PastRecord] = []
        size = 0
        async with self.database.transaction(self.tenant) as connection:
            while unread and len(batch) < _BATCH_RECORDS and size < _BATCH_BYTES:
                job, uid, start, end = unread.popleft()
                page = await links.page(connection, uid, start)
                batch += [await _with_memories(connection, _past(job, link)) for link in page]
                size += sum(len(link.content or b"") for link in page)
                if page and page[-1].seq + 1 < end:
                    unread.appendleft((job, uid, page[-1].seq + 1, end))
        return batch


async def _with_memories(connection: Connection, past: PastRecord) -> PastRecord:
    """A job begins with what its conversation or session remembered."""
    if past.seq == 0 and past.content is not None:
        with suppress(Unreadable):
            if isinstance(started := past.record(), Started):
                recalled = await journal.memories(connection, started)
                return replace(past, memories=[encode(memory)[1] for memory in recalled])
    return past


def _past(job: str, link: Link) -> PastRecord:
    content = None
    if link.content or not link.content_digest:
        content = {"damaged": True}  # Its job then fails to fold.
        with suppress(ValueError):
            content = loads(link.content or b"{}")
    at = link.at.timestamp()
    return PastRecord(link.tenant, job, link.chain, link.seq, at, link.kind, link.data, content)
