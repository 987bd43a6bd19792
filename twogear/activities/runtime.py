"""What the activities of one agent share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from twogear.activities.endings import Endings
from twogear.engine import machine
from twogear.engine.catalog import Definition
from twogear.engine.commands import JobRef
from twogear.engine.errors import Unavailable
from twogear.engine.job import Job
from twogear.engine.spec import AgentSpec
from twogear.store import agents
from twogear.store.agents import Versions
from twogear.store.journal import Edit, Journal

_RETRY_SECONDS = 0.5
_WRITE_TRIES = 600


@dataclass
class Runtime:
    spec: AgentSpec
    definition: Definition
    """What new jobs pin. A job that is under way keeps the definition that it has."""
    stored_version: str
    """The definition that was stored at start-up."""
    journal: Journal
    versions: Versions = field(default_factory=Versions)

    def __post_init__(self) -> None:
        self.endings = Endings(self.journal.database)

    @asynccontextmanager
    async def edit(self, ref: JobRef) -> AsyncIterator[Edit]:
        async with self.journal.edit(ref, by_workflow=True) as edit:
            if not edit.job.state.agent_version and not edit.job.state.ended:
                await self.pin(edit, self.definition)
            yield edit

    async def pin(self, edit: Edit, definition: Definition) -> None:
        if definition.version != self.stored_version:
            await agents.save(edit.connection, definition)
        machine.pin(edit.job, definition)

    async def pinned(self, edit: Edit) -> Definition:
        return await self.versions.definition(edit.connection, edit.job.state.agent_version)

    async def insist(self, ref: JobRef, write: Callable[[Edit], Awaitable[None]]) -> Job:
        """Store an answer that exists only in this process, waiting out a Postgres restart if need be.

        A commit may succeed unseen, so `write` must first check that it is still needed.
        """

        async def attempt() -> Job:
            async with self.edit(ref) as edit:
                await write(edit)
            return edit.job

        for _ in range(_WRITE_TRIES):
            with suppress(Unavailable):
                return await attempt()
            await asyncio.sleep(_RETRY_SECONDS)
        return await attempt()
