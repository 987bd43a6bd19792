"""The one loop that drives a job: commit what is about to be done, do it, record what came of it.

Steps share an activity, since a trip through Temporal costs more CPU than they do. That loses nothing:
a call's records commit before it is made, and another worker goes on from the last commit.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from temporalio import activity

from twogear.activities.runtime import Runtime, Step, Work
from twogear.engine.errors import Unavailable
from twogear.engine.job import machine, steps
from twogear.engine.job.commands import Activity, JobRef
from twogear.store.journal import Edit

# For how long an activity begins further work. It is at most half of the heartbeat time-out, or of a local
# activity's workflow task, so that none is begun by an activity that Temporal has given up on.
SHARED_SECONDS = 3.0
# A long run of skipped or blocked calls goes on in the next commit, and holds no lock or event loop for long.
_SLICE_SECONDS = 0.25
_QUICK_SECONDS, _QUICK_WHEN_BUSY_SECONDS = 0.1, 1.0
_LONGEST_LOCAL_CALL = 60.0


@dataclass
class _Run:
    """One activity's share of a job."""

    name: Activity
    deadline: float
    doing: str | None = None
    """The work under way: `decide`, `plan`, or a tool's name after `call `."""


class Driver:
    def __init__(self, runtime: Runtime, begin: Mapping[Activity, Step]) -> None:
        """`begin` has the step that begins each kind of work."""
        self._runtime, self._begin = runtime, begin
        self._runs: dict[JobRef, asyncio.Future[Edit]] = {}
        self._quick: set[str | None] = set()

    async def drive(self, ref: JobRef, name: Activity) -> Edit:
        """Gives the last commit."""
        # Temporal may give up on an attempt that is only slow. Its work goes on, and the answer is
        # recorded; a retry that lands on this worker waits for it.
        if ref not in self._runs:
            silence = activity.info().heartbeat_timeout
            seconds = min(SHARED_SECONDS, silence.total_seconds() / 2) if silence else SHARED_SECONDS
            self._runs[ref] = asyncio.ensure_future(self._loop(ref, _Run(name, time.monotonic() + seconds)))
            self._runs[ref].add_done_callback(partial(self._forget, ref))
        return await asyncio.shield(self._runs[ref])

    def _forget(self, ref: JobRef, done: asyncio.Future[Edit]) -> None:
        del self._runs[ref]
        if not done.cancelled():
            done.exception()  # Marks it as seen, or asyncio would log its text.

    async def _loop(self, ref: JobRef, run: _Run) -> Edit:
        committing = time.monotonic()
        async with self._runtime.edit(ref) as edit:
            work = await self._go_on(run, None, edit)
        while work:
            began = time.monotonic()
            record = await work()
            # On a busy worker everything takes long, as the last commit shows. More trips would make it busier.
            allowed = min(_QUICK_SECONDS + 2 * (began - committing), _QUICK_WHEN_BUSY_SECONDS)
            committing = time.monotonic()
            (self._quick.add if committing - began < allowed else self._quick.discard)(run.doing)
            edit, work = await self._commit(ref, run, record)
        return edit

    async def _commit(self, ref: JobRef, run: _Run, record: Step | None) -> tuple[Edit, Work | None]:
        try:
            return await self._runtime.commit_with_retry(ref, partial(self._go_on, run, record))
        except Exception as error:
            # A fault in what follows from an answer must not lose the answer.
            if record and not isinstance(error, Unavailable):
                await self._runtime.commit_with_retry(ref, record)
            raise

    async def _go_on(self, run: _Run, record: Step | None, edit: Edit) -> Work | None:
        """In one commit: the last work's answer, the steps that follow from it, and the next work's claim."""
        job, work = edit.job, await record(edit) if record else None
        until = time.monotonic() + _SLICE_SECONDS
        while work is None and not job.state.ended:
            while steps.take(job, await edit.terms()):
                if time.monotonic() > until:
                    machine.settle(job)
                    return None
            due = machine.due(job.state, job.now)
            if due is None or job.pause or not await self._may_begin(run, due, edit):
                break
            began = time.monotonic()
            work = await self._begin[due](edit)
            if due == "decide":  # Waiting for it held up no other job.
                until += time.monotonic() - began
        return work

    async def _may_begin(self, run: _Run, due: Activity, edit: Edit) -> bool:
        """Slow work gets an activity of its own kind, with heartbeats, and only `execute` ever writes."""
        state, is_own = edit.job.state, due == run.name
        if (run.doing or not is_own) and (time.monotonic() > run.deadline or activity.is_worker_shutdown()):
            return False
        if due == "execute":
            call = state.calls[0]
            tool, doing = (
                (await edit.terms()).definition.tools[call.exchange.tool],
                f"call {call.exchange.tool}",
            )
            is_read = (
                call.phase == "allowed"
                and tool.rules.effect == "read"
                and tool.timeout <= _LONGEST_LOCAL_CALL
            )
            fits = is_own or (is_read and doing in self._quick)
        else:
            doing = due
            fits = is_own or due == "decide" or (run.name == "execute" and doing in self._quick)
        run.doing = doing if fits else run.doing
        return fits
