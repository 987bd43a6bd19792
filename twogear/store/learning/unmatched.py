"""The jobs for which the planner found no tool, among those in which System 1 was asked for one."""

from collections.abc import Sequence

from twogear.store.database import Connection

# For a job that gives no label, since it has not completed: the planner has only asked the user something.
DECLINED = """(
    SELECT bool_or(kind = 'decision' AND data->>'source' = 'system2' AND data->>'output' <> 'malformed')
        AND NOT bool_or(kind = 'verdict')
    FROM audit WHERE chain = uid AND seq < 20)"""


async def mark(connection: Connection, jobs: Sequence[str]) -> None:
    update = "UPDATE jobs SET fit = 'no_tool' WHERE uid = ANY ($1::uuid[]) AND fit = 'tool'"
    await connection.execute(update, jobs)


async def in_blocks(connection: Connection, agent: str, size: int, most: int) -> list[tuple[int, int, int]]:
    """The newest jobs in order of their start: in each block, those with no tool, with no answer, and that wait."""
    rows = await connection.fetch(
        f"""SELECT count(*) FILTER (WHERE fit = 'no_tool'), count(*) FILTER (WHERE fit = 'unknown'),
               count(*) FILTER (WHERE fit = 'waits')
           FROM (SELECT (row_number() OVER (ORDER BY number DESC) - 1) / $2 AS age, CASE
                     WHEN fit IS NOT NULL THEN fit
                     WHEN status <> 'waiting' OR held = 'planner_unavailable' THEN 'unknown'
                     WHEN held IS NULL AND {DECLINED} THEN 'no_tool' ELSE 'waits' END AS fit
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
