"""Reading System 1's decisions, with what came of them, from a tenant's audit."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

from twogear.engine import decisions, feedback
from twogear.engine.commands import JobRef
from twogear.engine.contracts import AgentState
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.feedback import Observation
from twogear.engine.records import Kind, Record
from twogear.engine.state import JobState
from twogear.engine.transitions import apply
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
