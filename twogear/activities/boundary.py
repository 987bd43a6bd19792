"""The activities as Temporal sees them. Only commands and the names of faults cross this line."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from twogear.activities.decide import Decider
from twogear.activities.execute import Executor
from twogear.activities.gate import gate
from twogear.activities.plan import plan
from twogear.activities.record import abandon, record
from twogear.activities.runtime import Runtime
from twogear.engine.errors import NotFound, Unavailable
from twogear.engine.job import machine
from twogear.engine.job.commands import FAULT, Abandon, Activity, Command, JobRef, decision_queue
from twogear.engine.job.transitions import JobChange
from twogear.faults import log, log_fault
from twogear.store import jobs
from twogear.store.journal import JobEnded
from twogear.system2.planner import Planner
from twogear.telemetry import facts, logs, metrics

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
# Far below the heartbeat time-out, so that no step is begun by an activity that Temporal has given up on.
STRIDE_SECONDS = 0.5


class DecisionActivities:
    """The names of these methods, here and below, are in stored histories, and never change."""

    def __init__(self, runtime: Runtime, decider: Decider) -> None:
        self._runtime, self._decider = runtime, decider

    @activity.defn
    async def decide(self, ref: JobRef) -> Command:
        return await self._run(ref, self._decider.decide(ref))

    async def _run(self, ref: JobRef, work: Awaitable[JobChange]) -> Command:
        agent, state = self._runtime.spec.name, self._runtime.journal.last_seen(ref)
        stranger: facts.Facts = {"tenant": ref.tenant, "agent": agent, "job_uid": ref.uid}
        with logs.about(facts.of_job(state) if state else stranger):
            try:
                return await self._next(ref, work)
            except NotFound:
                log.error(
                    "Job %s is not in this database. Does another one share this Temporal namespace?", ref.uid
                )
                failure = ApplicationError("the job is not in this worker's database", type="Unavailable")
            except Unavailable as error:
                log.warning("Job %s waits: %s", ref.uid, error)
                failure = ApplicationError("a service is unavailable", type="Unavailable")
            except Exception as error:
                log_fault(f"Job {ref.uid}: {activity.info().activity_type}", error)
                failure = ApplicationError(type(error).__name__, type=FAULT)
        metrics.activity_failures(agent, "fault" if failure.type == FAULT else "unavailable").inc()
        # Raised out here, or Temporal would store the original's text as its cause.
        raise failure

    async def _next(self, ref: JobRef, work: Awaitable[JobChange]) -> Command:
        with suppress(JobEnded):
            job = await work
            if not job.state.ended:
                planner = self._runtime.spec.system2
                longest = max(job.state.longest_call, planner.timeout if planner else 0)
                # Calls have their own time-outs. This one is only a backstop, with room to start a
                # server before the call and to wait for Postgres after it.
                command = replace(machine.next_command(job.state, job.now), timeout=3 * longest + 600)
                elsewhere = command.do == "decide" and await self._decider.has_workers()
                return replace(command, queue=decision_queue(job.state.agent)) if elsewhere else command
        async with self._runtime.journal.database.transaction(ref.tenant) as connection:
            return Command("record", outcome=await jobs.outcome(connection, ref))


class JobActivities(DecisionActivities):
    def __init__(
        self, runtime: Runtime, decider: Decider, planner: Planner | None, executor: Executor
    ) -> None:
        super().__init__(runtime, decider)
        self._steps: dict[Activity, Callable[[JobRef], Awaitable[JobChange]]] = {
            "decide": decider.decide,
            "plan": partial(plan, runtime, planner),
            "gate": partial(gate, runtime),
            "execute": executor.execute,
        }

    def all(self) -> list[Callable[..., Any]]:
        return [self.decide, self.plan, self.gate, self.execute, self.record, self.escalate, self.abandon]

    @activity.defn
    async def escalate(self, ref: JobRef) -> Command:
        return await self._run(ref, self._decider.escalate(ref))

    @activity.defn
    async def plan(self, ref: JobRef) -> Command:
        return await self._run(ref, with_heartbeats(self._stride(ref, "plan")))

    @activity.defn
    async def gate(self, ref: JobRef) -> Command:
        return await self._run(ref, gate(self._runtime, ref))

    @activity.defn
    async def execute(self, ref: JobRef) -> Command:
        return await self._run(ref, with_heartbeats(self._stride(ref, "execute")))

    @activity.defn
    async def record(self, ref: JobRef) -> Command:
        return await self._run(ref, record(self._runtime, ref))

    @activity.defn
    async def abandon(self, request: Abandon) -> Command:
        return await self._run(request.job, abandon(self._runtime, request))

    async def _stride(self, ref: JobRef, first: Activity) -> JobChange:
        """Quick steps share an activity, since a trip through Temporal costs more than they do.

        That loses nothing: each step still commits its own records, and a retry goes on from the last.
        """
        deadline = time.monotonic() + STRIDE_SECONDS
        job = await self._steps[first](ref)
        while (due := machine.due(job.state, job.now)) and not job.state.held:
            elsewhere = due == "decide" and await self._decider.has_workers()
            if elsewhere or time.monotonic() >= deadline or activity.is_worker_shutdown():
                break
            job = await self._steps[due](ref)
        return job


async def with_heartbeats(work: Awaitable[T]) -> T:
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            activity.heartbeat()
        return task.result()
    finally:
        task.cancel()
