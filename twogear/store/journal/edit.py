"""A locked job: reading its state from its chain, and writing its new records."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from twogear.engine.audit import register
from twogear.engine.audit.chain import Link
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job import machine, requests
from twogear.engine.job.budget import Drawn
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import encode
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Remembered, Retried, Started
from twogear.engine.job.state import Ending, JobState
from twogear.engine.job.transitions import JobChange, apply
from twogear.engine.policy.gate import Tenant
from twogear.store import effects, inbox, links
from twogear.store.agents import Versions
from twogear.store.database import Connection
from twogear.store.journal.recall import memories
from twogear.store.switches import Switches

_FOLDED_ON_THE_LOOP = 256 * 2**10
_RESEND_AFTER = timedelta(seconds=2)
# New jobs queue under load. A signal to one that is only waiting its turn makes Temporal run its task twice.
_START_AGAIN_AFTER = timedelta(seconds=8)
_GRACE_SECONDS = 60

# The family's row is locked first, so that a parent and its child never wait for each other.
_LOCK = """
    WITH family AS (SELECT * FROM families WHERE id = (SELECT family FROM jobs WHERE uid = $1) FOR NO KEY UPDATE)
    SELECT jobs.id, agent, records, head, held, status, restored, family::text, ended_at IS NOT NULL AS ended,
        wake_at < now() + interval '1 minute' AS waking, clock_timestamp() AS now,
        ARRAY[steps, tokens, nano_usd, children, reserved_tokens, reserved_nano_usd] AS drawn,
        (SELECT scope FROM tenants) AS scope,
        (SELECT version FROM policies WHERE agent = jobs.agent ORDER BY number DESC LIMIT 1) AS policy_version,
        (SELECT version FROM agents WHERE name = jobs.agent) AS deployed,
        ARRAY(SELECT tool FROM halts WHERE NOT system1) AS halted_tools,
        EXISTS (SELECT FROM halts WHERE system1) AS system1_halted
    FROM jobs LEFT JOIN family ON true WHERE uid = $1 FOR NO KEY UPDATE OF jobs
"""


class JobEnded(Conflict):
    """Only a retry, or a write's late answer, follows a job's end."""


class WorkflowAhead(Exception):
    """The workflow has seen more records than the chain has."""


@dataclass
class Edit:
    """A locked job, and the live controls as they stand until this transaction ends."""

    ref: JobRef
    job: JobChange
    connection: Connection
    versions: Versions
    tenant: Tenant
    policy_version: str
    deployed: str | None
    """The definition that the agent's newest worker started with."""
    switches: Switches
    at: datetime
    head: str
    family: str | None
    drawn: Drawn
    """What the family's row holds of this job."""
    shown: tuple[str, str | None]
    """The status and hold in the job's row."""
    was_ended: bool
    was_restored: bool
    waking: bool
    wake: bool = False
    """Whether to leave a note for the workflow, which does not know of this change."""
    followed: int = field(default=0, repr=False)
    """How many of the new records have had their effect on the job's relatives."""

    async def terms(self) -> Terms:
        definition = await self.versions.definition(self.connection, self.job.state.agent_version)
        return Terms(
            definition, await self.versions.policy(self.connection, self.policy_version), self.tenant
        )


async def lock(
    connection: Connection, versions: Versions, ref: JobRef, cached: JobState | None, *, after_end: bool
) -> Edit:
    row = await connection.fetchrow(_LOCK, ref.uid)
    if row and row["family"] and row["drawn"][0] is None:
        row = await connection.fetchrow(_LOCK, ref.uid)  # It became a parent while this waited for it.
    if row is None:
        raise NotFound("There is no such job.")
    if row["ended"] and not after_end:
        raise JobEnded(f"The job is already {row['status']}.")
    if ref.records > row["records"]:
        raise WorkflowAhead
    state = cached if cached and cached.records <= row["records"] else JobState(ref.tenant, ref.uid)
    if not await catch_up(connection, state, row["records"]):
        state = JobState(ref.tenant, ref.uid, row["records"], id=row["id"], agent=row["agent"])
        state.ending, state.ended, state.erased = Ending(row["status"]), True, True
    if state.provenance.has_much_to_index():
        await asyncio.to_thread(state.provenance.index)  # Or the next verdict would do it on the loop.
    drawn = state.usage.drawn(state.reservation) if row["family"] else Drawn()
    state.usage.elsewhere = Drawn(*row["drawn"]).minus(drawn) if row["family"] else Drawn()
    return Edit(
        JobRef(ref.tenant, ref.uid, row["id"]),
        JobChange(state, row["now"].timestamp()),
        connection,
        versions,
        Tenant(ref.tenant, row["scope"]),
        row["policy_version"],
        row["deployed"],
        Switches(frozenset(row["halted_tools"]), row["system1_halted"]),
        row["now"],
        row["head"],
        row["family"],
        drawn,
        (row["status"], row["held"]),
        row["ended"],
        row["restored"],
        bool(row["waking"]),
    )


async def catch_up(connection: Connection, state: JobState, records: int) -> bool:
    """False if the job's content is erased."""
    while state.records < records and (page := await links.page(connection, state.uid, state.records)):
        if any(link.content_digest and link.content is None for link in page):
            return False
        started = page[0].record() if state.records == 0 else None
        if isinstance(started, Started):
            apply(state, started, page.pop(0).at.timestamp())
            requests.recall(state, await memories(connection, started))
        if sum(len(link.content or b"") for link in page) > _FOLDED_ON_THE_LOOP:
            await asyncio.to_thread(_fold, state, page)
        else:
            _fold(state, page)
    return True


def _fold(state: JobState, page: Iterable[Link]) -> None:
    for link in page:
        apply(state, link.record(), link.at.timestamp())


def overdue_at(state: JobState) -> float | None:
    """A timer lives in the workflow. Should Temporal have lost that, the reconciler wakes the job at this time."""
    deadline = machine.deadline(state)
    return None if deadline is None else deadline + _GRACE_SECONDS


async def write(edit: Edit, *, by_workflow: bool) -> None:
    """Store the new records, and the summaries that follow from them."""
    connection, job, state = edit.connection, edit.job, edit.job.state
    first = state.records - len(job.new_records)
    encoded = [(record.KIND, *encode(record)) for record in job.new_records]
    new = links.seal(state.tenant, state.uid, first, edit.head, edit.at, encoded)
    edit.head = new[-1].hash
    await links.insert(
        connection,
        new,
        list(_listings(edit, new[0].hash)),
        """UPDATE jobs SET records = $14, head = $15, status = $16, held = $17, usage = coalesce($18, usage),
               ended_at = CASE WHEN $19 THEN coalesce(ended_at, $3) END, cancelling = $20, restored = false,
               wake_at = CASE WHEN $21 THEN clock_timestamp() + $24 WHEN NOT $22 THEN wake_at
                   ELSE to_timestamp($23) END
           WHERE uid = $2""",
        *(state.records, edit.head, state.status, state.held),
        None if state.erased else encode(state.usage.summary())[0],
        *(state.ended, state.ending is not None and not state.ended, edit.wake, by_workflow),
        *(overdue_at(state), _RESEND_AFTER if first else _START_AGAIN_AFTER),
    )
    for seq, record in enumerate(job.new_records, first):
        await inbox.project(connection, state, seq, record)
        await effects.project(connection, state, record)
        if isinstance(record, Remembered):
            insert = "INSERT INTO memories (tenant, thread, job, seq) VALUES ($1, $2, $3, $4)"
            await connection.execute(insert, state.tenant, state.thread, state.uid, seq)
    if (
        edit.family
        and not state.erased
        and any(more := state.usage.drawn(state.reservation).minus(edit.drawn))
    ):
        await connection.execute(
            """UPDATE families SET steps = steps + $2, tokens = tokens + $3, nano_usd = nano_usd + $4,
                   children = children + $5, reserved_tokens = reserved_tokens + $6,
                   reserved_nano_usd = reserved_nano_usd + $7
               WHERE id = $1""",
            *(edit.family, *more),
        )


def _listings(edit: Edit, first_hash: str) -> Iterator[register.Entry]:
    """The register lists each job's first and final hash."""
    state, new = edit.job.state, edit.job.new_records
    if len(new) == state.records:
        yield register.JobStarted(uid=state.uid, job=state.id, head=first_hash)
    if any(isinstance(record, Retried) for record in new):
        yield register.JobRetried(uid=state.uid, job=state.id)
    if state.ended:
        yield register.JobEnded(
            uid=state.uid, job=state.id, head=edit.head, records=state.records, status=state.status
        )
