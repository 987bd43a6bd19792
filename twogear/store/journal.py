"""Changing a job: lock it, bring its state up to date, add records, commit."""

import secrets
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from twogear import telemetry
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job import machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.encoding import encode
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Limits, Started
from twogear.engine.job.state import JobState
from twogear.engine.job.transcript import Task
from twogear.engine.job.transitions import JobChange, apply
from twogear.engine.policy.gate import Tenant
from twogear.engine.policy.roles import Principal
from twogear.store import effects, inbox, links, workspace
from twogear.store.agents import Versions
from twogear.store.database import Connection, Database
from twogear.store.switches import Switches

_CACHED_STATES = 1000

_LOCK = """
    SELECT records, head, held, status, ended_at IS NOT NULL AS ended, wake_at IS NOT NULL AS waking,
        clock_timestamp() AS now,
        (SELECT scope FROM tenants) AS scope,
        (SELECT version FROM policies WHERE agent = jobs.agent ORDER BY number DESC LIMIT 1) AS policy_version,
        ARRAY(SELECT tool FROM halts WHERE NOT system1) AS halted_tools,
        EXISTS (SELECT FROM halts WHERE system1) AS system1_halted
    FROM jobs WHERE uid = $1 FOR NO KEY UPDATE
"""


class JobEnded(Conflict):
    """Nothing follows a job's final record."""


@dataclass
class Edit:
    """A locked job, and the live controls as they stand until this transaction ends."""

    ref: JobRef
    job: JobChange
    connection: Connection
    tenant: Tenant
    policy_version: str
    switches: Switches
    wake: bool
    """Whether to leave a note for the workflow, which does not know of this change."""
    versions: Versions

    async def terms(self) -> Terms:
        definition = await self.versions.definition(self.connection, self.job.state.agent_version)
        return Terms(
            definition, await self.versions.policy(self.connection, self.policy_version), self.tenant
        )


@dataclass
class Start:
    """A job whose first record is yet to be written."""

    connection: Connection
    at: datetime
    goal: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    task: Task = field(default_factory=Task)
    limits: Limits = field(default_factory=Limits)


class Journal:
    def __init__(self, database: Database) -> None:
        self.database, self.versions = database, Versions()
        self._states: OrderedDict[JobRef, JobState] = OrderedDict()

    async def start(
        self, who: Principal, job_id: str, agent: str, goal: str, context: dict[str, Any]
    ) -> JobRef | None:
        """Store a new job. None if this id is taken: the same id is the same job."""
        ref = JobRef(who.tenant, str(uuid.uuid4()), job_id)
        async with self.starting(who, ref, job_id, agent, None) as start:
            if start is None:
                return None
            start.goal, start.context = goal, context
        return ref

    @asynccontextmanager
    async def starting(
        self, who: Principal, ref: JobRef, job_id: str, agent: str, conversation: str | None
    ) -> AsyncIterator[Start | None]:
        """Store a new job, as the block fills it in. None if the id is taken, or the conversation has an open job."""
        async with self.database.transaction(who.tenant) as connection:
            if conversation:
                await workspace.lock(connection, conversation)
            row = await connection.fetchrow(
                """INSERT INTO jobs (uid, tenant, id, agent, conversation) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT DO NOTHING RETURNING head, created_at""",
                *(ref.uid, ref.tenant, job_id, agent, conversation),
            )
            if row is None:
                yield None
                return
            yield (start := Start(connection, row["created_at"]))
            job = JobChange(JobState(ref.tenant, ref.uid), start.at.timestamp())
            job.add(
                Started(
                    job=job_id,
                    agent=agent,
                    by=who.name,
                    conversation=conversation,
                    limits=start.limits,
                    goal=start.goal,
                    context=start.context,
                    salt=secrets.token_hex(16),
                    task=start.task,
                )
            )
            await self.write(connection, job, row["head"], start.at, wake=True)
        telemetry.committed(job)

    @asynccontextmanager
    async def edit(self, ref: JobRef, *, by_workflow: bool) -> AsyncIterator[Edit]:
        """A change that the workflow did not make leaves a note to wake it."""
        async with self.database.transaction(ref.tenant, "under_controls") as connection:
            row = await connection.fetchrow(_LOCK, ref.uid)
            if row is None:
                raise NotFound("There is no such job.")
            if row["ended"]:
                raise JobEnded(f"The job is already {row['status']}.")
            # Out of the cache while it changes: it goes back only once the change has committed.
            state = self._states.pop(ref, None)
            if state is None or state.records > row["records"]:
                state = JobState(ref.tenant, ref.uid)
            if state.records < row["records"]:
                await _catch_up(connection, state)
            job = JobChange(state, row["now"].timestamp())
            switches = Switches(frozenset(row["halted_tools"]), row["system1_halted"])
            machine.expire(job)
            tenant = Tenant(ref.tenant, row["scope"])
            edit = Edit(
                ref, job, connection, tenant, row["policy_version"], switches, not by_workflow, self.versions
            )
            yield edit
            if job.new_records:
                await self.write(connection, job, row["head"], row["now"], wake=edit.wake)
            elif by_workflow and row["waking"] and (job.found_held or not state.held):
                awake = "UPDATE jobs SET wake_at = NULL, status = $2, held = $3 WHERE uid = $1"
                await connection.execute(awake, ref.uid, state.status, state.held)
        if job.new_records:
            telemetry.committed(job)
        if not state.ended:
            self._states[ref] = state
            if len(self._states) > _CACHED_STATES:
                self._states.popitem(last=False)

    async def write(
        self, connection: Connection, job: JobChange, head: str, now: datetime, *, wake: bool
    ) -> None:
        state = job.state
        first = state.records - len(job.new_records)
        new = links.seal(
            state.tenant,
            state.uid,
            first,
            head,
            now,
            [(record.KIND, *encode(record)) for record in job.new_records],
        )
        head = new[-1].hash
        await links.insert(
            connection,
            new,
            """UPDATE jobs SET records = $12, head = $13, status = $14, held = $15, usage = $16, ended_at = $17,
                   wake_at = CASE WHEN $18 THEN clock_timestamp() + interval '2 seconds' END
               WHERE uid = $2""",
            *(
                state.records,
                head,
                state.status,
                state.held,
                encode(state.usage.summary())[0],
                now if state.ended else None,
                wake,
            ),
        )
        for seq, record in enumerate(job.new_records, first):
            await inbox.project(connection, state, seq, record)
            await effects.project(connection, state, record)
        listing = {"uid": state.uid, "job": state.id, "head": head}
        if first == 0:
            await links.enter(connection, "job_started", listing)
        elif state.ended:
            await links.enter(
                connection, "job_ended", listing | {"records": state.records, "status": state.status}
            )


async def _catch_up(connection: Connection, state: JobState) -> None:
    async for link in links.read(connection, state.uid, state.records):
        apply(state, link.record(), link.at.timestamp())
