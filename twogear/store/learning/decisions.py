"""System 1's recent decisions, as the audit has them, and who is reviewing which."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from twogear.engine.audit import feedback
from twogear.engine.audit.chain import Link
from twogear.engine.audit.feedback import Observation
from twogear.engine.canonical import loads
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job import decisions
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import Unreadable, decode
from twogear.engine.job.records import Decided
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import apply
from twogear.engine.rollout import Draw
from twogear.schemas.system1 import AgentState
from twogear.store import links
from twogear.store.database import Connection
from twogear.store.learning.unmatched import DECLINED

RECENT_JOBS = 2000
_LEASE_MINUTES = 10
# One endless job must not crowd the others out, nor one huge request fill the memory.
RECORDS_OF_A_JOB = 200
_LARGEST_START = 32 * 2**10


@dataclass(frozen=True)
class Observed:
    job: str
    uid: str
    number: int
    goal: str | None
    """None if it is erased, too large to learn from, or was not asked for."""
    decision: Observation

    @property
    def id(self) -> str:
        return f"{self.job}:{self.decision.seq}"

    @property
    def key(self) -> tuple[str, int]:
        return self.uid, self.decision.seq


async def observed(
    connection: Connection,
    agent: str,
    *,
    jobs: int = RECENT_JOBS,
    first_job: int | None = None,
    goals: bool = True,
) -> list[Observed]:
    """Oldest first: of the newest jobs, or of those from the number `first_job` on."""
    found = await connection.fetch(
        f"""SELECT uid::text, id, number,
                (SELECT body FROM content WHERE (chain, seq) = (uid, 0) AND octet_length(body) <= $4) AS start
            FROM jobs WHERE agent = $1 AND number >= $2
            ORDER BY number {"DESC" if first_job is None else ""} LIMIT $3""",
        *(agent, first_job or 0, jobs, _LARGEST_START if goals else 0),
    )
    records = await connection.fetch(
        """SELECT chain::text, seq, kind, data FROM audit
           WHERE chain = ANY($1::uuid[]) AND seq < $2 AND kind = ANY($3) ORDER BY chain, seq""",
        *([job["uid"] for job in found], RECORDS_OF_A_JOB, feedback.KINDS_READ),
    )
    by_job = await asyncio.to_thread(_observations, records)
    return [
        Observed(job["id"], job["uid"], job["number"], loads(job["start"] or "{}").get("goal"), each)
        for job in sorted(found, key=lambda job: job["number"])
        for each in by_job.get(job["uid"], ())
    ]


def _observations(records: Sequence[Any]) -> dict[str, list[Observation]]:
    by_job = {}
    for uid, rows in groupby(records, key=lambda row: row[0]):
        with suppress(Unreadable):  # A newer release wrote it, or `audit verify` will report it.
            by_job[uid] = feedback.observe((seq, decode(kind, data, None)) for _, seq, kind, data in rows)
    return by_job


@dataclass(frozen=True)
class Asked:
    """What System 1 was given at one place in a job."""

    agent: str
    seq: int
    state: AgentState
    sampled: Draw | None
    first: bool


async def asked(connection: Connection, ref: JobRef, seq: int | None) -> Asked:
    """With no `seq`, the job's first decision."""
    state, first = JobState(ref.tenant, ref.uid), True
    async for link in links.read(connection, ref.uid):
        if link.content is None and link.content_digest:
            raise Conflict("This job's content is erased, so there is nothing to label. Choose another.")
        if isinstance(record := link.record(), Decided) and feedback.chooses_a_tool(record):
            if seq in (None, link.seq):
                return Asked(state.agent, link.seq, decisions.agent_state(state), record.sampled, first)
            first = False
        if link.seq == seq:
            break
        apply(state, record, link.at.timestamp())
    raise NotFound("System 1 chose no tool at that place in the job. A review lists the decisions.")


async def opening(connection: Connection, uid: str) -> list[Link]:
    """A job's first records, as many as are learned from."""
    return [link for link in await links.page(connection, uid, 0) if link.seq < RECORDS_OF_A_JOB]


@dataclass(frozen=True)
class Ended:
    uid: str
    completed: bool
    planned: bool
    """Whether the planner decided anything, so that there may be a lesson."""


async def take_ended(connection: Connection, agent: str, limit: int) -> list[Ended]:
    """Marks ended jobs as learned from."""
    rows = await connection.fetch(
        f"""WITH due AS (
               SELECT uid AS job FROM jobs WHERE agent = $1 AND unlearned AND ended_at IS NOT NULL
               ORDER BY number LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED
           ), taken AS (
               UPDATE jobs SET unlearned = false,
                   fit = CASE WHEN asked IS NOT TRUE THEN NULL WHEN judged OR status = 'completed' THEN 'tool'
                       WHEN {DECLINED} THEN 'no_tool' ELSE 'unknown' END
               FROM due, LATERAL (
                   SELECT bool_or(data->>'source' = 'system1' AND data->>'output' IN ('calls', 'escalate')
                                  AND data->>'screening' IS NULL) AS asked,
                       bool_or(data->>'source' = 'system2') AS planned
                   FROM audit WHERE chain = job AND seq < $3 AND kind = 'decision') decided, LATERAL (
                   SELECT EXISTS (SELECT FROM audit WHERE chain = job AND seq < $3 AND kind = 'verdict') AS judged) gate
               WHERE uid = job RETURNING uid, status, number, planned)
           SELECT uid::text, status = 'completed', planned IS TRUE FROM taken ORDER BY number""",
        *(agent, limit, RECORDS_OF_A_JOB),
    )
    return [Ended(*row) for row in rows]


async def drawn(connection: Connection, jobs: Sequence[str]) -> list[tuple[str, int]]:
    """Those decisions of these jobs that a review drew for a check, in the order of their drawing."""
    query = "SELECT job::text, seq FROM samples WHERE job = ANY($1::uuid[]) ORDER BY number"
    return [(job, seq) for job, seq in await connection.fetch(query, jobs)]


async def draw(connection: Connection, agent: str, chosen: Sequence[Observed]) -> None:
    await connection.executemany(
        """WITH labelled AS (UPDATE labels SET draw = 'check' WHERE (job, seq) = ($2, $3) AND draw IS NULL)
           INSERT INTO samples (tenant, agent, job, seq, model_version, tool)
           SELECT tenant, $1, chain, $3, $4, $5 FROM content WHERE (chain, seq) = ($2, 0) ON CONFLICT DO NOTHING""",
        [(agent, *each.key, each.decision.record.model_version, each.decision.route) for each in chosen],
    )


async def leased_to_others(connection: Connection, reviewer: str) -> set[tuple[str, int]]:
    await connection.execute("DELETE FROM review_leases WHERE until < now() OR reviewer = $1", reviewer)
    return {(job, seq) for job, seq in await connection.fetch("SELECT job::text, seq FROM review_leases")}


async def lease(connection: Connection, reviewer: str, chosen: Sequence[Observed]) -> None:
    await connection.executemany(
        """INSERT INTO review_leases
           VALUES (current_setting('twogear.tenant'), $1, $2, $3, now() + make_interval(mins => $4))
           ON CONFLICT DO NOTHING""",
        [(*each.key, reviewer, _LEASE_MINUTES) for each in chosen],
    )
