"""A tenant's labels, and the random sample of System 1's calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import asyncpg

from twogear.engine.audit import feedback
from twogear.engine.audit.feedback import Observation
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job import decisions
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Kind, Record
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import apply
from twogear.engine.policy.roles import Principal
from twogear.schemas.system1 import AgentState
from twogear.store import links
from twogear.store.database import Connection

RECENT_JOBS = 2000
_RECENT_LABELS = 2000
# One endless job must not crowd the others out, nor one huge request fill the memory.
_RECORDS_OF_A_JOB = 200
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
        *([job["uid"] for job in found], _RECORDS_OF_A_JOB, feedback.KINDS_READ),
    )
    by_job = {
        uid: feedback.observe((row[1], row[2], row[3]) for row in rows)
        for uid, rows in groupby(records, key=lambda row: row[0])
    }
    return [
        Observed(job["id"], job["uid"], job["number"], json.loads(job["start"] or "{}").get("goal"), each)
        for job in sorted(found, key=lambda job: job["number"])
        for each in by_job.get(job["uid"], ())
    ]


async def labelled(connection: Connection, agent: str) -> list[tuple[str | None, dict[str, Any]]]:
    """The newest labels that a model's answer can be held against: each one's tool, and its decision's data."""
    rows = await connection.fetch(
        """SELECT tool, data
           FROM (SELECT job, seq, tool FROM labels WHERE agent = $1 ORDER BY labelled_at DESC LIMIT $2) label
           JOIN audit ON (audit.chain, audit.seq) = (label.job, label.seq)
           WHERE data ? 'candidates' ORDER BY at DESC""",
        *(agent, _RECENT_LABELS),
    )
    return [(tool, data) for tool, data in rows]


async def given_to_system1(
    connection: Connection, ref: JobRef, seq: int | None
) -> tuple[str, int, AgentState]:
    """The agent, the position and the input of a job's decision; with no `seq`, of its first."""
    state = JobState(ref.tenant, ref.uid)
    async for link in links.read(connection, ref.uid):
        if link.content is None and link.content_digest:
            raise Conflict("This job's content is erased, so there is nothing to label. Choose another.")
        if seq in (None, link.seq) and feedback.chooses_a_tool(link.kind, link.data):
            return state.agent, link.seq, decisions.agent_state(state)
        if link.seq == seq:
            break
        apply(
            state,
            Record(cast(Kind, link.kind), link.data, json.loads(link.content or "{}")),
            link.at.timestamp(),
        )
    raise NotFound(
        "System 1 chose no tool at that place in the job. `twogear review --list` shows decisions."
    )


# Enough to show a bound of 1%, and few enough that old labels do not hide a new fault for long.
_RECENT_SAMPLES = 300


@dataclass(frozen=True)
class StoredLabel:
    number: int
    """It stays the same when the label is corrected."""
    decision: str
    row: dict[str, Any]
    labelled_by: str


@dataclass(frozen=True)
class Sampled:
    tool: str
    right: bool | None
    """None until it is labelled."""


async def save(
    connection: Connection, who: Principal, agent: str, decision: tuple[str, int], row: dict[str, Any]
) -> None:
    try:
        await connection.execute(
            """INSERT INTO labels (tenant, agent, job, seq, tool, example, labelled_by)
               VALUES ($1, $2, $3, $4, $5, $6, $7)
               ON CONFLICT (job, seq) DO UPDATE SET tool = $5, example = $6, labelled_by = $7, labelled_at = DEFAULT""",
            *(who.tenant, agent, *decision, row["tool"], json.dumps(row).encode(), who.name),
        )
    except asyncpg.ForeignKeyViolationError:
        raise Conflict("This job's content has just been erased, so there is nothing to label.") from None


async def of_agent(connection: Connection, agent: str) -> list[StoredLabel]:
    """In the order in which they were last given."""
    rows = await connection.fetch(
        """SELECT labels.number, jobs.id || ':' || seq, example, labelled_by
           FROM labels JOIN jobs ON uid = job WHERE labels.agent = $1 ORDER BY labelled_at""",
        agent,
    )
    return [StoredLabel(number, decision, json.loads(example), by) for number, decision, example, by in rows]


async def tools_given(connection: Connection, agent: str) -> dict[tuple[str, int], str | None]:
    rows = await connection.fetch("SELECT job::text, seq, tool FROM labels WHERE agent = $1", agent)
    return {(job, seq): tool for job, seq, tool in rows}


async def count(connection: Connection, agent: str) -> int:
    return int(await connection.fetchval("SELECT count(*) FROM labels WHERE agent = $1", agent))


async def drawn(connection: Connection, jobs: Sequence[str]) -> list[tuple[str, int]]:
    """Those decisions of these jobs that are in the sample, in the order of their drawing."""
    query = "SELECT job::text, seq FROM samples WHERE job = ANY($1::uuid[]) ORDER BY number"
    return [(job, seq) for job, seq in await connection.fetch(query, jobs)]


async def draw(connection: Connection, agent: str, chosen: Sequence[Observed]) -> None:
    await connection.executemany(
        """INSERT INTO samples (tenant, agent, job, seq, model_version, tool)
           SELECT tenant, $1, chain, $3, $4, $5 FROM content WHERE (chain, seq) = ($2, 0) ON CONFLICT DO NOTHING""",
        [(agent, *each.key, each.decision.model_version, each.decision.route) for each in chosen],
    )


async def sampled(connection: Connection, agent: str, version: str) -> list[Sampled]:
    rows = await connection.fetch(
        """SELECT samples.tool, CASE WHEN labels.job IS NOT NULL THEN samples.tool IS NOT DISTINCT FROM labels.tool END
           FROM samples LEFT JOIN labels USING (job, seq)
           WHERE samples.agent = $1 AND model_version = $2 ORDER BY samples.number DESC LIMIT $3""",
        *(agent, version, _RECENT_SAMPLES),
    )
    return [Sampled(*row) for row in rows]
