"""Reading jobs as users see them, and erasing their content."""

from typing import Any

import asyncpg

from twogear.engine.canonical import loads
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job.commands import JobRef, Outcome
from twogear.store import inbox, links, workspace
from twogear.store.database import Connection

_GOAL_PREVIEW = 200


async def find(connection: Connection, job_id: str) -> JobRef:
    row = await connection.fetchrow("SELECT tenant, uid::text, id FROM jobs WHERE id = $1", job_id)
    if row is None:
        raise NotFound(f"There is no job {job_id!r}. `twogear jobs` lists them.")
    return JobRef(*row)


async def _views(connection: Connection, which: str, *values: Any) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        f"""SELECT uid::text, id, agent, status, held, usage, records, head, created_at, ended_at,
                (SELECT body FROM content WHERE (chain, seq) = (uid, 0)) AS start,
                (SELECT data FROM audit WHERE (chain, seq) = (uid, records - 1) AND kind = 'ended') AS ending,
                (SELECT body FROM content WHERE (chain, seq) = (uid, records - 1) AND ended_at IS NOT NULL) AS last
            FROM jobs WHERE {which}""",
        *values,
    )
    waiting = [row["uid"] for row in rows if row["status"] == "waiting"]
    items = await inbox.pending(connection, jobs=waiting) if waiting else []
    return [_view(row, [item for item in items if item["job"] == row["id"]]) for row in rows]


def _view(row: asyncpg.Record, pending: list[dict[str, Any]]) -> dict[str, Any]:
    ending, last = row["ending"] or {}, loads(row["last"] or "{}")
    return {
        **{key: row[key] for key in ("id", "agent", "status", "held", "records", "created_at", "ended_at")},
        "usage": row["usage"] | ({"cost_usd": None} if row["usage"].get("unpriced_tokens") else {}),
        **{key: ending.get(key) for key in ("stop_reason", "completed_by", "unresolved_step")},
        "verified": ending.get("verified", False),
        "goal": loads(row["start"] or "{}").get("goal"),
        "output": last.get("output"),
        "error": last.get("error"),
        "pending": pending,
        "chain_head": row["head"],
    }


async def view(connection: Connection, ref: JobRef) -> dict[str, Any]:
    return (await _views(connection, "uid = $1", ref.uid))[0]


async def newest(
    connection: Connection, *, status: str | None, before: str | None, limit: int
) -> list[dict[str, Any]]:
    # Under row-level security, `coalesce` bounds an index scan only from inside a subquery.
    which = "number < (SELECT coalesce((SELECT number FROM jobs WHERE id = $2), 9223372036854775807))"
    which += " AND status = $3" if status else ""
    views = await _views(
        connection, f"{which} ORDER BY number DESC LIMIT $1", limit, before, *filter(None, [status])
    )
    return [job | {"goal": job["goal"] and job["goal"][:_GOAL_PREVIEW]} for job in views]


async def progress(connection: Connection, ref: JobRef) -> tuple[str, int]:
    """The job's status, and how many records it has."""
    row = await connection.fetchrow("SELECT status, records FROM jobs WHERE uid = $1", ref.uid)
    assert row is not None
    return row[0], row[1]


async def outcome(connection: Connection, ref: JobRef) -> Outcome:
    """For the workflow, once the job has ended. It needs no more waking after this."""
    row = await connection.fetchrow(
        """WITH woken AS (UPDATE jobs SET wake_at = NULL WHERE uid = $1 AND wake_at IS NOT NULL)
           SELECT status, (SELECT data ->> 'stop_reason' FROM audit WHERE (chain, seq) = (uid, records - 1)),
               records, head
           FROM jobs WHERE uid = $1""",
        ref.uid,
    )
    if row is None:
        raise NotFound("There is no such job.")
    return Outcome(*row)


async def take_wakes(connection: Connection, agent: str) -> list[tuple[JobRef, bool]]:
    """Jobs whose workflow has missed a change, and whether each has ended."""
    rows = await connection.fetch("SELECT tenant, uid::text, ended FROM take_wakes($1)", agent)
    return [(JobRef(row["tenant"], row["uid"]), row["ended"]) for row in rows]


async def wake_running(connection: Connection, agent: str) -> None:
    await connection.execute("SELECT wake_running_jobs($1)", agent)


async def wake_held(connection: Connection, *, tenant: str = "", agent: str = "") -> None:
    await connection.execute("SELECT wake_held_jobs($1, $2)", tenant, agent)


async def record_counts(connection: Connection, uids: list[str]) -> dict[str, int]:
    rows = await connection.fetch("SELECT uid::text, records FROM jobs WHERE uid = ANY ($1::uuid[])", uids)
    return {row[0]: row[1] for row in rows}


async def ended_among(connection: Connection, uids: list[str]) -> set[str]:
    query = "SELECT uid::text FROM jobs WHERE uid = ANY ($1::uuid[]) AND ended_at IS NOT NULL"
    return {row[0] for row in await connection.fetch(query, uids)}


async def erase(connection: Connection, ref: JobRef, by: str) -> None:
    """The later jobs of its conversation were told what it said, so they are erased with it."""
    conversation = await connection.fetchval("SELECT conversation::text FROM jobs WHERE uid = $1", ref.uid)
    if conversation:
        await workspace.lock(connection, conversation)
    rows = await connection.fetch(
        """SELECT uid::text, id, status, ended_at FROM jobs
           WHERE uid = $1 OR (conversation = $2 AND number > (SELECT number FROM jobs WHERE uid = $1))
           ORDER BY number""",
        *(ref.uid, conversation),
    )
    for row in rows:
        if row["ended_at"] is None:
            which = "The job" if row["uid"] == ref.uid else f"{row['id']}, later in the same conversation,"
            raise Conflict(f"{which} is {row['status']}, and still needs its content. Cancel it first.")
    uids = [row["uid"] for row in rows]
    # A fingerprint has no salt, so it could be matched to a guess at the arguments.
    await connection.execute("UPDATE effects SET fingerprint = NULL WHERE job = ANY ($1::uuid[])", uids)
    await connection.execute("UPDATE requests SET body = NULL WHERE job = ANY ($1::uuid[])", uids)
    await connection.execute("DELETE FROM uploads WHERE used_by && $1::uuid[]", uids)
    delete = "DELETE FROM content WHERE chain = $1"
    for row in [row for row in rows if await connection.execute(delete, row["uid"]) != "DELETE 0"]:
        await links.enter(connection, "job_erased", {"uid": row["uid"], "job": row["id"], "by": by})
