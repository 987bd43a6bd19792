"""The jobs for which the planner found no tool, among those in which System 1 was asked for one."""

from collections.abc import Sequence

from twogear.store.database import Connection


async def mark(connection: Connection, jobs: Sequence[str]) -> None:
    update = "UPDATE jobs SET fit = 'no_tool' WHERE uid = ANY ($1::uuid[]) AND fit = 'tool'"
    await connection.execute(update, jobs)


async def in_blocks(connection: Connection, agent: str, size: int, most: int) -> list[tuple[int, int, int]]:
    """The newest jobs in order of their start: in each block, those with no tool, with no answer, and that wait."""
    rows = await connection.fetch(
        """SELECT count(*) FILTER (WHERE fit = 'no_tool'),
               count(*) FILTER (WHERE fit = 'unknown' OR (fit IS NULL AND NOT waits)), count(*) FILTER (WHERE waits)
           FROM (SELECT fit, (row_number() OVER (ORDER BY number DESC) - 1) / $2 AS age,
                     fit IS NULL AND status = 'waiting' AND held IS DISTINCT FROM 'planner_unavailable' AS waits
                 FROM jobs WHERE agent = $1 AND (unlearned OR fit IS NOT NULL)
                     AND number > (SELECT topics_after FROM rollouts WHERE agent = $1)
                 ORDER BY number DESC LIMIT $3) newest
           GROUP BY age HAVING count(*) = $2 ORDER BY age DESC""",
        *(agent, size, size * most),
    )
    return [(row[0], row[1], row[2]) for row in rows]


async def count_anew(connection: Connection, agent: str) -> None:
    update = "UPDATE rollouts SET topics_after = (SELECT max(number) FROM jobs) WHERE agent = $1"
    await connection.execute(update, agent)
