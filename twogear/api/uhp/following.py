"""Following responses as their jobs' records are stored, by any worker."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from twogear.api.refusals import Refused
from twogear.api.service import Service
from twogear.api.uhp.projection import Json, Projection
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import JobRef
from twogear.faults import log_fault
from twogear.store import jobs, links

KEEP_ALIVE_SECONDS = 10.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1
_READERS = 3


def no_response(param: str | None = None) -> Refused:
    message = "There is no such response, or it has been deleted or erased. Start a new task."
    return Refused(404, "response_not_found", message, param=param)


@dataclass(eq=False)
class _Waiter:
    job: JobRef
    seen: int
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class Watcher:
    """One query for each tenant tells which followed jobs have moved, however many callers wait.

    NOTIFY would save that query, but it makes all commits take turns, and pooling proxies drop it.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiters: set[_Waiter] = set()
        self._polling: asyncio.Future[None] | None = None
        self._pause = _SHORTEST_PAUSE
        self._readers = asyncio.Semaphore(_READERS)
        """A burst of progress leaves most of the pool to everything else."""
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for waiter in self._waiters:
            waiter.woken.set()

    async def catch_up(self, projection: Projection) -> Projection:
        job = projection.stretch.job
        async with self._readers, self._service.database.transaction(job.tenant) as connection:
            while not projection.done and (
                page := await links.page(connection, job.uid, projection.next_seq)
            ):
                for link in page:
                    if link.content_digest and link.content is None:
                        raise no_response()
                    if not projection.done:
                        projection.feed(link)
        return projection

    async def follow(self, projection: Projection) -> AsyncGenerator[list[Json], None]:
        """Its events in batches, to its end or the server's. An empty batch marks a quiet spell."""
        yield projection.take_events()
        self._pause = _SHORTEST_PAUSE
        while not projection.done and not self._closed:
            if not await self._moved(projection.stretch.job, projection.next_seq):
                yield []
                continue
            with suppress(Unavailable):
                await self.catch_up(projection)
            self._pause = _SHORTEST_PAUSE  # One step tends to follow another closely.
            if events := projection.take_events():
                yield events

    async def _moved(self, job: JobRef, seen: int) -> bool:
        self._waiters.add(waiter := _Waiter(job, seen))
        if self._polling is None or self._polling.done():
            self._polling = asyncio.ensure_future(self._poll())
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter.woken.wait(), KEEP_ALIVE_SECONDS)
            return waiter.woken.is_set()
        finally:
            self._waiters.remove(waiter)

    async def _poll(self) -> None:
        while self._waiters and not self._closed:
            try:
                await self._wake_those_behind()
            except Exception as error:
                if not isinstance(error, Unavailable):
                    log_fault("Watching jobs", error)
                await asyncio.sleep(1)
            self._pause = min(self._pause * 1.5, _LONGEST_PAUSE)
            await asyncio.sleep(self._pause)

    async def _wake_those_behind(self) -> None:
        by_tenant: defaultdict[str, list[_Waiter]] = defaultdict(list)
        for waiter in self._waiters:
            by_tenant[waiter.job.tenant].append(waiter)
        for tenant, waiters in by_tenant.items():
            async with self._service.database.transaction(tenant) as connection:
                counts = await jobs.record_counts(connection, list({waiter.job.uid for waiter in waiters}))
            for waiter in waiters:
                if counts.get(waiter.job.uid, 0) > waiter.seen:
                    waiter.woken.set()


async def _watcher(request: Request) -> Watcher:
    watcher: Watcher = request.app.state.watcher
    return watcher


Watching = Annotated[Watcher, Depends(_watcher)]
