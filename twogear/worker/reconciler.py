"""Keeps Temporal and Postgres in step: resends lost signals, and closes jobs whose workflow is gone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from temporalio.client import Client
from temporalio.service import RPCError

from twogear import temporal
from twogear.activities.boundary import abandon
from twogear.activities.runtime import Runtime
from twogear.engine.errors import NotFound, Unavailable
from twogear.engine.job.commands import Abandon, JobRef, task_queue
from twogear.faults import log, log_fault
from twogear.learning.drift import CHECK_SECONDS
from twogear.serving.model_sets import REFRESH_SECONDS
from twogear.store import jobs
from twogear.store.database import NO_TENANT
from twogear.store.journal import JobEnded
from twogear.store.reporting import retention
from twogear.worker.learning import LearningActivities, schedule_retraining
from twogear.worker.webhook import announce

# Temporal lists a closed workflow some time after it closes.
_LISTING_LAG = timedelta(minutes=1)
_SCHEDULE_RETRY_SECONDS = 300


class Reconciler:
    def __init__(self, runtime: Runtime, client: Client, learning: LearningActivities | None = None) -> None:
        self._runtime, self._client, self._learning = runtime, client, learning
        self._database, self._agent = runtime.journal.database, runtime.spec.name
        self._searched_until: datetime | None = None
        self._has_roused = False

    async def run(self) -> None:
        chores = [every(0.5, self._resend_signals), every(5, self._close_terminated), self._schedule()]
        if webhook := self._runtime.spec.webhook:
            chores.append(every(0.5, partial(announce, self._database, self._agent, webhook)))
        if seconds := self._runtime.spec.retention:
            chores.append(
                every(
                    retention.CHECK_SECONDS,
                    partial(retention.erase_old, self._database, self._agent, seconds),
                )
            )
        if learning := self._learning:
            chores.append(every(REFRESH_SECONDS, learning.lineups.refresh))
            chores.append(every(CHECK_SECONDS, learning.watch.check_all, wait_first=True))
        await asyncio.gather(*chores)

    async def _schedule(self) -> None:
        seconds = self._runtime.spec.system1.retrain if self._learning else None
        while True:
            try:
                await schedule_retraining(self._client, self._agent, seconds)
                return
            except RPCError as error:
                if seconds:
                    log.warning("Temporal has not taken the schedule of `system1.retrain`: %s", error.message)
            await asyncio.sleep(_SCHEDULE_RETRY_SECONDS)

    async def _resend_signals(self) -> None:
        async with self._database.transaction(NO_TENANT) as connection:
            if not self._has_roused:
                # Once, at start-up. If Temporal has lost its data, this starts the workflows again.
                await jobs.wake_running(connection, self._agent)
            due = await jobs.take_wakes(connection, self._agent)
        self._has_roused = True
        for ref, ended in due:
            if not await temporal.wake(self._client, self._agent, ref, "reconciler", ended=ended):
                await self._close(ref)

    async def _close_terminated(self) -> None:
        query = f"TaskQueue = '{task_queue(self._agent)}' AND ExecutionStatus IN ('Terminated', 'Failed', 'TimedOut')"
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
            log_fault("The reconciler", error)
        await asyncio.sleep(seconds)
