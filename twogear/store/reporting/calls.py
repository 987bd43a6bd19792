"""The auditor's question: which calls were made, by whose decision and approval, and what came of them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from twogear.engine.canonical import loads
from twogear.engine.errors import NotFound
from twogear.schemas.insights import CallRecord
from twogear.store.database import Connection
from twogear.store.sign_ins import PERSON_PREFIX


@dataclass(frozen=True)
class Filter:
    tool: str | None = None
    approved_by: str | None = None
    """A key's name, or a person's with or without its prefix."""
    source: str | None = None
    outcome: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    """The first moment that is left out."""


class Parameters(list[Any]):
    """The values of a query that is put together from parts."""

    def __call__(self, value: Any) -> str:
        self.append(value)
        return f"${len(self)}"


Position = tuple[datetime, str, int]


async def position(connection: Connection, job_id: str, seq: int) -> Position:
    """Where the call with this record stands in the list, or stood before it was judged again."""
    row = await connection.fetchrow(
        """SELECT at, uid::text, (data ->> 'step')::int FROM jobs JOIN audit ON chain = uid
           WHERE id = $1 AND seq = $2 AND kind = 'verdict'""",
        *(job_id, seq),
    )
    if row is None:
        raise NotFound("This page of calls does not exist. Start again from the newest.")
    return row[0], row[1], row[2]


async def newest(
    connection: Connection, wanted: Filter, before: Position | None, limit: int, largest_content: int = 2**30
) -> list[CallRecord]:
    bound, order = Parameters(), "approvers" if wanted.approved_by else "calls"
    place = f"{order}.at, {order}.job, {order}.step"
    tests = [
        f"{name} = {bound(value)}"
        for name in ("tool", "source", "outcome")
        if (value := getattr(wanted, name))
    ]
    if wanted.outcome not in (None, "ok"):
        tests.append("outcome <> 'ok'")  # Spelled out, so that the partial index serves.
    if wanted.since:
        tests.append(f"{order}.at >= {bound(wanted.since)}")
    if wanted.until:
        tests.append(f"{order}.at < {bound(wanted.until)}")
    if before:
        tests.append(f"({place}) < ({', '.join(map(bound, before))})")
    page = f"{' AND '.join(tests) or 'true'} ORDER BY {place.replace(',', ' DESC,')} DESC LIMIT {limit:d}"
    chosen = f"SELECT * FROM calls WHERE {page}"
    if name := wanted.approved_by:
        chosen = " UNION ".join(
            f"(SELECT calls.* FROM approvers JOIN calls USING (job, step) WHERE name = {bound(each)} AND {page})"
            for each in (name, PERSON_PREFIX + name)
        )
    body = f"SELECT body FROM content WHERE octet_length(body) <= {bound(largest_content)} AND chain = job"
    rows = await connection.fetch(
        f"""SELECT (SELECT id FROM jobs WHERE uid = job) AS job, seq, tool, source, approved_by, outcome, at,
                ({body} AND seq = chosen.seq) AS judged, ({body} AND seq = shown_seq) AS shown
            FROM ({chosen}) chosen ORDER BY at DESC, chosen.job DESC, step DESC LIMIT {limit:d}""",
        *bound,
    )
    return [
        CallRecord(
            **row, args=_field(row["judged"], "args", dict), summary=_field(row["shown"], "summary", str)
        )
        for row in rows
    ]


def _field(body: bytes | None, name: str, kind: type) -> Any:
    try:
        return value if isinstance(value := loads(body or "{}")[name], kind) else None
    except (ValueError, LookupError, TypeError):
        return None  # Erased, or damaged. Verification tells which.


async def outcome(connection: Connection, uid: str, step: int) -> str | None:
    found: str | None = await connection.fetchval(
        "SELECT outcome FROM calls WHERE (job, step) = ($1, $2)", uid, step
    )
    return found


async def tools(connection: Connection, table: Literal["calls", "waiting_items"]) -> list[str]:
    """Every tool in the table, with one look into its index for each."""
    rows = await connection.fetch(
        f"""WITH RECURSIVE seen (name) AS (
                SELECT min(tool) FROM {table}
                UNION ALL
                SELECT (SELECT min(tool) FROM {table} WHERE tool > name) FROM seen WHERE name IS NOT NULL)
            SELECT name FROM seen WHERE name IS NOT NULL"""
    )
    return [row[0] for row in rows]
