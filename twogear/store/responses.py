"""Responses: the stretches of a conversation's jobs. One begins with its job, and after each question or retry."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from twogear.engine.audit.chain import encode_content
from twogear.engine.canonical import loads
from twogear.engine.job.commands import JobRef
from twogear.store.database import Connection


@dataclass(frozen=True)
class Stretch:
    job: JobRef
    seq: int
    """Its first record."""
    job_id: str
    agent: str
    conversation: str
    began_at: datetime
    previous: int | None
    """Where the same job's stretch before it begins."""
    request: dict[str, Any]
    """Empty if it began with an answer in the inbox, an expiry or a cancellation."""
    is_typed: bool = False
    """Whether the request that began its job asked for JSON."""


async def _select(connection: Connection, which: str, *values: object) -> list[Stretch]:
    rows = await connection.fetch(
        f"""SELECT jobs.tenant, uid::text, begun.seq, id, agent, conversation::text, at, begun.previous, requests.body,
                EXISTS (SELECT FROM requests first WHERE (first.job, first.seq) = (uid, 0) AND first.typed)
            FROM jobs CROSS JOIN LATERAL (
                SELECT seq, lag(seq) OVER (ORDER BY seq) AS previous
                FROM (SELECT seq + (kind = 'asked')::int AS seq FROM audit
                      WHERE chain = uid AND kind IN ('started', 'asked', 'retried')) starts
            ) begun
            JOIN audit ON (audit.chain, audit.seq) = (uid, begun.seq)
            LEFT JOIN requests ON (requests.job, requests.seq) = (uid, begun.seq)
            WHERE {which} AND conversation IS NOT NULL AND (requests.job IS NULL OR requests.body IS NOT NULL)
                AND EXISTS (SELECT FROM content WHERE (chain, seq) = (uid, 0))
            ORDER BY number, begun.seq""",
        *values,
    )
    return [
        Stretch(
            JobRef(tenant, uid), seq, job_id, agent, conversation, at, previous, loads(body or "{}"), typed
        )
        for tenant, uid, seq, job_id, agent, conversation, at, previous, body, typed in rows
    ]


async def find(connection: Connection, job: str, seq: int) -> Stretch | None:
    """None too if it is deleted, or its job is erased."""
    return next(iter(await _select(connection, "uid = $1 AND begun.seq = $2", job, seq)), None)


async def of_conversation(connection: Connection, conversation: str) -> list[Stretch]:
    return await _select(connection, "conversation = $1", conversation)


async def last_record(connection: Connection, stretch: Stretch) -> int | None:
    """The `asked` record that ends it, if one does."""
    seq: int | None = await connection.fetchval(
        """SELECT CASE WHEN kind = 'asked' THEN seq END FROM audit
           WHERE chain = $1 AND seq >= $2 AND kind IN ('asked', 'ended') ORDER BY seq LIMIT 1""",
        *(stretch.job.uid, stretch.seq),
    )
    return seq


async def begun_with(connection: Connection, key: str) -> tuple[str, int] | None:
    row = await connection.fetchrow("SELECT job::text, seq FROM requests WHERE key = $1", key)
    return (row[0], row[1]) if row else None


async def note_request(
    connection: Connection, job: JobRef, seq: int, key: str | None, request: dict[str, Any], *, typed: bool
) -> bool:
    """False if another request has this key."""
    noted = await connection.fetchval(
        "INSERT INTO requests VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING RETURNING true",
        *(job.tenant, job.uid, seq, key, encode_content(request), typed),
    )
    return bool(noted)


async def delete(connection: Connection, stretch: Stretch) -> None:
    await connection.execute(
        "INSERT INTO requests VALUES ($1, $2, $3) ON CONFLICT (job, seq) DO UPDATE SET body = NULL",
        *(stretch.job.tenant, stretch.job.uid, stretch.seq),
    )
