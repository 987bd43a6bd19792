"""Conversations: series of jobs that share their earlier turns and a workspace."""

from dataclasses import dataclass
from datetime import datetime

from twogear.engine.canonical import loads
from twogear.engine.job.encoding import decode
from twogear.engine.job.records import Started, Status
from twogear.store.database import Connection

_TITLE_CHARACTERS = 80


@dataclass(frozen=True)
class Conversation:
    id: str
    agent: str
    title: str | None
    """The start of the first goal. None once that is erased."""
    created_at: datetime
    latest_job: str
    status: Status
    asking: bool
    updated_at: datetime


async def _select(connection: Connection, which: str, *values: object) -> list[Conversation]:
    rows = await connection.fetch(
        f"""SELECT first.uid::text, agent, (SELECT data FROM audit WHERE (chain, seq) = (first.uid, 0)),
                (SELECT body FROM content WHERE (chain, seq) = (first.uid, 0)),
                created_at, latest.uid::text, latest.status,
                EXISTS (SELECT FROM inbox WHERE job = latest.uid AND outcome IS NULL),
                (SELECT at FROM audit WHERE (chain, seq) = (latest.uid, latest.records - 1))
            FROM (SELECT * FROM jobs WHERE conversation = uid AND {which}) first, LATERAL (
                SELECT uid, status, records FROM jobs WHERE conversation = first.uid ORDER BY number DESC LIMIT 1
            ) latest
            ORDER BY first.number DESC""",
        *values,
    )
    return [
        Conversation(uid, agent, _started(data, body).goal[:_TITLE_CHARACTERS] if body else None, *rest)
        for uid, agent, data, body, *rest in rows
    ]


async def find(connection: Connection, conversation: str) -> Conversation | None:
    return next(iter(await _select(connection, "uid = $1", conversation)), None)


async def newest(
    connection: Connection, *, agent: str | None, before: str | None, limit: int
) -> list[Conversation]:
    which = """($1::text IS NULL OR agent = $1)
        AND number < (SELECT coalesce((SELECT number FROM jobs WHERE uid = $2), 9223372036854775807))
        ORDER BY number DESC LIMIT $3"""
    return await _select(connection, which, agent, before, limit)


async def last_context(connection: Connection, conversation: str) -> dict[str, object]:
    """That of the last job that has ended and is not erased."""
    row = await connection.fetchrow(
        """SELECT data, body FROM jobs JOIN content ON (chain, seq) = (uid, 0) JOIN audit USING (chain, seq)
           WHERE conversation = $1 AND ended_at IS NOT NULL ORDER BY number DESC LIMIT 1""",
        conversation,
    )
    return _started(*row).context if row else {}


def _started(data: dict[str, object], body: bytes) -> Started:
    started = decode(Started.KIND, data, loads(body))
    assert isinstance(started, Started)
    return started
