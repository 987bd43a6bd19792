"""A tenant's audit as one stream, for verification and export."""

from collections.abc import AsyncGenerator

from twogear.engine.chain import Link
from twogear.engine.verification import Heading
from twogear.store import links
from twogear.store.database import Database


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
