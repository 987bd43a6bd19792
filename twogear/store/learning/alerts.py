"""A tenant's standing alerts, and how far its traffic has been checked for drift."""

from collections.abc import Sequence
from typing import Any

from twogear.engine.audit import register
from twogear.faults import log
from twogear.store import links
from twogear.store.database import Connection

_TENANT = "current_setting('twogear.tenant')"


async def standing(connection: Connection, agent: str, versions: Sequence[str]) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        """SELECT kind, model_version, message, raised_at FROM alerts
           WHERE agent = $1 AND model_version = ANY($2) ORDER BY raised_at, kind""",
        *(agent, versions),
    )
    return [dict(row) for row in rows]


async def sound(
    connection: Connection, agent: str, version: str, kind: str, message: str, *, update: bool = False
) -> None:
    """`message` holds names and figures only. An alert that stands is raised again only to `update` its words."""
    if update:
        delete = "DELETE FROM alerts WHERE (agent, model_version, kind) = ($1, $2, $3) AND message <> $4"
        await connection.execute(delete, agent, version, kind, message)
    insert = f"INSERT INTO alerts VALUES ({_TENANT}, $1, $2, $3, $4) ON CONFLICT DO NOTHING RETURNING tenant"
    if tenant := await connection.fetchval(insert, agent, version, kind, message):
        entry = register.AlertRaised(agent=agent, model_version=version, alert=kind, message=message)
        await links.enter(connection, entry)
        log.warning("Alert for %s, tenant %s: %s", agent, tenant, message)


async def clear(connection: Connection, agent: str, version: str, kind: str) -> None:
    delete = "DELETE FROM alerts WHERE (agent, model_version, kind) = ($1, $2, $3) RETURNING true"
    if await connection.fetchval(delete, agent, version, kind):
        await links.enter(connection, register.AlertCleared(agent=agent, model_version=version, alert=kind))


async def clear_others(connection: Connection, agent: str, versions: Sequence[str]) -> None:
    """Those of models that have left the rollout."""
    query = "SELECT model_version, kind FROM alerts WHERE agent = $1 AND model_version <> ALL($2)"
    for version, kind in await connection.fetch(query, agent, versions):
        await clear(connection, agent, version, kind)


async def claim_check(
    connection: Connection, agent: str, *, after_seconds: float, after_jobs: int
) -> tuple[str | None, int] | None:
    """If a check is due, it is this worker's. Returns the model that was watched, and its first job."""
    row = await connection.fetchrow(
        """WITH new AS (
               SELECT tenant, number FROM jobs
               WHERE agent = $1
                   AND number > (SELECT coalesce((SELECT last_job FROM drift_watches WHERE agent = $1), 0))
               ORDER BY number DESC LIMIT greatest($3, 1))
           INSERT INTO drift_watches AS old (tenant, agent, last_job)
           SELECT current_setting('twogear.tenant'), $1, coalesce(max(number), 0) FROM new HAVING count(*) >= $3
           ON CONFLICT (tenant, agent) DO UPDATE
               SET last_job = greatest(old.last_job, excluded.last_job), checked_at = now()
               WHERE old.checked_at <= clock_timestamp() - make_interval(secs => $2)
           RETURNING model_version, first_job""",
        *(agent, after_seconds, after_jobs),
    )
    return None if row is None else (row[0], row[1])


async def watch(connection: Connection, agent: str, version: str, first_job: int) -> None:
    update = "UPDATE drift_watches SET model_version = $2, first_job = $3 WHERE agent = $1"
    await connection.execute(update, agent, version, first_job)
