"""The jobs for which the planner found no tool, among those in which System 1 was asked for one."""

from collections.abc import Sequence

from twogear.store.database import Connection


async def mark(connection: Connection, jobs: Sequence[str]) -> None:
    update = "UPDATE jobs SET unmatched = true WHERE uid = ANY ($1::uuid[]) AND NOT unmatched"
    await connection.execute(update, jobs)


async def in_blocks(connection: Connection, agent: str, size: int, most: int) -> list[tuple[int, int]]:
    """The newest jobs in order of their start: how many of each block are unmatched, and how many may yet be."""
    rows = await connection.fetch(
        """SELECT count(*) FILTER (WHERE unmatched),
               count(*) FILTER (WHERE unlearned AND (status <> 'waiting' OR held = 'planner_unavailable'))
           FROM (SELECT unmatched, unlearned, status, held, (row_number() OVER (ORDER BY number DESC) - 1) / $2 AS age
                 FROM jobs WHERE agent = $1 AND (unlearned OR unmatched IS NOT NULL)
                     AND number > (SELECT topics_after FROM rollouts WHERE agent = $1)
                 ORDER BY number DESC LIMIT $3) newest
           GROUP BY age HAVING count(*) = $2 ORDER BY age DESC""",
        *(agent, size, size * most),
    )
    return [(row[0], row[1]) for row in rows]


async def count_anew(connection: Connection, agent: str) -> None:
    update = "UPDATE rollouts SET topics_after = (SELECT max(number) FROM jobs) WHERE agent = $1"
    await connection.execute(update, agent)
