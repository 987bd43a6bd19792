"""Tenants' turns at a worker's long activities, so that one tenant's slow tools hold up no other's jobs."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from twogear.activities.boundary import with_heartbeats
from twogear.engine.job.commands import Command, JobRef
from twogear.store.shares import Shares

SHARED_SLOTS = 200
GUARANTEED_SLOTS = 20
# Temporal cannot keep slots for a tenant, so it is told of many more, and activities wait their turn here.
TEMPORAL_SLOTS = 2000
_WAITING_FOR_EACH_TENANT = 200
_LONGEST_WAIT = 60
_COME_BACK_AFTER = timedelta(seconds=15)
# Each heartbeat is a write in Temporal. Hundreds a second slow every tenant, and then time out themselves.
_AT_FULL_RATE = 30
_LONGEST_STRETCH = 10
_ANSWERS_A_SECOND, _ANSWERS_AT_ONCE = 30, 10
_SHARED_FOR_SECONDS = 300


class Pace:
    """Spaces out a tenant's answers to Temporal, on a worker that other tenants use too.

    Temporal takes answers up in order of arrival. Hundreds at once would hold up each step of every other job.
    """

    def __init__(self) -> None:
        self._turns: dict[str, float] = {}
        """When each tenant's next answer is due."""
        self._latest_tenant: str | None = None
        self._shared_until = 0.0

    def note(self, tenant: str, now: float) -> None:
        if self._latest_tenant not in (None, tenant):
            self._shared_until = now + _SHARED_FOR_SECONDS
        self._latest_tenant = tenant

    def delay(self, tenant: str, now: float) -> float:
        if now >= self._shared_until:
            return 0.0
        self._turns[tenant] = max(self._turns.get(tenant, now), now) + 1 / _ANSWERS_A_SECOND
        return max(self._turns[tenant] - now - _ANSWERS_AT_ONCE / _ANSWERS_A_SECOND, 0.0)


class FairTurns(Interceptor):
    def __init__(self) -> None:
        self._shares = Shares(shared=SHARED_SLOTS, guaranteed=GUARANTEED_SLOTS)
        self._pace = Pace()

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Turn(next, self._shares, self._pace)


class _Turn(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, shares: Shares, pace: Pace) -> None:
        super().__init__(next)
        self._shares, self._pace = shares, pace

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        job = getattr(input.args[0], "job", input.args[0])
        if isinstance(job, JobRef):
            self._pace.note(job.tenant, time.monotonic())
        if activity.info().is_local or not isinstance(job, JobRef):
            following = await super().execute_activity(input)
        else:
            following = await self._in_turn(job, input)
        if isinstance(following, Command):
            stretch = min(max(self._shares.demand() / _AT_FULL_RATE, 1), _LONGEST_STRETCH)
            return replace(following, heartbeat_timeout=following.heartbeat_timeout * stretch)
        return following

    async def _in_turn(self, job: JobRef, input: ExecuteActivityInput) -> Any:
        async with AsyncExitStack() as held:
            if self._shares.waiting(job.tenant) >= _WAITING_FOR_EACH_TENANT:
                raise _sent_back(_COME_BACK_AFTER)
            turn = held.enter_async_context(self._shares.slot(job.tenant, timeout=_LONGEST_WAIT))
            try:
                await with_heartbeats(turn)
            except TimeoutError:
                raise _sent_back(None) from None
            if activity.is_worker_shutdown():
                raise _sent_back(None)
            following = await super().execute_activity(input)
            if delay := self._pace.delay(job.tenant, time.monotonic()):
                await with_heartbeats(asyncio.sleep(delay))
            return following


def _sent_back(delay: timedelta | None) -> ApplicationError:
    """Temporal offers the activity again, perhaps to a worker with room. Nothing has been done for it yet."""
    return ApplicationError(
        "the worker is busy",
        type="Unavailable",
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,
    )
