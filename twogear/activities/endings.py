"""Noticing that a job has ended while a worker still waits for something on its behalf."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from twogear.engine.commands import JobRef
from twogear.engine.errors import Unavailable
from twogear.store import jobs
from twogear.store.database import Database

T = TypeVar("T")

_POLL_SECONDS = 1.0


class Endings:
    """Whoever is first to look asks for all of its tenant's jobs, so it is one query however many wait."""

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
