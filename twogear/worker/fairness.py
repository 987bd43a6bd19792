"""Tenants' turns at a worker's long activities, so that one tenant's slow tools hold up no other's jobs."""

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


class FairTurns(Interceptor):
    def __init__(self) -> None:
        self._shares = Shares(shared=SHARED_SLOTS, guaranteed=GUARANTEED_SLOTS)

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Turn(next, self._shares)


class _Turn(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, shares: Shares) -> None:
        super().__init__(next)
        self._shares = shares

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        job = getattr(input.args[0], "job", input.args[0])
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
            return await super().execute_activity(input)


def _sent_back(delay: timedelta | None) -> ApplicationError:
    """Temporal offers the activity again, perhaps to a worker with room. Nothing has been done for it yet."""
    return ApplicationError(
        "the worker is busy",
        type="Unavailable",
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,
    )
