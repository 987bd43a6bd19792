"""Which job workers are alive."""

from twogear.store.database import Connection

SIGN_OF_LIFE_SECONDS = 5
_ALIVE = "seen_at > now() - interval '20 seconds'"


async def report(connection: Connection, worker: str, agent: str, *, has_system1: bool) -> bool:
    """Whether it is the agent's newest living worker. Any with System 1 counts as newer than all without."""
    is_newest: bool = await connection.fetchval(
        f"""WITH forgotten AS (DELETE FROM job_workers WHERE seen_at < now() - interval '1 day' AND id <> $1)
            INSERT INTO job_workers AS own VALUES ($1, $2, now(), now(), $3)
            ON CONFLICT (id) DO UPDATE SET seen_at = now()
            RETURNING NOT EXISTS (
                SELECT FROM job_workers WHERE agent = $2 AND {_ALIVE}
                    AND (has_system1, started_at, id) > (own.has_system1, own.started_at, own.id))""",
        *(worker, agent, has_system1),
    )
    return is_newest


async def withdraw(connection: Connection, worker: str) -> None:
    await connection.execute("DELETE FROM job_workers WHERE id = $1", worker)


async def alive(connection: Connection) -> dict[str, int]:
    """By agent."""
    rows = await connection.fetch(f"SELECT agent, count(*) FROM job_workers WHERE {_ALIVE} GROUP BY agent")
    return {row[0]: row[1] for row in rows}
