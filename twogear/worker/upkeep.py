"""A job worker's housekeeping: saying that it is alive, watching for a restore, and purging old uploads."""

import asyncio
import uuid
from contextlib import suppress
from datetime import datetime

from temporalio.client import Client

from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import WORKFLOW, JobRef, task_queue
from twogear.store import restores, workspace
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.operations import job_workers
from twogear.store.operations.job_workers import Rank
from twogear.worker.announcing import Announcer
from twogear.worker.schedules import Scheduler

PURGE_SECONDS = 600
# What Temporal has and a backup lacks is the newest, so a few workflows are enough to show it.
_WORKFLOWS_COMPARED = 10


class Upkeep:
    def __init__(
        self, database: Database, client: Client, agent: str, announcer: Announcer, scheduler: Scheduler
    ) -> None:
        self._database, self._client, self._agent, self._announcer = database, client, agent, announcer
        self._scheduler, self._id = scheduler, str(uuid.uuid4())
        self._rank: Rank | None = None
        self._server_started: datetime | None = None

    async def check_in(self) -> None:
        """A server that has started since the last time may have been restored, or be a standby that lagged."""
        async with self._database.transaction(NO_TENANT) as connection:
            rank = await self._report(connection)
            started = await connection.fetchval("SELECT pg_postmaster_start_time()")
        # After an outage, the first worker to report seems the only one. So it takes two reports in a row.
        steady = Rank(*map(all, zip(rank, self._rank or rank, strict=True)))
        if steady.leads_learning:
            await self._announcer.announce(self._report, is_starting=self._rank is None)
        await self._scheduler.take_back(is_newest=steady.is_newest)
        self._rank = rank
        if started != self._server_started:
            await restores.check_identity(self._database)
            await self._compare_with_temporal()
            self._server_started = started

    async def _report(self, connection: Connection) -> Rank:
        return await job_workers.report(connection, self._id, self._agent, self._announcer.own.version)

    async def check_out(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2), self._database.transaction(NO_TENANT) as connection:
                await job_workers.withdraw(connection, self._id)

    async def purge_uploads(self) -> None:
        async with self._database.transaction(NO_TENANT) as connection:
            await connection.execute("SELECT purge_uploads($1)", workspace.KEPT_FOR)

    async def _compare_with_temporal(self) -> None:
        ours = f"WorkflowType = '{WORKFLOW}' AND TaskQueue = '{task_queue(self._agent)}'"
        for status in ("'Running'", "'Completed', 'Failed', 'Canceled'"):
            async for workflow in self._client.list_workflows(
                f"{ours} AND ExecutionStatus IN ({status})",
                limit=_WORKFLOWS_COMPARED,
                page_size=_WORKFLOWS_COMPARED,
            ):
                if ref := JobRef.of_workflow(workflow.id):
                    await restores.compare(
                        self._database, self._agent, ref, workflow.start_time, workflow.close_time
                    )
        running = await self._client.count_workflows(f"{ours} AND ExecutionStatus = 'Running'")
        async with self._database.transaction(NO_TENANT) as connection:
            await connection.execute("SELECT wake_forgotten_jobs($1, $2)", self._agent, running.count)
