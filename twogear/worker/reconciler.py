"""Keeps Temporal and Postgres in step: resends lost signals, and closes jobs whose workflow is gone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from temporalio.client import Client
from temporalio.service import RPCError

from twogear import temporal
from twogear.activities.boundary import abandon
from twogear.activities.runtime import Runtime
from twogear.engine.errors import NotFound, Unavailable
from twogear.engine.job.commands import Abandon, JobRef, task_queue
from twogear.faults import log_fault
from twogear.store import jobs
from twogear.store.database import NO_TENANT
from twogear.store.journal import JobEnded

# Temporal lists a closed workflow some time after it closes.
_LISTING_LAG = timedelta(minutes=1)


class Reconciler:
    def __init__(self, runtime: Runtime, client: Client) -> None:
        self._runtime, self._client = runtime, client
        self._database, self._agent = runtime.journal.database, runtime.spec.name
        self._searched_until: datetime | None = None
        self._has_roused = False

    async def run(self) -> None:
        await asyncio.gather(every(0.5, self._resend_signals), every(5, self._close_terminated))

    async def _resend_signals(self) -> None:
        if not self._has_roused:
            # Once, at start-up. If Temporal has lost its data, this starts the workflows again.
            async with self._database.transaction(NO_TENANT) as connection:
                await jobs.wake_running(connection, self._agent)
            self._has_roused = True
        for ref, ended in await jobs.take_wakes(self._database, self._agent):
            if not await temporal.wake(self._client, self._agent, ref, "reconciler", ended=ended):
                await self._close(ref)

    async def _close_terminated(self) -> None:
        query = f"TaskQueue = '{task_queue(self._agent)}' AND ExecutionStatus IN ('Terminated', 'TimedOut')"
        if self._searched_until:
            query += f" AND CloseTime > '{(self._searched_until - _LISTING_LAG).isoformat()}'"
        began = datetime.now(UTC)
        async for execution in self._client.list_workflows(query):
            ref = JobRef.of_workflow(execution.id)
            # A reset terminates one run and starts another, so only the newest run counts.
            if ref and not await temporal.wake(self._client, self._agent, ref, "reconciler", ended=True):
                await self._close(ref)
        self._searched_until = began

    async def _close(self, ref: JobRef) -> None:
        with suppress(NotFound):
            with suppress(JobEnded):
                await abandon(self._runtime, Abandon(ref, "failed", "workflow_terminated"))
            async with self._database.transaction(ref.tenant) as connection:
                await jobs.outcome(connection, ref)


async def every(seconds: float, chore: Callable[[], Awaitable[None]], *, wait_first: bool = False) -> None:
    await asyncio.sleep(seconds if wait_first else 0)
    while True:
        try:
            await chore()
        except (Unavailable, RPCError):
            pass  # What is due stays due.
        except Exception as error:
            log_fault("A worker's chore", error)
        await asyncio.sleep(seconds)
