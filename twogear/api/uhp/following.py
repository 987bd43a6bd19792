"""Following responses as their jobs' records are stored, by any worker."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request

from twogear.api.refusals import Refused
from twogear.api.service import Service
from twogear.api.uhp.projection import Json, Projection
from twogear.engine.errors import Unavailable
from twogear.store import links

KEEP_ALIVE_SECONDS = 10.0
_READERS = 3


def no_response(param: str | None = None) -> Refused:
    message = "There is no such response, or it has been deleted or erased. Start a new task."
    return Refused(404, "response_not_found", message, param=param)


class Follower:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._readers = asyncio.Semaphore(_READERS)
        """A burst of progress leaves most of the pool to everything else."""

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
        watcher, job = self._service.watcher, projection.stretch.job
        yield projection.take_events()
        while not projection.done and not watcher.closed:
            if not await watcher.wait(job, lambda now: now.records > projection.next_seq, KEEP_ALIVE_SECONDS):
                yield []
                continue
            with suppress(Unavailable):
                await self.catch_up(projection)
            if events := projection.take_events():
                yield events


async def _follower(request: Request) -> Follower:
    follower: Follower = request.app.state.follower
    return follower


Following = Annotated[Follower, Depends(_follower)]
