"""The calibration files that an agent has had, so that one from before a change in the traffic is known again."""

from twogear.engine.rollout import repeats_sample
from twogear.store.database import Connection


async def register(connection: Connection, agent: str, sketch: str) -> int:
    """The number of the first file that this one repeats, which may be its own. 0 if it has no rows."""
    if not sketch:
        return 0
    await connection.execute(
        """INSERT INTO calibration_files (agent, sketch) SELECT $1, $2
           WHERE NOT EXISTS (SELECT FROM calibration_files WHERE (agent, sketch) = ($1, $2))""",
        *(agent, sketch),
    )
    known = await connection.fetch("SELECT number, sketch FROM calibration_files WHERE agent = $1", agent)
    return min(int(number) for number, old in known if repeats_sample(sketch, old))


async def newest(connection: Connection, agent: str) -> int:
    query = "SELECT coalesce(max(number), 0) FROM calibration_files WHERE agent = $1"
    return int(await connection.fetchval(query, agent))
