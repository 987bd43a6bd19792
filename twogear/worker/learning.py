"""A job worker's part in learning: the activities, as Temporal sees them, and their schedule."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleSpec,
)
from temporalio.exceptions import ApplicationError

from twogear.activities.boundary import with_heartbeats
from twogear.agent import Agent
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import FAULT, LEARNING_WORKFLOW, LearningTask, task_queue
from twogear.faults import log_fault
from twogear.learning.drift import CHECK_SECONDS, DriftWatch
from twogear.learning.learner import LOOK_SECONDS, Learner
from twogear.learning.retraining import Trainer
from twogear.learning.vetting import Vetting
from twogear.serving.loading import file_training_set
from twogear.serving.model_sets import REFRESH_SECONDS, ModelSets
from twogear.store.database import Database
from twogear.store.learning.rollouts import FileModel
from twogear.worker.schedules import set_schedule

T = TypeVar("T")


class LearningActivities:
    """The names of these methods are in stored histories, and never change."""

    def __init__(self, agent: Agent, database: Database, models: ModelSets, file: FileModel) -> None:
        file_rows = cache(partial(file_training_set, agent, models.definition))
        self.learner = Learner(database, models, file, agent.spec.policy.confidence_floor)
        self.trainer = Trainer(database, models, file_rows)
        self.watch = DriftWatch(database, agent.name, models.file_router.encoder)
        self.vetting = Vetting(models, self.learner)
        self._models = models

    def chores(self) -> list[tuple[float, Callable[[], Awaitable[None]], bool]]:
        """For each: the seconds between its runs, and whether the first waits as long."""
        return [
            (REFRESH_SECONDS, self._models.refresh, False),
            (LOOK_SECONDS, self.learner.keep_up, True),
            (LOOK_SECONDS, self.trainer.train_where_due, True),
            (CHECK_SECONDS, self.watch.check_all, True),
        ]

    def all(self) -> list[Callable[..., Any]]:
        return [self.tenants_with_labels, self.train, self.judge, self.check_drift]

    @activity.defn
    async def tenants_with_labels(self, task: LearningTask) -> list[str]:
        return await _discreetly(self.learner.tenants_with_labels())

    @activity.defn
    async def train(self, task: LearningTask) -> str:
        assert task.tenant
        await _discreetly(self.learner.take_labels(task.tenant))
        return await _discreetly(self.trainer.train(task.tenant, task.by))

    @activity.defn
    async def judge(self, task: LearningTask) -> None:
        assert task.tenant
        await _discreetly(self.learner.judge(task.tenant))

    @activity.defn
    async def check_drift(self, task: LearningTask) -> None:
        assert task.tenant
        await _discreetly(self.watch.check(task.tenant))


async def _discreetly(work: Awaitable[T]) -> T:
    """With heartbeats, and with only the name of a fault: its text may quote a label."""
    try:
        return await with_heartbeats(work)
    except Unavailable:
        failure = ApplicationError("a service is unavailable", type="Unavailable")
    except Exception as error:
        log_fault(f"Learning: {activity.info().activity_type}", error)
        failure = ApplicationError(type(error).__name__, type=FAULT)
    # Raised out here, or Temporal would store the original's text as its cause.
    raise failure


async def schedule_retraining(temporal: Client, agent: str, seconds: float | None) -> None:
    """Make the agent's Temporal schedule what its file says. One that somebody paused stays paused."""
    name, wanted = f"twogear-learning/{agent}", None
    if seconds is not None:
        task = LearningTask("retrain", None, "schedule")
        action = ScheduleActionStartWorkflow(LEARNING_WORKFLOW, task, id=name, task_queue=task_queue(agent))
        wanted = Schedule(action, ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=seconds))]))
    await set_schedule(temporal, name, wanted)
