"""Writing and reading the links of a job's chain, and of the tenant's register, which holds all the rest."""

import json
import os
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any

from twogear.engine.audit.chain import Encoded, Link, link
from twogear.engine.audit.register import Entry
from twogear.engine.canonical import canonical
from twogear.engine.job.encoding import encode
from twogear.store.database import Connection

_BATCH_RECORDS = 500
_BATCH_BYTES = 32 * 2**20


def seal(
    tenant: str, chain: str, seq: int, head: str, at: datetime, records: Sequence[Encoded]
) -> list[Link]:
    links = []
    for offset, record in enumerate(records):
        links.append(link(tenant, chain, seq + offset, head, at, record, os.urandom(16)))
        head = links[-1].hash
    return links


async def insert(
    connection: Connection, links: Sequence[Link], entries: Sequence[Entry], then: str, *values: Any
) -> None:
    """One round trip also adds `entries` to the register, and runs `then`, which moves the chain's head.

    In `then`, $2 is the chain, and its own `values` begin at $14.
    """
    rows = [
        (
            new.seq,
            new.kind,
            json.dumps(new.data),
            new.content_digest,
            new.previous,
            new.hash,
            new.salt,
            new.content,
        )
        for new in links
    ]
    await connection.execute(
        f"""
        WITH new AS (
            SELECT * FROM unnest($4::int[], $5::text[], $6::text[], $7::text[], $8::text[], $9::text[],
                                 $10::bytea[], $11::bytea[])
                AS new (seq, kind, data, content_digest, previous, hash, salt, body)
        ), contents AS (
            INSERT INTO content SELECT $1::text, $2::uuid, seq, salt, body FROM new WHERE body IS NOT NULL
        ), records AS (
            INSERT INTO audit SELECT $1, $2, seq, $3, kind, data::jsonb, content_digest, previous, hash FROM new
        ), entries AS (
            INSERT INTO register_entries (kind, data, canonical)
            SELECT kind, convert_from(data, 'UTF8')::jsonb, data
            FROM unnest($12::text[], $13::bytea[]) AS e (kind, data)
        )
        {then}""",
        *(links[0].tenant, links[0].chain, links[0].at, *zip(*rows, strict=True)),
        *([entry.KIND for entry in entries], [canonical(encode(entry)[0]) for entry in entries], *values),
    )


async def page(
    connection: Connection, chain: str, start: int, largest_content: int | None = None
) -> list[Link]:
    """Links from `start` on: at least one if there is any, and no more than fit in a batch."""
    rows = await connection.fetch(
        """
        SELECT tenant, chain::text, seq, at, kind, data, content_digest, previous, hash, salt, body
        FROM (
            SELECT *, sum(coalesce(octet_length(body), 0)) OVER (
                ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
            FROM (SELECT * FROM audit WHERE chain = $1 AND seq >= $2 ORDER BY seq LIMIT $3) audit
            LEFT JOIN LATERAL (
                SELECT salt, body FROM content
                WHERE (chain, seq) = (audit.chain, audit.seq) AND octet_length(body) <= $4 LIMIT 1
            ) content ON true
        ) sized
        WHERE coalesce(bytes_before, 0) < $5 ORDER BY seq
        """,
        chain,
        start,
        _BATCH_RECORDS,
        largest_content or 2**30,
        _BATCH_BYTES,
    )
    return [Link(*row) for row in rows]


async def read(connection: Connection, chain: str, start: int = 0) -> AsyncIterator[Link]:
    while links := await page(connection, chain, start):
        for found in links:
            yield found
        start = links[-1].seq + 1


async def act_as(connection: Connection, tenant: str) -> None:
    """Move the transaction to another tenant. For an operator's changes, once they are authorized."""
    await connection.execute("SELECT set_config('twogear.tenant', $1, true)", tenant)


async def enter(connection: Connection, entry: Entry) -> None:
    """Append to the current tenant's register. Postgres chains the entry while the transaction commits."""
    data, _ = encode(entry)
    insert = "INSERT INTO register_entries (kind, data, canonical) VALUES ($1, $2::text::jsonb, $3)"
    await connection.execute(insert, entry.KIND, json.dumps(data), canonical(data))


async def chain(connection: Connection) -> str:
    found: str = await connection.fetchval("SELECT register::text FROM tenants")
    return found
