"""What a job worker does besides its jobs."""

import asyncio
from functools import partial

from temporalio.client import Client
from temporalio.service import RPCError

from twogear.activities.runtime import Runtime
from twogear.faults import log
from twogear.store.operations.job_workers import SIGN_OF_LIFE_SECONDS
from twogear.store.reporting import retention
from twogear.worker import reconciler
from twogear.worker.learning import LearningActivities, schedule_retraining
from twogear.worker.schedules import Scheduler
from twogear.worker.upkeep import PURGE_SECONDS, Upkeep
from twogear.worker.webhook import announce

_SCHEDULE_RETRY_SECONDS = 300


async def run(
    runtime: Runtime,
    client: Client,
    upkeep: Upkeep,
    scheduler: Scheduler,
    learning: LearningActivities | None,
) -> None:
    spec, database, every = runtime.spec, runtime.journal.database, reconciler.every
    chores = [
        reconciler.Reconciler(runtime, client).run(),
        every(SIGN_OF_LIFE_SECONDS, upkeep.check_in, wait_first=True),
        every(PURGE_SECONDS, upkeep.purge_uploads),
        every(5, scheduler.follow_file),
        _schedule_retraining(client, spec.name, spec.system1.retrain if learning else None),
    ]
    if spec.webhook:
        chores.append(every(0.5, partial(announce, database, spec.name, spec.webhook)))
    if spec.retention:
        erase = partial(retention.erase_old, database, spec.name, spec.retention)
        chores.append(every(retention.CHECK_SECONDS, erase))
    if learning:
        chores += [every(seconds, chore, wait_first=wait) for seconds, chore, wait in learning.chores()]
    await asyncio.gather(*chores)


async def _schedule_retraining(client: Client, agent: str, seconds: float | None) -> None:
    while True:
        try:
            await schedule_retraining(client, agent, seconds)
            return
        except RPCError as error:
            if seconds:
                log.warning("Temporal has not taken the schedule of `system1.retrain`: %s", error.message)
        await asyncio.sleep(_SCHEDULE_RETRY_SECONDS)
