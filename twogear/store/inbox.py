"""The inbox: which `asked` records still wait."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from twogear.engine.canonical import loads
from twogear.engine.errors import NotFound
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import Record, decode
from twogear.engine.job.records import Answered, Asked, CallResult, CancelRequested, Checked, Ended, Expired
from twogear.engine.job.state import JobState, fingerprint_of
from twogear.store.database import Connection

# Looked up whenever an item is read, since the other call may have come or run after this one was asked about.
_IDENTICAL = """
    ARRAY(SELECT ARRAY[(SELECT id FROM jobs WHERE uid = other.job), state] FROM (
        (SELECT job, state FROM effects WHERE call = item.call AND state = 'done' ORDER BY at DESC LIMIT 3)
        UNION ALL (SELECT job, replace(state, 'claimed', 'running') FROM effects
            WHERE call = item.call AND state IN ('claimed', 'unknown') AND job <> item.job LIMIT 3)
        UNION ALL (SELECT job, 'waiting' FROM inbox WHERE call = item.call AND id <> item.id ORDER BY number LIMIT 3)
    ) other)
"""
_STATES = {
    "done": "has already run",
    "running": "is running",
    "unknown": "may have run",
    "waiting": "also waits for approval",
}


@dataclass(frozen=True)
class Entry:
    job: JobRef
    seq: int
    outcome: str | None
    decided_by: str | None


async def project(connection: Connection, state: JobState, seq: int, record: Record) -> None:
    close = "UPDATE inbox SET outcome = $2, decided_by = $3, call = NULL WHERE job = $1 AND outcome IS NULL"
    match record:
        case Asked():
            call = (
                fingerprint_of(record.tool, record.args or {})
                if record.kind == "approval" and record.tool
                else None
            )
            await connection.execute(
                """INSERT INTO inbox (id, tenant, job, seq, call) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (id) DO UPDATE SET seq = $4""",
                *(record.item, state.tenant, state.uid, seq, call),
            )
        case Answered(pending=False):
            await connection.execute(close, state.uid, record.action, record.by)
        case Expired():
            await connection.execute(close, state.uid, "expired", None)
        case CancelRequested():
            await connection.execute(close, state.uid, "closed", record.by)
        case CallResult(settled_by="check") | Checked(finding="not_done"):
            await connection.execute(close, state.uid, "closed", "its check")
        case Ended() | CallResult(late=True):
            await connection.execute(close, state.uid, "closed", None)


async def entry(connection: Connection, item: str) -> Entry:
    row = await connection.fetchrow(
        "SELECT tenant, job::text, seq, outcome, decided_by FROM inbox WHERE id = $1", item
    )
    if row is None:
        raise NotFound(f"There is no inbox item {item!r}. `twogear inbox` lists those that wait.")
    return Entry(JobRef(row["tenant"], row["job"]), row["seq"], row["outcome"], row["decided_by"])


async def pending(
    connection: Connection,
    *,
    jobs: list[str] | None = None,
    item: str | None = None,
    after: str | None = None,
    limit: int = 1000,
    decided: bool = False,
) -> list[dict[str, Any]]:
    """Waiting items, oldest first: those of some jobs, one item, or a page of all. `decided` adds the rest."""
    if jobs is not None:
        which, key = "job = ANY ($2::uuid[])", list[str](jobs)
    elif item is not None:
        which, key = "id = ANY ($2::text[])", [item]
    else:
        which = "number > (SELECT coalesce((SELECT number FROM inbox WHERE id = ANY ($2::text[])), 0))"
        key = [after] if after else []
    which = which if decided else f"outcome IS NULL AND {which}"
    rows = await connection.fetch(
        f"""SELECT item.id, jobs.id AS job, agent, at, data, body, {_IDENTICAL}
            FROM (SELECT * FROM inbox WHERE {which} ORDER BY number LIMIT $1) item
            JOIN jobs ON jobs.uid = item.job
            JOIN audit ON (audit.chain, audit.seq) = (item.job, item.seq)
            LEFT JOIN content ON (content.chain, content.seq) = (item.job, item.seq)
            ORDER BY item.number""",
        limit,
        key,
    )
    return [_item(*row) for row in rows]


def _item(
    item: str,
    job: str,
    agent: str,
    at: datetime,
    data: dict[str, Any],
    body: bytes | None,
    identical: list[list[str]],
) -> dict[str, Any]:
    asked = decode("asked", data, loads(body) if body else None)
    assert isinstance(asked, Asked)
    places = [(state, "this job" if other == job else f"the job {other}") for other, state in identical[:1]]
    notes = [f"An identical call {_STATES[state]}, in {place}" for state, place in places]
    return vars(asked) | {
        "message": ". ".join([(asked.message or "").rstrip("."), *notes]) if notes else asked.message,
        "identical": [{"job": other, "state": state} for other, state in identical],
        "id": item,
        "job": job,
        "agent": agent,
        "created_at": at,
        "expires_at": None if asked.expires_at is None else datetime.fromtimestamp(asked.expires_at, UTC),
        "candidates": None if asked.candidates is None else [vars(each) for each in asked.candidates],
    }


async def take_announcements(connection: Connection, agent: str) -> list[tuple[str, str]]:
    """Tenant and id of items whose webhook is due. Taking one schedules its retry."""
    return [(row[0], row[1]) for row in await connection.fetch("SELECT * FROM take_announcements($1)", agent)]


async def mark_announced(connection: Connection, item: str, *, delivered: bool) -> None:
    await connection.execute(
        """UPDATE inbox SET announce_at = CASE WHEN NOT $2
               THEN now() + interval '1 second' * least(2 ^ least(announcements - 1, 12), 3600) END
           WHERE id = $1""",
        *(item, delivered),
    )
