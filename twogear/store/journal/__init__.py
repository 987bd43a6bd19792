"""Changing a job: lock it, bring its state up to date, add records, commit."""

import asyncio
import secrets
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from twogear import telemetry
from twogear.engine.errors import Conflict, NotFound
from twogear.engine.job import machine, requests, steps
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Limits, ProposedCall, Restored, Started
from twogear.engine.job.state import JobState
from twogear.engine.job.transcript import Message, Task
from twogear.engine.policy.roles import Principal
from twogear.store import workspace
from twogear.store.agents import Versions
from twogear.store.database import Connection, Database
from twogear.store.journal import family
from twogear.store.journal.edit import (
    Edit,
    JobEnded,
    WorkflowAhead,
    catch_up,
    lock,
    overdue_at,
    write,
)
from twogear.store.journal.recall import memories
from twogear.store.operations import schedules

__all__ = ["Edit", "JobEnded", "Journal", "Start", "WorkflowAhead", "memories"]

_CACHED_STATES = 1000

Wake = Callable[[str, JobRef, str, bool], Awaitable[None]]
"""Signals a job's workflow, given the agent, the job, the cause, and whether the job has ended."""


@dataclass
class Start:
    """A job whose first record is yet to be written."""

    connection: Connection
    at: datetime = field(init=False)
    """Afterwards: the time of its first record."""
    goal: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    task: Task = field(default_factory=Task)
    limits: Limits = field(default_factory=Limits)
    playbook: tuple[str, dict[str, Any]] | None = None
    """Its name and inputs, to begin with no routing."""
    call: tuple[str, dict[str, Any]] | None = None
    """An outside agent's tool and arguments."""
    ended: bool = False
    """Afterwards: whether the gate has ended the job already."""


class Journal:
    def __init__(self, database: Database, wake: Wake | None = None) -> None:
        """Without `wake`, a job that another job has changed waits for the reconciler's signal."""
        self.database, self.versions, self._wake = database, Versions(), wake
        self._states: OrderedDict[JobRef, JobState] = OrderedDict()

    @asynccontextmanager
    async def starting(
        self,
        who: Principal,
        ref: JobRef,
        job_id: str,
        agent: str,
        conversation: str | None,
        *,
        session: uuid.UUID | str | None = None,
        session_name: str | None = None,
    ) -> AsyncIterator[Start | None]:
        """Store a new job, as the block fills it in. None if the id is taken, or the conversation has an open job."""
        session = str(session) if session else None
        async with self._transaction(ref.tenant) as (connection, open_job):
            if conversation:
                await workspace.lock(connection, conversation)
            if session:
                await family.found(connection, ref.tenant, session)
            is_new = await connection.fetchval(
                """INSERT INTO jobs (uid, tenant, id, agent, conversation, family, session)
                   VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING RETURNING true""",
                *(ref.uid, ref.tenant, job_id, agent, conversation, session, session_name),
            )
            if not is_new:
                yield None
                return
            yield (start := Start(connection))
            edit = await open_job(ref)
            started = Started(
                job=job_id,
                agent=agent,
                by=who.name,
                local=who.local,
                conversation=conversation,
                session=session,
                limits=start.limits,
                goal=start.goal,
                context=start.context,
                salt=secrets.token_hex(16),
                task=start.task,
            )
            await _begin(edit, start, started)
            start.at, start.ended = edit.at, edit.job.state.ended
            edit.wake = not start.ended

    @asynccontextmanager
    async def edit(self, ref: JobRef, *, by_workflow: bool, after_end: bool = False) -> AsyncIterator[Edit]:
        """A change that the workflow did not make leaves a note to wake it."""
        async with self._transaction(ref.tenant, by_workflow=by_workflow) as (_, open_job):
            edit = await open_job(ref, after_end)
            edit.wake = not by_workflow
            yield edit

    async def retry(self, ref: JobRef, budget: Mapping[str, Any], *, by: str) -> None:
        async with self.edit(ref, by_workflow=False, after_end=True) as edit:
            if other := await _successor(edit):
                raise Conflict(
                    f"Its conversation has gone on, with {other}. Send a new message there instead."
                )
            requests.retry(edit.job, budget, by=by)
            if await schedules.clash(edit.connection, ref.uid):
                raise Conflict(
                    "Another job of its schedule is open, and two never run at once. "
                    "Retry it once that has ended, or cancel that one."
                )

    async def cancel(self, ref: JobRef, *, by: str) -> Edit:
        async with self.edit(ref, by_workflow=False, after_end=True) as edit:
            if not (edit.was_ended and await _successor(edit)):
                requests.cancel(edit.job, "cancelled", by=by)
        return edit

    @asynccontextmanager
    async def _transaction(
        self, tenant: str, *, by_workflow: bool = False
    ) -> AsyncIterator[tuple[Connection, Callable[..., Awaitable[Edit]]]]:
        """Commits the records of the first job that is opened, and of each relative that they touch."""
        edits: dict[JobRef, Edit] = {}

        async def open_job(ref: JobRef, after_end: bool = True) -> Edit:
            if ref not in edits:
                # Out of the cache while it changes: it goes back only once the change has committed.
                cached = self._states.pop(ref, None)
                edit = edits[ref] = await lock(connection, self.versions, ref, cached, after_end=after_end)
                if edit.was_restored and not edit.was_ended:
                    edit.job.add(Restored())
                machine.expire(edit.job)
            return edits[ref]

        async with self.database.transaction(tenant, "under_controls") as connection:
            yield connection, open_job
            while edit := next(
                (each for each in edits.values() if each.followed < len(each.job.new_records)), None
            ):
                edit.followed += 1
                await family.follow(edit, edit.job.new_records[edit.followed - 1], open_job)
            for index, edit in enumerate(edits.values()):
                await self.write(edit, by_workflow=by_workflow and index == 0)
        await self._after_commit(list(edits.values()), by_workflow=by_workflow)

    async def write(self, edit: Edit, *, by_workflow: bool) -> None:
        state = edit.job.state
        if edit.job.new_records:
            await write(edit, by_workflow=by_workflow)
            return
        # A job that was woken from a hold shows as running until its worker has looked into that hold.
        has_looked = edit.job.pause or not state.held or machine.due(state, edit.job.now) is None
        if (
            by_workflow
            and has_looked
            and not state.ended
            and (edit.waking or edit.shown != (state.status, state.held))
        ):
            awake = "UPDATE jobs SET wake_at = to_timestamp($4), status = $2, held = $3 WHERE uid = $1"
            await edit.connection.execute(awake, state.uid, state.status, state.held, overdue_at(state))

    async def _after_commit(self, edits: list[Edit], *, by_workflow: bool) -> None:
        signals = []
        for index, edit in enumerate(edits):
            state = edit.job.state
            if edit.job.new_records:
                telemetry.committed(edit.job)
                # Whoever opened the first job from outside signals it.
                if self._wake and edit.wake and (index or by_workflow):
                    about = "retried" if edit.was_ended and not state.ended else "changed"
                    signals.append(self._wake(state.agent, edit.ref, about, state.ended))
            if not state.ended:
                self._states[edit.ref] = state
        while len(self._states) > _CACHED_STATES:
            self._states.popitem(last=False)
        await asyncio.gather(*signals)


async def _begin(edit: Edit, start: Start, started: Started) -> None:
    job, connection, given = edit.job, edit.connection, start.playbook or start.call
    if given and not started.goal:
        external = start.call is not None
        started = replace(started, goal=requests.goal_for(given[0], external=external), external=external)
    if thread := started.conversation or started.session:
        newest = await connection.fetchval(
            "SELECT coalesce(max(number), 0) FROM memories WHERE thread = $1", thread
        )
        started = replace(started, after=newest)
    recalled = await memories(connection, started)
    if started.conversation and not recalled:
        earlier = [*await _said_in_last_job(edit, started.conversation), *started.task.earlier]
        started = replace(started, task=replace(started.task, earlier=earlier))
    job.add(started)
    requests.recall(job.state, recalled)
    if given is None:
        return
    if edit.deployed is None:
        raise NotFound(f"No worker has registered {started.agent!r}. Start `twogear worker --agent PATH`.")
    definition = await edit.versions.definition(connection, edit.deployed)
    if start.playbook:
        call = await asyncio.to_thread(requests.call_of_playbook, definition, *start.playbook)
    else:
        call = ProposedCall(id="call", tool=given[0], args=given[1])
    requests.begin_with(job, definition, "code" if start.playbook else "external", call, edit.policy_version)
    # Only the first verdict: a playbook's steps may be many, and are a worker's to take.
    terms = await edit.terms()

    def judge() -> None:
        while job.state.frame is None and steps.take(job, terms):
            pass

    await asyncio.to_thread(judge)  # Large arguments take seconds, and this loop serves every caller.


async def _successor(edit: Edit) -> str | None:
    """A conversation has one open job, so an ended one cannot open again once another has followed it."""
    if not (conversation := edit.job.state.thread):
        return None
    await workspace.lock(edit.connection, conversation)
    later = (
        "SELECT id FROM jobs WHERE conversation = $1 AND number > (SELECT number FROM jobs WHERE uid = $2)"
    )
    found: str | None = await edit.connection.fetchval(later, conversation, edit.ref.uid)
    return found


async def _said_in_last_job(edit: Edit, conversation: str) -> list[Message]:
    """The jobs of release 0.1 left no memories. Each holds the whole conversation before it."""
    last = await edit.connection.fetchrow(
        """SELECT uid::text, records FROM jobs JOIN content ON (chain, seq) = (uid, 0)
           WHERE conversation = $1 AND ended_at IS NOT NULL ORDER BY number DESC LIMIT 1""",
        conversation,
    )
    if last is None:
        return []
    await catch_up(edit.connection, state := JobState(edit.ref.tenant, last["uid"]), last["records"])
    return state.notes.said if state.notes else []
