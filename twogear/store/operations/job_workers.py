"""Which job workers are alive."""

from typing import NamedTuple

from twogear.store.database import Connection

SIGN_OF_LIFE_SECONDS = 5
_ALIVE = "seen_at > now() - interval '20 seconds'"


class Rank(NamedTuple):
    """Among the agent's living workers."""

    is_newest: bool
    leads_learning: bool
    """It is the newest with System 1, or the newest of all if none has that."""


async def report(connection: Connection, worker: str, agent: str, model_version: str | None) -> Rank:
    others = await connection.fetch(
        f"""WITH forgotten AS (DELETE FROM job_workers WHERE seen_at < now() - interval '1 day' AND id <> $1),
                own AS (INSERT INTO job_workers VALUES ($1, $2, now(), now(), $3)
                        ON CONFLICT (id) DO UPDATE SET seen_at = now() RETURNING started_at AS since)
            SELECT model_version, (started_at, id) > (since, $1) FROM job_workers, own
            WHERE agent = $2 AND id <> $1 AND {_ALIVE}""",
        *(worker, agent, model_version),
    )
    newer = [version for version, is_newer in others if is_newer]
    leads = not any(newer) if model_version else not (newer or any(version for version, _ in others))
    return Rank(not newer, leads)


async def model_versions(connection: Connection, agent: str) -> list[str]:
    """Those of the living workers' agent files."""
    query = f"SELECT DISTINCT model_version FROM job_workers WHERE agent = $1 AND {_ALIVE}"
    return [row[0] for row in await connection.fetch(query, agent) if row[0]]


async def withdraw(connection: Connection, worker: str) -> None:
    await connection.execute("DELETE FROM job_workers WHERE id = $1", worker)


async def alive(connection: Connection) -> dict[str, int]:
    """By agent."""
    rows = await connection.fetch(f"SELECT agent, count(*) FROM job_workers WHERE {_ALIVE} GROUP BY agent")
    return {row[0]: row[1] for row in rows}
