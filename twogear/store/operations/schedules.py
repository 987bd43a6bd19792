"""The schedules that Temporal has been given, and the jobs that they started."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from twogear.store.database import Connection


async def names(connection: Connection, agent: str) -> set[str]:
    return {row[0] for row in await connection.fetch("SELECT name FROM schedules WHERE agent = $1", agent)}


async def add(connection: Connection, agent: str, new: Iterable[str]) -> None:
    insert = "INSERT INTO schedules SELECT $1, unnest($2::text[]) ON CONFLICT DO NOTHING"
    await connection.execute(insert, agent, list(new))


async def remove(connection: Connection, agent: str, name: str) -> None:
    await connection.execute("DELETE FROM schedules WHERE (agent, name) = ($1, $2)", agent, name)


def job_id(agent: str, name: str, tick: datetime) -> str:
    """One id for each tick, so that however often a tick is handled, it starts one job."""
    return f"{agent}:{name}:{tick.astimezone(UTC):%Y%m%dT%H%M%SZ}"


async def standing(
    connection: Connection, agent: str, name: str, tick: datetime
) -> Literal["no_tenant", "started", "overlaps", "behind", "due"]:
    """A tick `overlaps` if a job was open at its time, and is `behind` any other that is open now."""
    # A child's id begins with its parent's, and it may end long before that does.
    own = "FROM jobs WHERE id > $1 AND starts_with(id, $1) AND parent IS NULL"
    found: Literal["no_tenant", "started", "overlaps", "behind", "due"] = await connection.fetchval(
        f"""SELECT CASE
                WHEN NOT EXISTS (SELECT FROM tenants) THEN 'no_tenant'
                WHEN EXISTS (SELECT FROM jobs WHERE id = $2) THEN 'started'
                WHEN (SELECT coalesce(ended_at, 'infinity') {own} AND id < $2 AND created_at <= $3
                      ORDER BY id DESC LIMIT 1) > $3 THEN 'overlaps'
                WHEN EXISTS (SELECT {own} AND status IN ('running', 'waiting')) THEN 'behind'
                ELSE 'due' END""",
        *(f"{agent}:{name}:", job_id(agent, name, tick), tick),
    )
    return found
