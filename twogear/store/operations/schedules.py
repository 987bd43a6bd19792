"""The schedules that Temporal has been given, and the jobs that they started."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from twogear.store.database import Connection

Clash = Literal["overlaps", "behind"]
"""Another of the schedule's jobs was open at the time in question, or has been opened since."""


async def versions(connection: Connection, agent: str) -> dict[str, str | None]:
    """By name."""
    rows = await connection.fetch("SELECT name, version FROM schedules WHERE agent = $1", agent)
    return {row[0]: row[1] for row in rows}


async def save(connection: Connection, agent: str, new: Mapping[str, str]) -> None:
    """Takes versions by name."""
    await connection.execute(
        """INSERT INTO schedules SELECT $1, * FROM unnest($2::text[], $3::text[])
           ON CONFLICT (agent, name) DO UPDATE SET version = excluded.version""",
        *(agent, list(new), list(new.values())),
    )


async def remove(connection: Connection, agent: str, name: str) -> None:
    await connection.execute("DELETE FROM schedules WHERE (agent, name) = ($1, $2)", agent, name)


def job_id(agent: str, name: str, tick: datetime) -> str:
    """One id for each tick, so that however often a tick is handled, it starts one job."""
    return f"{agent}:{name}:{tick.astimezone(UTC):%Y%m%dT%H%M%SZ}"


async def assign(connection: Connection, job: str, name: str) -> None:
    await connection.execute("UPDATE jobs SET schedule = $2 WHERE uid = $1", job, name)


async def clash(connection: Connection, job: str, at: datetime | None = None) -> Clash | None:
    """For a job that is about to open. Until the transaction ends, no other job of its schedule does."""
    own = "FROM jobs WHERE uid = $1 AND schedule IS NOT NULL"
    lock = "pg_advisory_xact_lock(hashtextextended(agent || ':' || schedule, 847203))"
    await connection.execute(f"SELECT {lock} {own}", job)
    found: Clash | None = await connection.fetchval(
        f"SELECT other_runs(agent, schedule, coalesce(family, uid), coalesce($2, clock_timestamp())) {own}",
        *(job, at),
    )
    return found
