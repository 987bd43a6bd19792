"""The workflow that retrains, judges or checks for drift. Its activities read and write Postgres."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

with workflow.unsafe.imports_passed_through():
    from twogear.engine.job.commands import FAULT, LEARNING_WORKFLOW, LearningTask

_RETRIES = RetryPolicy(maximum_attempts=5, non_retryable_error_types=[FAULT])


@workflow.defn(name=LEARNING_WORKFLOW)
class LearningWorkflow:
    @workflow.run
    async def run(self, task: LearningTask) -> str | None:
        """How a training went."""
        if task.tenant is not None:
            return await _for_tenant(task)
        for tenant in await _activity("tenants_with_labels", task):
            # One tenant's failure is in the worker's log, and must not cost the others their turn.
            with suppress(ActivityError):
                await _for_tenant(LearningTask(task.do, tenant, task.by))
        return None


async def _for_tenant(task: LearningTask) -> str | None:
    if task.do == "check_drift":
        await _activity("check_drift", task)
        return None
    outcome: str | None = await _activity("train", task) if task.do == "retrain" else None
    await _activity("judge", task)
    return outcome


async def _activity(name: str, task: LearningTask) -> Any:
    return await workflow.execute_activity(
        name,
        task,
        start_to_close_timeout=timedelta(hours=2),
        heartbeat_timeout=timedelta(seconds=60),
        retry_policy=_RETRIES,
    )
