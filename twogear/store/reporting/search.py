"""Finding jobs for a person. Each search reads a bounded stretch of them, so it needs no copy of their text."""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from twogear.engine.audit.chain import Link
from twogear.engine.audit.verification import Heading, Verifier
from twogear.engine.canonical import loads
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import Unreadable
from twogear.engine.job.state import JobState
from twogear.schemas.api import Job
from twogear.store import jobs, links
from twogear.store.database import Connection
from twogear.store.journal.edit import catch_up
from twogear.store.reporting.calls import Parameters

SEARCHED_AT_ONCE = 20_000
_SEARCHED_BYTES = 4096
_NO_BOUND = 2**63 - 1
# A job's first content, from just inside its goal. The context follows. In a conversation, the history is before it.
_START = f"""(
    SELECT substr(body, CASE WHEN substr(body, 2, 6) = '"goal"' THEN 2 ELSE position('"goal":"' IN body) END + 8,
        {_SEARCHED_BYTES})
    FROM content WHERE (chain, seq) = (uid, 0))"""
_CALLS = f"""(
    SELECT string_agg(convert_to(concat_ws(' ', tool, array_to_string(approved_by, ' ')), 'UTF8') || coalesce(
        (SELECT substr(body, 8, {_SEARCHED_BYTES}) FROM content WHERE (chain, seq) = (job, calls.seq)), ''), ' ')
    FROM calls WHERE job = uid)"""
# The call or playbook that a job was started for. Its goal holds none of the arguments.
_FIRST_CALL = f"""(
    SELECT substr(body, 1, {_SEARCHED_BYTES}) FROM audit JOIN content USING (chain, seq)
    WHERE chain = uid AND seq IN (2, 3) AND kind = 'decision' AND data ? 'final' LIMIT 1)"""
_DECIDERS = "(SELECT convert_to(string_agg(decided_by, ' '), 'UTF8') FROM inbox WHERE job = uid)"
_NOT_THE_USERS = (
    r'"context":|"salt":"[0-9a-f]*"|"origin":\{[^}]*\}|"message":"[^"]*"\}|"calls":|"(id|tool|args)":'
)
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u.{4})*')


@dataclass(frozen=True)
class Search:
    words: str = ""
    """Each must be in the job's id, request, context or calls, or name who decided in it, in any letter case."""
    status: str | None = None
    agent: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    """The first moment that is left out."""
    parent: str | None = None
    session: str | None = None


@dataclass(frozen=True)
class Found:
    jobs: list[dict[str, Any]]
    before: int | None
    """Where the search goes on. None if there is nothing older."""
    searched_to: datetime | None = None
    """Set if the stretch ended before the page was full."""


def _pattern(word: str) -> str:
    """Matches the word in the output of `encode`, which takes any bytes and writes all but ASCII in octal."""

    def as_stored(character: str) -> str:
        stored = json.dumps(character, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
        return "".join(
            rf"\\{byte:o}" if byte > 127 else r"\\\\" if byte == ord("\\") else re.escape(chr(byte))
            for byte in stored
        )

    def in_any_case(character: str) -> str:
        cases = sorted({character, character.lower(), character.upper()})
        return as_stored(character) if character.isascii() else f"(?:{'|'.join(map(as_stored, cases))})"

    return "".join(map(in_any_case, word))


async def _rows(connection: Connection, source: str, *values: Any) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        f"""SELECT id, number, agent, status, held, usage, head, created_at, ended_at, session,
                (SELECT id FROM jobs WHERE uid = found.parent) AS parent, {_START} AS start, {_FIRST_CALL} AS first
            FROM ({source}) found ORDER BY number DESC""",
        *values,
    )
    return [dict(row) | {"goal": _goal(row["start"]), "inputs": _inputs(row["first"])} for row in rows]


def _inputs(first_call: bytes | None) -> dict[str, Any]:
    try:
        return dict(loads(first_call or "{}")["calls"][0]["args"])
    except (ValueError, LookupError, TypeError):
        return {}  # There is none, or it was cut.


def _goal(start: bytes | None) -> str | None:
    """`start` may be cut anywhere."""
    found = start and _WHOLE_CHARACTERS.match(start.decode(errors="ignore"))
    return json.loads(f'"{found[0]}"', strict=False) if found else None


async def named(connection: Connection, *ids: str) -> list[dict[str, Any]]:
    """The jobs with just these ids, however old they are."""
    return await _rows(connection, "SELECT * FROM jobs WHERE id = ANY ($1)", ids)


async def children(
    connection: Connection, uid: str, limit: int
) -> tuple[dict[str, int], list[dict[str, Any]]]:
    """How many children stand how, and the first of them: those that need someone come first."""
    counts = await connection.fetch(
        "SELECT coalesce(held, status), count(*) FROM jobs WHERE parent = $1 GROUP BY 1 ORDER BY 1", uid
    )
    first = await connection.fetch(
        """SELECT id, status, held FROM jobs WHERE parent = $1
           ORDER BY CASE WHEN coalesce(held, status) IN ('completed', 'cancelled') THEN 2
               WHEN coalesce(held, status) IN ('running', 'timer', 'event') THEN 1 ELSE 0 END, number
           LIMIT $2""",
        *(uid, limit),
    )
    return {row[0]: row[1] for row in counts}, list(map(dict, first))


async def search(connection: Connection, wanted: Search, before: int | None, limit: int) -> Found:
    """Newest first."""
    bound = Parameters()
    chosen = f"SELECT * FROM jobs WHERE number < {bound(before or _NO_BOUND)}"
    if wanted.status == "held":
        chosen += " AND status = 'waiting' AND held IS NOT NULL"
    elif wanted.status:
        chosen += f" AND status = {bound(wanted.status)}"
    chosen += f" AND agent = {bound(wanted.agent)}" if wanted.agent else ""
    chosen += f" AND created_at >= {bound(wanted.since)}" if wanted.since else ""
    chosen += f" AND created_at < {bound(wanted.until)}" if wanted.until else ""
    chosen += f" AND session = {bound(wanted.session)}" if wanted.session else ""
    if wanted.parent:
        chosen += f" AND parent = (SELECT uid FROM jobs WHERE id = {bound(wanted.parent)})"
    chosen += " ORDER BY number DESC"
    source, filters = chosen, len(bound)
    if patterns := [_pattern(word) for word in wanted.words.split()]:
        every = bound(patterns)
        # The second test is the exact one. The first spares most rows its cost.
        source = f"""
            SELECT * FROM (
                SELECT *, encode(convert_to(id, 'UTF8'), 'escape') AS name,
                    concat_ws(' ', encode({_START}, 'escape'), encode({_CALLS}, 'escape'),
                        encode({_FIRST_CALL}, 'escape'), encode({_DECIDERS}, 'escape')) AS text
                FROM ({chosen} LIMIT {SEARCHED_AT_ONCE}) stretch ORDER BY number DESC OFFSET 0) texts
            WHERE CASE WHEN (name || ' ' || text) COLLATE "C" ~* ALL ({every}) THEN
                (name || ' ' || regexp_replace(text, {bound(_NOT_THE_USERS)}, '', 'g')) COLLATE "C" ~* ALL ({every}) END
            ORDER BY number DESC"""
    found = await _rows(connection, f"{source} LIMIT {limit + 1:d}", *bound)
    if len(found) > limit:
        return Found(found[:limit], found[limit - 1]["number"])
    last = f"{chosen} OFFSET {SEARCHED_AT_ONCE - 1} LIMIT 1"
    if patterns and (end := await connection.fetchrow(last, *bound[:filters])):
        return Found(found, end["number"], end["created_at"])
    return Found(found, None)


async def verify_job(connection: Connection, uid: str) -> None:
    """Check a job's chain against the register's records of it. Raises `Broken`."""
    verifier = Verifier()
    columns = "tenant, chain::text, seq, at, kind, data, content_digest, previous, hash"
    for row in await connection.fetch(f"SELECT {columns} FROM listings_of($1) ORDER BY seq", uid):
        verifier.feed_listing(Link(*row))
    query = "SELECT tenant, uid::text, id, status, records, head, agent, usage FROM jobs WHERE uid = $1"
    verifier.feed(Heading(*(await connection.fetch(query, uid))[0]))
    async for link in links.read(connection, uid):
        verifier.feed(link)
    verifier.finish()


async def state_of(connection: Connection, ref: JobRef) -> JobState | None:
    """Read with no lock, so only for showing. None if the job is erased, or comes from a newer release."""
    state, (_, records) = JobState(ref.tenant, ref.uid), await jobs.progress(connection, ref)
    try:
        return state if await catch_up(connection, state, records) else None
    except Unreadable:
        return None


async def turning_point(connection: Connection, uid: str) -> int:
    """The record at which a job last began or ceased to wait, ended or was retried."""
    seq = await connection.fetchval(
        """SELECT seq FROM audit WHERE chain = $1 AND kind IN ('wait_begun', 'wait_ended', 'ended', 'retried')
           ORDER BY seq DESC LIMIT 1""",
        uid,
    )
    return int(seq or 0)


async def pinned_version(connection: Connection, uid: str) -> str | None:
    """The definition that a job runs under."""
    version: str | None = await connection.fetchval(
        "SELECT data ->> 'agent_version' FROM audit WHERE chain = $1 AND kind = 'pinned' ORDER BY seq DESC LIMIT 1",
        uid,
    )
    return version


async def turn_before(connection: Connection, ref: JobRef) -> Job | None:
    """The job before this one in its conversation."""
    uid = await connection.fetchval(
        """SELECT earlier.uid::text FROM jobs JOIN jobs earlier USING (conversation)
           WHERE jobs.uid = $1 AND earlier.number < jobs.number ORDER BY earlier.number DESC LIMIT 1""",
        ref.uid,
    )
    return Job(**await jobs.view(connection, JobRef(ref.tenant, uid))) if uid else None
