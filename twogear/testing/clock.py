"""Skipping time on a test's own stack, by ending waits as though their time had come."""

import asyncio
import time
from contextlib import suppress

from twogear.api.service import Service
from twogear.engine.job import machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.state import JobState, Timer
from twogear.store import keys
from twogear.store.database import NO_TENANT
from twogear.store.journal import JobEnded


def _deadline(state: JobState) -> float | None:
    timer = state.wait(Timer)
    moments = [timer and timer.until, state.item and state.item.asked.expires_at]
    return min((moment for moment in moments if moment), default=None)


class Clock:
    """Waits are stored in real time. This keeps, for each, when it is due by the test's time."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._ahead = 0.0
        self._due: dict[tuple[JobRef, float], float] = {}

    async def skip(self, seconds: float) -> None:
        """Waits end in order, and those that begin meanwhile count from their own beginning."""
        ahead = self._ahead + seconds
        while True:
            waits = await self._waits()
            first = min((self._due[wait] for wait in waits), default=None)
            if first is None or first > time.time() + ahead:
                break
            self._ahead = max(self._ahead, first - time.time())
            for wait in waits:
                # Waits of the same length that began a moment apart end together.
                if self._due[wait] <= min(first + 1, time.time() + ahead):
                    await self._end(*wait)
        self._ahead = ahead

    async def _waits(self) -> list[tuple[JobRef, float]]:
        found = []
        for job in await self._once_all_wait():
            with suppress(JobEnded):
                async with self._service.journal.edit(job, by_workflow=False) as edit:
                    if deadline := _deadline(edit.job.state):
                        self._due.setdefault((job, deadline), deadline + self._ahead)
                        found.append((job, deadline))
        return found

    async def _end(self, job: JobRef, deadline: float) -> None:
        with suppress(JobEnded):
            async with self._service.change(job, "time skipped") as edit:
                if _deadline(edit.job.state) == deadline:
                    edit.job.now = max(edit.job.now, deadline)
                    machine.settle(edit.job)
                    if following := _deadline(
                        edit.job.state
                    ):  # It counts from the moment that was set above.
                        self._due[job, following] = self._due[job, deadline] + following - edit.job.now

    async def _once_all_wait(self) -> list[JobRef]:
        database = self._service.database
        while True:
            async with database.transaction(NO_TENANT) as connection:
                tenants = await keys.tenants(connection)
            rows = []
            for tenant in tenants:
                async with database.transaction(tenant) as connection:
                    rows += await connection.fetch(
                        "SELECT tenant, uid::text, status FROM jobs WHERE ended_at IS NULL"
                    )
            if all(row["status"] == "waiting" for row in rows):
                return [JobRef(row["tenant"], row["uid"]) for row in rows]
            await asyncio.sleep(0.02)
