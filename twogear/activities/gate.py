"""gate: judge the job's next call under the live policy."""

import time

from twogear.activities.runtime import Runtime
from twogear.engine.job import gate as engine
from twogear.engine.job import interpreter, machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.transitions import JobChange
from twogear.store.journal import Edit

# A long run of skipped or blocked calls goes on in the next activity, and holds no lock or event loop for long.
_SLICE_SECONDS = 0.25


async def judge_due_calls(runtime: Runtime, edit: Edit) -> None:
    """Other activities end with this, so that a proposal and its verdict share one commit."""
    job = edit.job
    machine.settle(job)
    deadline = time.monotonic() + _SLICE_SECONDS
    while machine.due(job.state, job.now) == "gate" and time.monotonic() < deadline:
        if job.state.calls[0].phase == "playing":
            interpreter.advance(job, await runtime.pinned(edit), edit.policy_version)
            machine.settle(job)
            continue
        policy = await runtime.versions.policy(edit.connection, edit.policy_version)
        engine.gate(job, await runtime.pinned(edit), policy, edit.tenant)
        machine.settle(job)


async def gate(runtime: Runtime, ref: JobRef) -> JobChange:
    async with runtime.edit(ref) as edit:
        await judge_due_calls(runtime, edit)
    return edit.job
