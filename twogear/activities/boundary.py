"""The activities as Temporal sees them. Only commands and the names of faults cross this line."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar, get_args

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from twogear.activities.driver import Driver
from twogear.activities.runtime import Runtime
from twogear.engine.errors import NotFound, Unavailable
from twogear.engine.job import machine
from twogear.engine.job.commands import Abandon, Activity, Command, JobRef, Outcome
from twogear.engine.job.records import Ended
from twogear.engine.job.state import Ending
from twogear.faults import log, log_fault
from twogear.store import jobs, restores
from twogear.store.journal import Edit, JobEnded, WorkflowAhead
from twogear.telemetry import facts, logs, metrics
from twogear.tools.outcome import PROGRESS_FACTOR

T = TypeVar("T")

HEARTBEAT_TIMEOUTS = {"execute": 6.0, "plan": 15.0}
"""How long a silent worker is waited for. An LLM request gets longer, since sending it again costs money."""
_BEATS_PER_TIMEOUT = 3


class JobActivities:
    """These names are in stored histories, and never change. Each runs the same loop, from the same records."""

    def __init__(self, runtime: Runtime, driver: Driver) -> None:
        self._runtime, self._driver = runtime, driver

    def all(self) -> list[Callable[..., Any]]:
        named = [self._named(kind, kind) for kind in get_args(Activity)]
        return [*named, self._named("escalate", "decide"), self.abandon]

    def _named(self, name: str, kind: Activity) -> Callable[[JobRef], Awaitable[Command]]:
        async def run(ref: JobRef) -> Command:
            work = self._drive(ref, kind)
            return await self._run(ref, with_heartbeats(work) if kind in HEARTBEAT_TIMEOUTS else work)

        return activity.defn(name=name)(run)

    async def _drive(self, ref: JobRef, kind: Activity) -> Edit:
        try:
            return await self._driver.drive(ref, kind)
        except WorkflowAhead:
            await restores.workflow_is_ahead(self._runtime.journal.database, ref)
            return await self._driver.drive(replace(ref, records=0), kind)

    @activity.defn
    async def abandon(self, request: Abandon) -> Command:
        return await self._run(request.job, abandon(self._runtime, request))

    async def _run(self, ref: JobRef, work: Awaitable[Edit]) -> Command:
        agent = self._runtime.spec.name
        about: facts.Facts = {"tenant": ref.tenant, "agent": agent, "job_id": ref.id, "job_uid": ref.uid}
        with logs.about(about):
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
                metrics.activity_failures(agent, "fault").inc()
                with suppress(Unavailable):
                    await self._hold(ref)
                return Command("record", machine.HOLD_SECONDS, waits_for="internal_error")
        metrics.activity_failures(agent, "unavailable").inc()
        # Raised out here, or Temporal would store the original's text as its cause.
        raise failure

    async def _hold(self, ref: JobRef) -> None:
        """A fault in Twogear, or a record from a newer release, is not the job's own. Another worker may go on."""
        journal, ref = self._runtime.journal, replace(ref, records=0)
        with suppress(Exception):  # The same fault may be in the way.
            async with journal.edit(ref, by_workflow=True) as edit:
                if not edit.job.state.waits:
                    machine.hold(edit.job, "internal_error")
        async with journal.database.transaction(ref.tenant) as connection:
            await jobs.show_held(connection, ref, "internal_error")

    async def _next(self, ref: JobRef, work: Awaitable[Edit]) -> Command:
        outcome = None
        with suppress(JobEnded):
            edit = await work
            job = edit.job
            if not job.state.ended:
                planner, command = self._runtime.spec.system2, machine.next_command(job)
                longest = max(job.state.longest_call * PROGRESS_FACTOR, planner.timeout if planner else 0)
                # Calls have their own time-outs. This one is only a backstop, with room to start a
                # server before the call and to wait for Postgres after it.
                command = replace(command, timeout=3 * longest + 600, records=job.state.records)
                return replace(command, heartbeat_timeout=HEARTBEAT_TIMEOUTS.get(command.do, 0.0))
            if job.new_records and isinstance(last := job.new_records[-1], Ended) and not edit.wake:
                outcome = Outcome(last.status, last.stop_reason, job.state.records, edit.head)
        if outcome is None:
            async with self._runtime.journal.database.transaction(ref.tenant) as connection:
                outcome = await jobs.outcome(connection, ref)
        if outcome is None:
            return Command("record")
        if outcome.status == "cancelled" and activity.info().activity_type != "abandon":
            with suppress(
                RPCError
            ):  # The workflow then ends as completed, with the job's status in its result.
                await (
                    activity.client()
                    .get_workflow_handle(ref.workflow_id, run_id=activity.info().workflow_run_id)
                    .cancel()
                )
        return Command("record", outcome=outcome)


async def abandon(runtime: Runtime, request: Abandon) -> Edit:
    """Close the audit of a job whose workflow was ended in Temporal."""
    async with runtime.edit(replace(request.job, records=0)) as edit:
        if request.status == "cancelled":
            machine.request_cancel(edit.job, request.reason, by=None)
        elif request.reason == "workflow_terminated":
            error = "The job's workflow was terminated in Temporal. `twogear retry` goes on with it."
            machine.end(edit.job, Ending(request.status, request.reason, error=error))
    return edit


async def with_heartbeats(work: Awaitable[T]) -> T:
    task, timeout = asyncio.ensure_future(work), activity.info().heartbeat_timeout
    seconds = timeout.total_seconds() / _BEATS_PER_TIMEOUT if timeout else None
    try:
        while not (await asyncio.wait([task], timeout=seconds))[0]:
            activity.heartbeat()
        return task.result()
    finally:
        task.cancel()
