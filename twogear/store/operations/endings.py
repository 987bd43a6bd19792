"""The ends of jobs that wait for the webhook. A trigger adds each, in the commit that ends the job."""

from twogear.engine.job.commands import JobRef
from twogear.store.database import Connection


async def set_wanted(connection: Connection, agent: str, *, wanted: bool) -> None:
    await connection.execute("UPDATE agents SET has_webhook = $2 WHERE name = $1", agent, wanted)


async def take(connection: Connection, agent: str) -> list[tuple[JobRef, int]]:
    """Each job that is due, with the position of its `ended` record. Taking one schedules its retry."""
    rows = await connection.fetch("SELECT tenant, job::text, seq FROM take_endings($1)", agent)
    return [(JobRef(row[0], row[1]), row[2]) for row in rows]


async def mark_announced(connection: Connection, job: JobRef, seq: int, *, delivered: bool) -> None:
    await connection.execute(
        "DELETE FROM unannounced_endings WHERE (job, seq) = ($1, $2)"
        if delivered
        else """UPDATE unannounced_endings
                SET announce_at = now() + interval '1 second' * least(2 ^ least(announcements - 1, 12), 3600)
                WHERE (job, seq) = ($1, $2)""",
        *(job.uid, seq),
    )
