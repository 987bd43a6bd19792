"""What the steps of one agent's jobs share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from twogear.engine.errors import Unavailable
from twogear.engine.job import machine
from twogear.engine.job.commands import JobRef
from twogear.engine.spec.agent import AgentSpec
from twogear.engine.spec.catalog import Definition
from twogear.store import agents, jobs
from twogear.store.database import Database
from twogear.store.journal import Edit, Journal

T = TypeVar("T")

Step = Callable[[Edit], Awaitable["Work | None"]]
"""Changes a locked job. It may give work that its records have announced."""
Work = Callable[[], Awaitable[Step | None]]
"""Is done with no lock, once those records have committed. It gives the step that records its answer."""

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_WRITE_TRIES = 600


def unless_stale(ticket: int, step: Step) -> Step:
    """Drop an answer if the job has moved on since it was asked for, at `state.ticket`."""

    async def guarded(edit: Edit) -> Work | None:
        return await step(edit) if edit.job.state.ticket == ticket else None

    return guarded


@dataclass
class Runtime:
    spec: AgentSpec
    definition: Definition
    """What new jobs pin. A job that is under way keeps the definition that it has."""
    stored_version: str
    """The definition that was stored at start-up."""
    journal: Journal

    def __post_init__(self) -> None:
        self.endings = Endings(self.journal.database)
        self._tightened: dict[tuple[str, str | None], Definition | None] = {}

    @asynccontextmanager
    async def edit(self, ref: JobRef, *, after_end: bool = False) -> AsyncIterator[Edit]:
        async with self.journal.edit(ref, by_workflow=True, after_end=after_end) as edit:
            if not edit.job.state.ended and (definition := await self._in_force(edit)):
                await self.pin(edit, definition)
            yield edit

    async def _in_force(self, edit: Edit) -> Definition | None:
        """What the job must pin, if anything: its own entries, tightened by this worker's and the newest worker's."""
        pinned = edit.job.state.agent_version
        key = (pinned or self.definition.version, edit.deployed)
        if key not in self._tightened:
            own = await edit.versions.definition(edit.connection, pinned) if pinned else self.definition
            tightened = own.tightened_by(self.definition)
            if edit.deployed:
                tightened = tightened.tightened_by(
                    await edit.versions.definition(edit.connection, edit.deployed)
                )
            self._tightened[key] = None if tightened.version == own.version else tightened
        return self._tightened[key] or (None if pinned else self.definition)

    async def pin(self, edit: Edit, definition: Definition) -> None:
        if definition.version != self.stored_version:
            await agents.save(edit.connection, definition)
        machine.pin(edit.job, definition)

    async def commit_with_retry(self, ref: JobRef, write: Callable[[Edit], Awaitable[T]]) -> tuple[Edit, T]:
        """Store an answer that exists only in this process, waiting out a Postgres restart if need be.

        A commit may succeed unseen, so `write` must first check that it is still needed.
        """

        async def attempt() -> tuple[Edit, T]:
            async with self.edit(ref, after_end=True) as edit:
                return edit, await write(edit)

        for _ in range(_WRITE_TRIES):
            with suppress(Unavailable):
                return await attempt()
            await asyncio.sleep(_RETRY_SECONDS)
        return await attempt()


class Endings:
    """Notices that a job has ended, or is cancelled, while a worker waits for something on its behalf.

    Whoever is first to look asks for all of its tenant's jobs, so it is one query however many wait.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[asyncio.Future[None], JobRef] = {}
        self._next_look: dict[str, float] = {}

    async def unless_ended(self, ref: JobRef, work: Awaitable[T]) -> T | None:
        """Do work that is safe to drop, and drop it if the job is cancelled meanwhile."""
        task, ended = asyncio.ensure_future(work), asyncio.Future[None]()
        either: list[asyncio.Future[T] | asyncio.Future[None]] = [task, ended]
        self._waiting[ended] = ref
        try:
            while not (await asyncio.wait(either, timeout=_POLL_SECONDS, return_when="FIRST_COMPLETED"))[0]:
                await self._look(ref.tenant)
            return task.result() if task.done() else None
        finally:
            del self._waiting[ended]
            task.cancel()

    async def _look(self, tenant: str) -> None:
        now = asyncio.get_running_loop().time()
        if now < self._next_look.get(tenant, now):
            return
        self._next_look[tenant] = now + _POLL_SECONDS / 2
        waiting = {ended: ref.uid for ended, ref in self._waiting.items() if ref.tenant == tenant}
        with suppress(Unavailable):
            async with self._database.transaction(tenant) as connection:
                over = await jobs.ended_among(connection, list(waiting.values()))
            for ended, uid in waiting.items():
                if uid in over and not ended.done():
                    ended.set_result(None)
