"""Conversations: series of jobs that share their earlier turns and a workspace."""

import json
from dataclasses import dataclass
from datetime import datetime

from twogear.engine.canonical import loads
from twogear.engine.job.conversation import after
from twogear.engine.job.encoding import decode
from twogear.engine.job.records import Started, Status
from twogear.engine.job.transcript import Message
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
        f"""SELECT first.uid::text, agent, (SELECT body FROM content WHERE (chain, seq) = (first.uid, 0)),
                created_at, latest.uid::text, latest.status,
                EXISTS (SELECT FROM inbox WHERE job = latest.uid AND outcome IS NULL),
                (SELECT at FROM audit WHERE (chain, seq) = (latest.uid, latest.records - 1))
            FROM (SELECT * FROM jobs WHERE conversation = uid AND {which}) first, LATERAL (
                SELECT uid, status, records FROM jobs WHERE conversation = first.uid ORDER BY number DESC LIMIT 1
            ) latest
            ORDER BY first.number DESC""",
        *values,
    )
    return [Conversation(row[0], row[1], _title(row[2]), *tuple(row)[3:]) for row in rows]


def _title(start: bytes | None) -> str | None:
    return str(json.loads(start)["goal"][:_TITLE_CHARACTERS]) if start else None


async def find(connection: Connection, conversation: str) -> Conversation | None:
    return next(iter(await _select(connection, "uid = $1", conversation)), None)


async def newest(
    connection: Connection, *, agent: str | None, before: str | None, limit: int
) -> list[Conversation]:
    which = """($1::text IS NULL OR agent = $1)
        AND number < (SELECT coalesce((SELECT number FROM jobs WHERE uid = $2), 9223372036854775807))
        ORDER BY number DESC LIMIT $3"""
    return await _select(connection, which, agent, before, limit)


async def so_far(connection: Connection, conversation: str) -> tuple[list[Message], dict[str, object]]:
    """What has been said, and the context of the last job. Jobs that are erased count for nothing."""
    rows = await connection.fetch(
        """SELECT kind, data, CASE WHEN kind IN ('started', 'verdict', 'asked', 'answered', 'ended')
               OR data ->> 'event' = 'ended' THEN
               (SELECT body FROM content WHERE (chain, seq) = (audit.chain, audit.seq)) END
           FROM audit WHERE chain = (
               SELECT uid FROM jobs JOIN content ON (chain, seq) = (uid, 0)
               WHERE conversation = $1 AND ended_at IS NOT NULL ORDER BY number DESC LIMIT 1)
           ORDER BY seq""",
        conversation,
    )
    records = [decode(kind, data, loads(body) if body else None) for kind, data, body in rows]
    return (after(records), records[0].context) if records and isinstance(records[0], Started) else ([], {})
