"""A tenant's labels, and the random sample of System 1's calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import asyncpg

from twogear.engine.access import Principal
from twogear.engine.errors import Conflict
from twogear.store.database import Connection
from twogear.store.feedback import Observed

# Enough to show a bound of 1%, and few enough that old labels do not hide a new fault for long.
_RECENT_SAMPLES = 300


@dataclass(frozen=True)
class StoredLabel:
    number: int
    """It stays the same when the label is corrected."""
    decision: str
    row: dict[str, Any]
    labelled_by: str


@dataclass(frozen=True)
class Sampled:
    tool: str
    right: bool | None
    """None until it is labelled."""


async def save(
    connection: Connection, who: Principal, agent: str, decision: tuple[str, int], row: dict[str, Any]
) -> None:
    try:
        await connection.execute(
            """INSERT INTO labels (tenant, agent, job, seq, tool, example, labelled_by)
               VALUES ($1, $2, $3, $4, $5, $6, $7)
               ON CONFLICT (job, seq) DO UPDATE SET tool = $5, example = $6, labelled_by = $7, labelled_at = DEFAULT""",
            *(who.tenant, agent, *decision, row["tool"], json.dumps(row).encode(), who.name),
        )
    except asyncpg.ForeignKeyViolationError:
        raise Conflict("This job's content has just been erased, so there is nothing to label.") from None


async def of_agent(connection: Connection, agent: str) -> list[StoredLabel]:
    """In the order in which they were last given."""
    rows = await connection.fetch(
        """SELECT labels.number, jobs.id || ':' || seq, example, labelled_by
           FROM labels JOIN jobs ON uid = job WHERE labels.agent = $1 ORDER BY labelled_at""",
        agent,
    )
    return [StoredLabel(number, decision, json.loads(example), by) for number, decision, example, by in rows]


async def tools_given(connection: Connection, agent: str) -> dict[tuple[str, int], str | None]:
    rows = await connection.fetch("SELECT job::text, seq, tool FROM labels WHERE agent = $1", agent)
    return {(job, seq): tool for job, seq, tool in rows}


async def count(connection: Connection, agent: str) -> int:
    return int(await connection.fetchval("SELECT count(*) FROM labels WHERE agent = $1", agent))


async def drawn(connection: Connection, jobs: Sequence[str]) -> list[tuple[str, int]]:
    """Those decisions of these jobs that are in the sample, in the order of their drawing."""
    query = "SELECT job::text, seq FROM samples WHERE job = ANY($1::uuid[]) ORDER BY number"
    return [(job, seq) for job, seq in await connection.fetch(query, jobs)]


async def draw(connection: Connection, agent: str, chosen: Sequence[Observed]) -> None:
    await connection.executemany(
        """INSERT INTO samples (tenant, agent, job, seq, model_version, tool)
           SELECT tenant, $1, chain, $3, $4, $5 FROM content WHERE (chain, seq) = ($2, 0) ON CONFLICT DO NOTHING""",
        [(agent, *each.key, each.decision.model_version, each.decision.route) for each in chosen],
    )


async def sampled(connection: Connection, agent: str, version: str) -> list[Sampled]:
    rows = await connection.fetch(
        """SELECT samples.tool, CASE WHEN labels.job IS NOT NULL THEN samples.tool IS NOT DISTINCT FROM labels.tool END
           FROM samples LEFT JOIN labels USING (job, seq)
           WHERE samples.agent = $1 AND model_version = $2 ORDER BY samples.number DESC LIMIT $3""",
        *(agent, version, _RECENT_SAMPLES),
    )
    return [Sampled(*row) for row in rows]
