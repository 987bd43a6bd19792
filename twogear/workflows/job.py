"""The workflow that drives a job: wait if told to, run the next activity, repeat.

Each activity answers with the state machine's next command, and checks against Postgres that its own
is still due. So a signal only ever says "look now", and one that is forged, doubled or early does nothing.
Histories outlive releases: a change to the order of commands here needs `workflow.patched`.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

with workflow.unsafe.imports_passed_through():
    from twogear.engine.job.commands import FAULT, WORKFLOW, Abandon, Command, JobRef, Outcome

_RETRIES = RetryPolicy(
    initial_interval=timedelta(milliseconds=250), maximum_interval=timedelta(seconds=2), maximum_attempts=5
)
_LOCAL_TIMEOUT = timedelta(minutes=2)
_DECISION_PICKUP = timedelta(seconds=3)
_DECISION_TIMEOUT = timedelta(seconds=10)
_SUMMARIES = {
    "decide": "Decide",
    "plan": "Ask the planner",
    "gate": "Judge",
    "execute": "Call",
    "record": "Go on after a wait",
}
_LONGEST_OUTAGE_PAUSE = 30
_CANCELLATION_WAIT = timedelta(seconds=10)
# Short histories keep replay on a cold worker quick.
_HISTORY_EVENTS = 1000


@workflow.defn(name=WORKFLOW)
class JobWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(dynamic=True)
    def wake(self, name: str, args: Sequence[RawValue]) -> None:
        """Takes any name and payload undecoded, so that no signal can fail the workflow."""
        self._woken = True

    @workflow.run
    async def run(self, job: JobRef) -> Outcome:
        # A run always begins by looking at Postgres, so nothing needs carrying over from the last one.
        command = Command("decide")
        abandon: Abandon | None = None
        outages = 0
        while command.outcome is None:
            job = replace(job, records=command.records or job.records)
            if workflow.info().get_current_history_length() > _HISTORY_EVENTS and abandon is None:
                workflow.continue_as_new(job)
            try:
                workflow.set_current_details(
                    f"Waits for {command.waits_for}." if command.waits_for else "Running."
                )
                if command.after != 0:
                    with suppress(TimeoutError):
                        await workflow.wait_condition(
                            lambda: self._woken,
                            timeout=command.after,
                            timeout_summary=command.waits_for or None,
                        )
                # Cleared before the activity reads Postgres, so a change after that read still wakes us.
                self._woken = False
                command = await (_local("abandon", abandon, command) if abandon else _perform(command, job))
                abandon, outages = None, 0
            except (ActivityError, ApplicationError, asyncio.CancelledError) as error:
                cause = error.cause if isinstance(error, ActivityError) else error
                if is_cancelled_exception(error):
                    abandon, pause = Abandon(job, "cancelled", "workflow_cancelled"), 0
                elif isinstance(cause, ApplicationError) and cause.type == FAULT and abandon is None:
                    # Only a worker of release 0.1 fails so. Today's take this for a request to look again.
                    abandon, pause = Abandon(job, "failed", "internal_error"), 0
                else:
                    # Postgres or the workers are down. The job outlasts that, however long it takes.
                    outages += 1
                    pause = min(outages, _LONGEST_OUTAGE_PAUSE)
                command = replace(command, after=pause, queue=None, waits_for="a service that is down")
        return await _close_as(command.outcome)


async def _close_as(outcome: Outcome) -> Outcome:
    """Give the workflow the status of its job."""
    workflow.set_current_details(f"Ended as {outcome.status}: {outcome.stop_reason or 'done'}.")
    if outcome.status not in ("failed", "cancelled") or not workflow.patched("close-as-the-job"):
        return outcome
    if outcome.status == "failed":
        raise ApplicationError(outcome.stop_reason or "failed", outcome, type="JobFailed", non_retryable=True)
    # Temporal lets a workflow end as cancelled only once a client has asked for that, as the last activity did.
    if workflow.cancellation_reason() is None:
        await workflow.sleep(_CANCELLATION_WAIT)
        return outcome
    raise asyncio.CancelledError


def _summary(command: Command) -> str:
    return f"{_SUMMARIES[command.do]} {command.summary}".strip()


async def _local(activity: str, argument: JobRef | Abandon, command: Command) -> Command:
    following: Command = await workflow.execute_local_activity(
        activity,
        argument,
        result_type=Command,
        start_to_close_timeout=_LOCAL_TIMEOUT,
        retry_policy=_RETRIES,
        summary=_summary(command),
    )
    return following


async def _decide_elsewhere(queue: str, job: JobRef) -> Command:
    """Histories of release 0.1 hold these commands."""
    try:
        following: Command = await workflow.execute_activity(
            "decide",
            job,
            result_type=Command,
            task_queue=queue,
            schedule_to_start_timeout=_DECISION_PICKUP,
            start_to_close_timeout=_DECISION_TIMEOUT,
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except ActivityError as error:
        if is_cancelled_exception(error):
            raise
        return await _local("escalate", job, Command("decide"))
    return following


async def _perform(command: Command, job: JobRef) -> Command:
    if command.queue:
        return await _decide_elsewhere(command.queue, job)
    # Local activities are cheap but have no heartbeat, so none that writes or asks the LLM is local.
    if command.do not in ("plan", "execute"):
        return await _local(command.do, job, command)
    following: Command = await workflow.execute_activity(
        command.do,
        job,
        result_type=Command,
        start_to_close_timeout=timedelta(seconds=command.timeout),
        heartbeat_timeout=timedelta(seconds=command.heartbeat_timeout),
        summary=_summary(command),
        retry_policy=_RETRIES,
    )
    return following
