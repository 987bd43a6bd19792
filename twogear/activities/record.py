"""record: bring the audit up to date after a wait, or close it when the workflow cannot go on."""

from twogear.activities.runtime import Runtime
from twogear.engine.job import machine
from twogear.engine.job.commands import Abandon, JobRef
from twogear.engine.job.state import Ending
from twogear.engine.job.transitions import JobChange


async def record(runtime: Runtime, ref: JobRef) -> JobChange:
    # Opening a job is all it takes: that reads any answer, and records an expiry or an ending.
    async with runtime.edit(ref) as edit:
        return edit.job


async def abandon(runtime: Runtime, request: Abandon) -> JobChange:
    async with runtime.edit(request.job) as edit:
        if request.status == "cancelled":
            machine.request_cancel(edit.job, request.reason, by=None)
        elif not edit.job.state.ended:
            error = "The job could not go on. See the worker's log, and the workflow's history in Temporal."
            machine.end(edit.job, Ending(request.status, request.reason, error=error))
    return edit.job
