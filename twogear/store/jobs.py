"""Reading jobs as users see them, and erasing their content."""

from typing import Any

import asyncpg

from twogear.engine.audit import register
from twogear.engine.canonical import loads
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job.commands import JobRef, Outcome
from twogear.engine.job.encoding import decode
from twogear.engine.job.records import Ended
from twogear.store import effects, inbox, links, workspace
from twogear.store.database import Connection, Database

_GOAL_PREVIEW = 200
# A write's late answer may follow it.
_ENDING = """
    SELECT seq, data FROM audit WHERE ended_at IS NOT NULL AND chain = uid AND kind = 'ended' ORDER BY seq DESC LIMIT 1
"""


async def find(connection: Connection, job_id: str) -> JobRef:
    row = await connection.fetchrow("SELECT tenant, uid::text, id FROM jobs WHERE id = $1", job_id)
    if row is None:
        raise NotFound(f"There is no job {job_id!r}. `twogear jobs` lists them.")
    return JobRef(*row)


async def _views(connection: Connection, which: str, *values: Any) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        f"""SELECT uid::text, id, agent, status, held, usage, records, head, created_at, ended_at, session,
                (SELECT id FROM jobs other WHERE uid = jobs.parent) AS parent,
                ARRAY(SELECT id FROM jobs other WHERE parent = jobs.uid ORDER BY number) AS children,
                (SELECT body FROM content WHERE (chain, seq) = (uid, 0)) AS start, ending.data AS ending,
                (SELECT body FROM content WHERE (chain, seq) = (uid, ending.seq)) AS last,
                (SELECT state FROM effects WHERE (job, step) = (uid, (ending.data ->> 'unresolved_step')::int))
                    IN ('done', 'not_done') AS resolved
            FROM (SELECT * FROM jobs WHERE {which}) jobs LEFT JOIN LATERAL ({_ENDING}) ending ON true
            ORDER BY number DESC""",
        *values,
    )
    waiting = [row["uid"] for row in rows if row["status"] == "waiting"]
    items = await inbox.pending(connection, jobs=waiting) if waiting else []
    return [_view(row, [item for item in items if item["job"] == row["id"]]) for row in rows]


def _view(row: asyncpg.Record, pending: list[dict[str, Any]]) -> dict[str, Any]:
    ended = row["ending"] and decode(Ended.KIND, row["ending"], loads(row["last"]) if row["last"] else None)
    usage, kept = row["usage"], ("id", "agent", "status", "held", "records", "created_at", "ended_at")
    view = {key: row[key] for key in (*kept, "session", "parent", "children")} | {
        "usage": usage | ({"cost_usd": None} if usage.get("unpriced_tokens") else {}),
        "goal": loads(row["start"] or "{}").get("goal"),
        "pending": pending,
        "chain_head": row["head"],
    }
    if not isinstance(ended, Ended):
        return view
    return view | {
        "stop_reason": ended.stop_reason,
        "completed_by": ended.completed_by,
        "verified": ended.verified,
        "output": ended.output,
        "error": ended.error,
        "result": ended.result,
        "edited": ended.edited,
        "unresolved_step": None if row["resolved"] else ended.unresolved_step,
        "undone": [vars(each) for each in ended.undone],
        "not_undone": [vars(each) for each in ended.not_undone],
    }


async def view(connection: Connection, ref: JobRef) -> dict[str, Any]:
    return (await _views(connection, "uid = $1", ref.uid))[0]


async def newest(
    connection: Connection, *, status: str | None, before: str | None, limit: int, session: str | None = None
) -> list[dict[str, Any]]:
    # Under row-level security, `coalesce` bounds an index scan only from inside a subquery.
    which = "number < (SELECT coalesce((SELECT number FROM jobs WHERE id = $2), 9223372036854775807))"
    given = {column: value for column, value in (("status", status), ("session", session)) if value}
    which += "".join(f" AND {column} = ${place}" for place, column in enumerate(given, 3))
    views = await _views(connection, f"{which} ORDER BY number DESC LIMIT $1", limit, before, *given.values())
    return [job | {"goal": job["goal"] and job["goal"][:_GOAL_PREVIEW]} for job in views]


async def progress(connection: Connection, ref: JobRef) -> tuple[str, int]:
    """The job's status, and how many records it has."""
    row = await connection.fetchrow("SELECT status, records FROM jobs WHERE uid = $1", ref.uid)
    assert row is not None
    return row[0], row[1]


async def outcome(connection: Connection, ref: JobRef) -> Outcome | None:
    """For the workflow, once the job has ended. It needs no more waking after this. None if it has been retried."""
    row = await connection.fetchrow(
        f"""WITH woken AS (
                UPDATE jobs SET wake_at = NULL WHERE uid = $1 AND wake_at IS NOT NULL AND ended_at IS NOT NULL)
            SELECT status, data ->> 'stop_reason', records, head
            FROM jobs, LATERAL ({_ENDING}) ending WHERE uid = $1""",
        ref.uid,
    )
    return Outcome(*row) if row else None


async def show_held(connection: Connection, ref: JobRef, reason: str) -> None:
    """For a job whose chain this release cannot read or add to. The next change that succeeds puts the row right."""
    update = (
        "UPDATE jobs SET status = 'waiting', held = $2, wake_at = NULL WHERE uid = $1 AND ended_at IS NULL"
    )
    await connection.execute(update, ref.uid, reason)


async def take_wakes(database: Database, agent: str) -> list[tuple[JobRef, bool]]:
    """Jobs whose workflow has missed a change, and whether each has ended."""
    rows = await database.read("SELECT tenant, uid::text, ended FROM take_wakes($1)", agent)
    return [(JobRef(row["tenant"], row["uid"]), row["ended"]) for row in rows]


async def wake_running(connection: Connection, agent: str) -> None:
    await connection.execute("SELECT wake_running_jobs($1)", agent)


async def wake_held(connection: Connection, *, tenant: str = "", agent: str = "") -> None:
    await connection.execute("SELECT wake_held_jobs($1, $2)", tenant, agent)


async def record_counts(connection: Connection, uids: list[str]) -> dict[str, int]:
    rows = await connection.fetch("SELECT uid::text, records FROM jobs WHERE uid = ANY ($1::uuid[])", uids)
    return {row[0]: row[1] for row in rows}


async def ended_among(connection: Connection, uids: list[str]) -> set[str]:
    query = "SELECT uid::text FROM jobs WHERE uid = ANY ($1::uuid[]) AND (ended_at IS NOT NULL OR cancelling)"
    return {row[0] for row in await connection.fetch(query, uids)}


async def erase(connection: Connection, ref: JobRef, by: str) -> None:
    """The later jobs of its conversation were told what it said, and its children were given it, so they go too."""
    conversation = await connection.fetchval("SELECT conversation::text FROM jobs WHERE uid = $1", ref.uid)
    if conversation:
        await workspace.lock(connection, conversation)
    rows = await connection.fetch(
        """WITH RECURSIVE gone AS (
               SELECT uid FROM jobs
               WHERE uid = $1 OR (conversation = $2 AND number > (SELECT number FROM jobs WHERE uid = $1))
               UNION SELECT jobs.uid FROM jobs JOIN gone ON jobs.parent = gone.uid)
           SELECT uid::text, id, status, ended_at FROM jobs JOIN gone USING (uid)
           ORDER BY number FOR NO KEY UPDATE OF jobs""",
        *(ref.uid, conversation),
    )
    for row in rows:
        if row["ended_at"] is None:
            which = (
                "The job"
                if row["uid"] == ref.uid
                else f"{row['id']}, its child or a later job of its conversation,"
            )
            raise Conflict(f"{which} is {row['status']}, and still needs its content. Cancel it first.")
    uids = [row["uid"] for row in rows]
    await effects.erase(connection, uids)
    await connection.execute("UPDATE requests SET body = NULL WHERE job = ANY ($1::uuid[])", uids)
    await connection.execute("DELETE FROM uploads WHERE used_by && $1::uuid[]", uids)
    delete = "DELETE FROM content WHERE chain = $1"
    for row in [row for row in rows if await connection.execute(delete, row["uid"]) != "DELETE 0"]:
        await links.enter(connection, register.JobErased(uid=row["uid"], job=row["id"], by=by))
