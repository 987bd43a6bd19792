"""A tenant's labels: which call should have come next, as a person or the planner has it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import asyncpg

from twogear.engine.canonical import dumps, loads
from twogear.engine.errors import Conflict
from twogear.engine.rollout import Draw
from twogear.store.database import Connection

PLANNER = "the planner"
"""No key's name has a space."""

_TEACHES = "teaches AND draw IS DISTINCT FROM 'random'"
_STORED = """SELECT labels.number, jobs.id, seq, example, labelled_by, by_planner, draw, labelled_at, offered
             FROM labels JOIN jobs ON uid = job WHERE labels.agent = $1"""


@dataclass(frozen=True)
class Labelling:
    """A label for the decision at `seq` of a job."""

    seq: int
    row: dict[str, Any]
    """As in an examples file."""
    draw: Draw | None
    first: bool
    offered: str | None = None
    """The version of the definition whose tools the planner chose among. A person's label speaks of every tool."""
    teaches: bool = True
    """False for the planner's choice in a job that did not end well. That is evidence, and no example."""


@dataclass(frozen=True)
class StoredLabel:
    number: int
    """It stays the same when the label is corrected."""
    job: str
    seq: int
    row: dict[str, Any]
    labelled_by: str
    by_planner: bool
    draw: Draw | None
    labelled_at: datetime
    offered: str | None

    @property
    def decision(self) -> str:
        return f"{self.job}:{self.seq}"


@dataclass(frozen=True)
class Tally:
    by_people: int
    by_planner: int
    sampled: int
    teaching: Counter[str | None]
    """Training rows, by tool."""
    new: int
    """Training rows since the last training."""


def _stored(rows: Sequence[asyncpg.Record]) -> list[StoredLabel]:
    return [StoredLabel(row[0], row[1], row[2], loads(row[3]), *tuple(row)[4:]) for row in rows]


_INSERT = """INSERT INTO labels (
                 tenant, agent, job, seq, tool, example, labelled_by, by_planner, draw, first, teaches, offered)
             VALUES (current_setting('twogear.tenant'), $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"""


def _values(agent: str, job: str, new: Labelling, by: str) -> tuple[Any, ...]:
    example = dumps(new.row).encode()
    facts = by, by == PLANNER, new.draw, new.first, new.teaches, new.offered
    return agent, job, new.seq, new.row["tool"], example, *facts


async def save(connection: Connection, agent: str, job: str, new: Labelling, by: str) -> int:
    """A person's label, which replaces any other. Returns its number."""
    try:
        number: int = await connection.fetchval(
            f"""{_INSERT} ON CONFLICT (job, seq) DO UPDATE SET tool = $4, example = $5, labelled_by = $6,
                    by_planner = false, teaches = true, offered = $11, labelled_at = DEFAULT
                RETURNING number""",
            *_values(agent, job, new, by),
        )
    except asyncpg.ForeignKeyViolationError:
        raise Conflict("This job's content has just been erased, so there is nothing to label.") from None
    return number


async def save_planners(connection: Connection, agent: str, job: str, new: Sequence[Labelling]) -> None:
    """A person's label stays, and a job that has just been erased gets none."""
    await connection.execute("SAVEPOINT labelling")
    try:
        rows = [_values(agent, job, each, PLANNER) for each in new]
        await connection.executemany(f"{_INSERT} ON CONFLICT DO NOTHING", rows)
    except asyncpg.ForeignKeyViolationError:
        await connection.execute("ROLLBACK TO labelling")
    await connection.execute("RELEASE labelling")


async def find(connection: Connection, agent: str, job: str, seq: int) -> StoredLabel | None:
    rows = await connection.fetch(f"{_STORED} AND (job, seq) = ($2, $3)", agent, job, seq)
    return next(iter(_stored(rows)), None)


async def for_training(connection: Connection, agent: str, most: int) -> list[StoredLabel]:
    """Every person's, and the planner's newest: `most` first steps, and a quarter as many later ones."""
    rows = await connection.fetch(
        f"""({_STORED} AND {_TEACHES} AND NOT by_planner)
            UNION ALL ({_STORED} AND {_TEACHES} AND by_planner AND first ORDER BY labels.number DESC LIMIT $2)
            UNION ALL ({_STORED} AND {_TEACHES} AND by_planner AND NOT first ORDER BY labels.number DESC LIMIT $3)""",
        *(agent, most, most // 4),
    )
    return _stored(rows)


async def random_sample(connection: Connection, agent: str, most: int) -> list[StoredLabel]:
    query = f"{_STORED} AND draw = 'random' ORDER BY labels.number DESC LIMIT $2"
    return _stored(await connection.fetch(query, agent, most))[::-1]


async def page(
    connection: Connection,
    agent: str,
    *,
    tool: str | None,
    by_planner: bool | None,
    before: int | None,
    limit: int,
) -> list[StoredLabel]:
    rows = await connection.fetch(
        f"""{_STORED} AND ($2::text IS NULL OR tool = $2) AND ($3::boolean IS NULL OR by_planner = $3)
                AND labels.number < $4 ORDER BY labels.number DESC LIMIT $5""",
        *(agent, tool, by_planner, before or 2**62, limit),
    )
    return _stored(rows)


async def names(connection: Connection, numbers: Sequence[int]) -> dict[int, str]:
    query = "SELECT labels.number, id || ':' || seq FROM labels JOIN jobs ON uid = job WHERE labels.number = ANY($1)"
    return {row[0]: row[1] for row in await connection.fetch(f"{query} ORDER BY 1", numbers)}


async def of_jobs(
    connection: Connection, jobs: Sequence[str]
) -> dict[tuple[str, int], tuple[str | None, bool]]:
    """By decision, the label's tool, and whether it is the planner's."""
    query = "SELECT job::text, seq, tool, by_planner FROM labels WHERE job = ANY($1::uuid[])"
    return {(row[0], row[1]): (row[2], row[3]) for row in await connection.fetch(query, jobs)}


async def count(connection: Connection, agent: str) -> int:
    """Those that people gave."""
    query = "SELECT count(*) FROM labels WHERE agent = $1 AND NOT by_planner"
    return int(await connection.fetchval(query, agent))


async def newest(connection: Connection, agent: str) -> int:
    return int(
        await connection.fetchval("SELECT coalesce(max(number), 0) FROM labels WHERE agent = $1", agent)
    )


async def tally(connection: Connection, agent: str, trained_through: int) -> Tally:
    rows = await connection.fetch(
        f"""SELECT tool, count(*) FILTER (WHERE NOT by_planner), count(*) FILTER (WHERE by_planner),
                count(*) FILTER (WHERE draw = 'random'), count(*) FILTER (WHERE {_TEACHES}),
                count(*) FILTER (WHERE {_TEACHES} AND number > $2)
            FROM labels WHERE agent = $1 GROUP BY tool""",
        *(agent, trained_through),
    )
    people, planner, sampled, new = (sum(row[column] for row in rows) for column in (1, 2, 3, 5))
    return Tally(people, planner, sampled, Counter({row[0]: row[4] for row in rows}), new)


async def offered_in_sample(connection: Connection, agent: str, most: int) -> list[str | None]:
    query = "SELECT offered FROM labels WHERE agent = $1 AND draw = 'random' ORDER BY number DESC LIMIT $2"
    return [row[0] for row in await connection.fetch(f"SELECT DISTINCT * FROM ({query}) newest", agent, most)]


async def sampled_jobs(connection: Connection, agent: str, after: int, enough: int) -> int:
    """It stops counting at `enough`."""
    query = "SELECT FROM labels WHERE agent = $1 AND number > $2 AND draw = 'random' AND first LIMIT $3"
    return int(await connection.fetchval(f"SELECT count(*) FROM ({query}) some_rows", agent, after, enough))
