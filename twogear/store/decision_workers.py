"""Which agents have decision workers."""

from twogear.store.database import Connection

SIGN_OF_LIFE_SECONDS = 10
# A killed one counts for this long. Decisions escalate meanwhile; after it, job workers decide again.
_MOURNED = "interval '5 minutes'"


async def report(connection: Connection, worker: str, agent: str) -> None:
    await connection.execute(f"DELETE FROM decision_workers WHERE seen_at < now() - {_MOURNED}")
    upsert = (
        "INSERT INTO decision_workers VALUES ($1, $2, now()) ON CONFLICT (id) DO UPDATE SET seen_at = now()"
    )
    await connection.execute(upsert, worker, agent)


async def withdraw(connection: Connection, worker: str) -> None:
    await connection.execute("DELETE FROM decision_workers WHERE id = $1", worker)


async def any_for(connection: Connection, agent: str) -> bool:
    query = f"SELECT EXISTS (SELECT FROM decision_workers WHERE agent = $1 AND seen_at > now() - {_MOURNED})"
    return bool(await connection.fetchval(query, agent))
