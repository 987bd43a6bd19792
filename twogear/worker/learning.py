"""A job worker's part in learning: the activities, as Temporal sees them, and their schedule."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleIntervalSpec,
    ScheduleSpec,
    ScheduleUpdate,
)
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from twogear.activities.boundary import HEARTBEAT_SECONDS
from twogear.agent import Agent
from twogear.engine.catalog import Definition
from twogear.engine.commands import FAULT, task_queue
from twogear.engine.errors import Unavailable
from twogear.engine.learning_tasks import LEARNING_WORKFLOW, LearningTask
from twogear.faults import log_fault
from twogear.learning.lineups import Lineups
from twogear.learning.retraining import Retrainer
from twogear.learning.watching import DriftWatch
from twogear.store.database import Database
from twogear.system1.bundle import Bundle
from twogear.system1.lessons import Lessons

T = TypeVar("T")


def _file_lessons(agent: Agent, definition: Definition) -> Lessons:
    spec, tools = agent.spec.system1, list(definition.tools.values())
    if not spec.model:
        return Lessons(tools, agent.examples(), spec.max_error, spec.out_of_scope)
    limits = {key: getattr(spec, key) for key in spec.model_fields_set & {"max_error", "out_of_scope"}}
    return replace(Bundle.load(Path(spec.model)).lessons.for_tools(tools, agent.examples()), **limits)


class LearningActivities:
    """The names of these methods are in stored histories, and never change."""

    def __init__(self, agent: Agent, database: Database, lineups: Lineups) -> None:
        self._retrainer = Retrainer(
            database, lineups, cache(partial(_file_lessons, agent, lineups.definition))
        )
        self.lineups = lineups
        self.watch = DriftWatch(database, agent.name, lineups.file_router._encoder)

    def all(self) -> list[Callable[..., Any]]:
        return [self.tenants_with_labels, self.train, self.judge, self.check_drift]

    @activity.defn
    async def tenants_with_labels(self, task: LearningTask) -> list[str]:
        return await _discreetly(self._retrainer.tenants_with_labels())

    @activity.defn
    async def train(self, task: LearningTask) -> str:
        assert task.tenant
        return await _discreetly(self._retrainer.train(task.tenant, task.by))

    @activity.defn
    async def judge(self, task: LearningTask) -> None:
        assert task.tenant
        await _discreetly(self._retrainer.judge(task.tenant))

    @activity.defn
    async def check_drift(self, task: LearningTask) -> None:
        assert task.tenant
        await _discreetly(self.watch.check(task.tenant))


async def _discreetly(work: Awaitable[T]) -> T:
    """With heartbeats, and with only the name of a fault: its text may quote a label."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            activity.heartbeat()
        return task.result()
    except Unavailable:
        failure = ApplicationError("a service is unavailable", type="Unavailable")
    except Exception as error:
        log_fault(f"Learning: {activity.info().activity_type}", error)
        failure = ApplicationError(type(error).__name__, type=FAULT)
    finally:
        task.cancel()
    # Raised out here, or Temporal would store the original's text as its cause.
    raise failure


async def schedule_retraining(temporal: Client, agent: str, seconds: float | None) -> None:
    """Make the agent's Temporal schedule what its file says. One that somebody paused stays paused."""
    name = f"twogear-learning/{agent}"
    handle = temporal.get_schedule_handle(name)
    if seconds is None:
        try:
            await handle.delete()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        return
    task = LearningTask("retrain", None, "schedule")
    action = ScheduleActionStartWorkflow(LEARNING_WORKFLOW, task, id=name, task_queue=task_queue(agent))
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=seconds))])
    try:
        await temporal.create_schedule(name, Schedule(action, spec))
    except ScheduleAlreadyRunningError:
        await handle.update(
            lambda old: ScheduleUpdate(replace(old.description.schedule, action=action, spec=spec))
        )
