"""Which job a resent or repeated MCP call belongs to."""

from collections.abc import Iterable
from dataclasses import dataclass

from twogear.engine.job.commands import JobRef
from twogear.store.database import Connection


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    """Equal for a call and a model's repeat of it."""
    request: str
    """Equal for a call and a client's resend of it."""


async def note(connection: Connection, call: Identity, job: JobRef, *, untold: bool = True) -> bool:
    """False if this request, or an identical call whose outcome is untold, already has a job."""
    insert = """INSERT INTO mcp_calls (tenant, fingerprint, request, job, untold) VALUES ($1, $2, $3, $4, $5)
                ON CONFLICT DO NOTHING RETURNING true"""
    return bool(
        await connection.fetchval(insert, job.tenant, call.fingerprint, call.request, job.uid, untold)
    )


async def join(connection: Connection, call: Identity) -> JobRef | None:
    row = await connection.fetchrow(
        """SELECT tenant, job::text, request = $2 AS resent FROM mcp_calls
           WHERE fingerprint = $1 AND (request = $2 OR untold) ORDER BY resent DESC LIMIT 1""",
        *(call.fingerprint, call.request),
    )
    if row is None:
        return None
    job = JobRef(row["tenant"], row["job"])
    if not row["resent"]:
        await note(connection, call, job, untold=False)  # The repeat may be resent in its turn.
    return job


async def told(connection: Connection, uids: Iterable[str]) -> None:
    update = "UPDATE mcp_calls SET untold = false WHERE job = ANY ($1::uuid[]) AND untold"
    await connection.execute(update, list(uids))
