"""An agent's schedules: keeping Temporal's in step with the file, and starting a job for each tick."""

import math
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from prometheus_client import Counter
from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleUpdate,
)
from temporalio.service import RPCError, RPCStatusCode

from twogear import temporal
from twogear.engine.canonical import json_of, version_of
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import JobRef, task_queue
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.agent import AgentSpec
from twogear.engine.spec.schedules import Schedule as Entry
from twogear.faults import log, log_fault
from twogear.store import keys
from twogear.store.database import NO_TENANT
from twogear.store.journal import Journal
from twogear.store.operations import schedules
from twogear.telemetry.metrics import REGISTRY
from twogear.worker import calendars
from twogear.workflows.schedule import TICK_WORKFLOW, Tick, TickOutcome

TAKE_BACK_SECONDS = 300
"""A newer worker that is only restarting must not lose its schedules."""

_skipped = Counter(
    "twogear_skipped_ticks", "Ticks that started no job.", ["agent", "schedule"], registry=REGISTRY
)


async def set_schedule(client: Client, name: str, wanted: Schedule | None) -> None:
    """Create, change or delete a schedule of Temporal's. One that somebody paused stays, and stays paused."""
    handle = client.get_schedule_handle(name)
    if wanted is None:
        try:
            if not (await handle.describe()).schedule.state.paused:
                await handle.delete()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        return
    try:
        await client.create_schedule(name, wanted)
    except ScheduleAlreadyRunningError:
        await handle.update(lambda old: ScheduleUpdate(replace(wanted, state=old.description.schedule.state)))


class _NotNow(Exception):
    """Rolls back the start of a job. It holds the reason."""


_CAUSES = {"overlaps": "its last job was still open", "no_tenant": "its tenant has no key yet"}


class Scheduler:
    def __init__(self, spec: AgentSpec, journal: Journal, client: Client, *, is_local: bool) -> None:
        self._agent, self._wanted = spec.name, spec.schedules
        self._journal, self._database, self._client = journal, journal.database, client
        # A local stack is off most of the time, and should not begin with all that it has slept through.
        self._catch_up = timedelta(minutes=10) if is_local else timedelta(days=7)
        self._versions = {name: version_of(json_of(each)) for name, each in self._wanted.items()}
        self._is_in_step, self._differs_since = False, math.inf
        for name in self._wanted:
            _skipped.labels(self._agent, name)  # Prometheus cannot see the rise of a series that begins at 1.

    async def take_back(self, *, is_newest: bool) -> None:
        """A worker that came after this one, and has gone, may have changed the schedules."""
        stored = None
        if is_newest:
            async with self._database.transaction(NO_TENANT) as connection:
                stored = await schedules.versions(connection, self._agent)
        if stored in (None, self._versions):
            self._differs_since = math.inf
            return
        self._differs_since = min(self._differs_since, time.monotonic())
        if time.monotonic() - self._differs_since >= TAKE_BACK_SECONDS:
            self._is_in_step = False

    async def follow_file(self) -> None:
        if self._is_in_step:
            return
        async with self._database.transaction(NO_TENANT) as connection:
            # Noted before Temporal is told, so that no crash leaves a schedule that nobody knows of.
            await schedules.save(connection, self._agent, self._versions)
            known = await schedules.versions(connection, self._agent)
        for name in sorted(known):
            await self._set(name)
        self._is_in_step = True

    async def _set(self, name: str) -> None:
        key, wanted = f"twogear-schedule/{self._agent}/{name}", None
        if schedule := self._wanted.get(name):
            wanted = Schedule(
                ScheduleActionStartWorkflow(
                    TICK_WORKFLOW, Tick(name), id=key, task_queue=task_queue(self._agent)
                ),
                calendars.temporal_spec(schedule, datetime.now(UTC)),
                # Ticks queue up while no worker runs, and are then handled in order.
                SchedulePolicy(overlap=ScheduleOverlapPolicy.BUFFER_ALL, catchup_window=self._catch_up),
            )
        try:
            await set_schedule(self._client, key, wanted)
        except RPCError as error:
            log.warning("Temporal has not taken the schedule %s yet: %s", name, error.message)
            raise
        if wanted is None:
            async with self._database.transaction(NO_TENANT) as connection:
                await schedules.remove(connection, self._agent, name)

    @activity.defn
    async def tick(self, tick: Tick) -> TickOutcome:
        """Its name is in stored histories, and never changes."""
        assert tick.at is not None
        try:
            return await self._handle(tick.schedule, datetime.fromtimestamp(int(tick.at), UTC))
        except (Unavailable, RPCError):
            return "later"
        except Exception as error:
            log_fault(f"The schedule {tick.schedule}", error)
            return "later"

    async def _handle(self, name: str, tick: datetime) -> TickOutcome:
        schedule = self._wanted.get(name)
        if schedule is None:
            async with self._database.transaction(NO_TENANT) as connection:
                if name in await schedules.versions(connection, self._agent):
                    return "elsewhere"  # During a deploy, a worker with the newer file will know it.
            await self._set(name)
            return "skipped"
        if (at := calendars.cron_time(schedule, tick)) is None:
            return "skipped"
        ref = JobRef(schedule.tenant, str(uuid.uuid4()), schedules.job_id(self._agent, name, at))
        try:
            is_new = await self._start(ref, name, schedule, at)
        except _NotNow as reason:
            if (cause := _CAUSES.get(str(reason))) is None:
                return "later"
            log.warning("The schedule %s starts no job for %s: %s.", name, at.isoformat(), cause)
            _skipped.labels(self._agent, name).inc()
            return "skipped"
        if is_new:
            await temporal.wake(self._client, self._agent, ref, "schedule", ended=False)
        return "started"

    async def _start(self, ref: JobRef, name: str, schedule: Entry, at: datetime) -> bool:
        """False if this tick has its job already."""
        async with self._database.transaction(NO_TENANT) as connection:
            if ref.tenant not in await keys.tenants(connection):
                raise _NotNow("no_tenant")
        who = Principal(ref.tenant, f"schedule:{name}")
        async with self._journal.starting(who, ref, ref.id, self._agent, None) as start:
            if start:
                await schedules.assign(start.connection, ref.uid, name)
                if clash := await schedules.clash(start.connection, ref.uid, at):
                    raise _NotNow(clash)
                start.goal, start.context = schedule.goal or "", schedule.context
                start.playbook = (schedule.playbook, schedule.inputs or {}) if schedule.playbook else None
        return start is not None
