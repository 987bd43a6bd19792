"""Waiting for jobs to move, for every route that holds a request open."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import JobRef
from twogear.engine.job.transitions import JobChange
from twogear.faults import log_fault
from twogear.store.database import Database

_TICK_SECONDS = 0.02
_SLOWEST_TICKS = 8


@dataclass(frozen=True)
class Progress:
    records: int
    status: str
    """A parent counts as running while a descendant is."""


Wanted = Callable[[Progress], bool]


def paused(progress: Progress) -> bool:
    return progress.status != "running"


def ended(progress: Progress) -> bool:
    return progress.status not in ("running", "waiting")


Until = Literal["paused", "ended"]
WANTED: dict[Until, Wanted] = {"paused": paused, "ended": ended}


@dataclass(eq=False)
class _Waiter:
    wanted: Wanted
    since: float = field(default_factory=time.monotonic)
    woken: asyncio.Event = field(default_factory=asyncio.Event)
    worker_is_here: bool = False

    def period(self, now: float) -> int:
        """Ticks between looks. Most jobs are short, so they are few at first. Powers of two let looks coincide."""
        age = math.inf if self.worker_is_here else now - self.since
        return 1 if age < 0.1 else 2 if age < 0.4 else 4 if age < 1 else _SLOWEST_TICKS


class Watcher:
    """A commit in this process wakes its waiters at once. One shared query finds those of other processes.

    NOTIFY would save that query, but it makes all commits take turns, and pooling proxies drop it.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: dict[str, set[_Waiter]] = {}
        self._polling: asyncio.Task[None] | None = None
        self._joined = asyncio.Event()
        self.closed = False

    def close(self) -> None:
        """The server is stopping. Those who wait are sent away, to ask again elsewhere."""
        self.closed = True
        for waiter in itertools.chain(*self._waiters.values()):
            waiter.woken.set()
        if self._polling:
            self._polling.cancel()

    async def wait(self, job: JobRef, wanted: Wanted, seconds: float) -> bool:
        """False if the time ran out, or the server is stopping."""
        if self.closed or seconds <= 0:
            return False
        waiters = self._waiters.setdefault(job.uid, set())
        waiters.add(waiter := _Waiter(wanted))
        self._joined.set()
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await waiter.woken.wait()
            return waiter.woken.is_set() and not self.closed
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[job.uid]

    def committed(self, job: JobChange) -> None:
        """Any thread may call this: a process can run several stacks, each on a loop of its own."""
        state = job.state
        if state.uid in self._waiters and self._polling:
            # Only the query can tell when all of a parent's children wait.
            progress = Progress(state.records, "running" if state.held == "children" else state.status)
            self._polling.get_loop().call_soon_threadsafe(self._tell, state.uid, progress, True)

    def _tell(self, uid: str, progress: Progress, from_here: bool = False) -> None:
        for waiter in self._waiters.get(uid, ()):
            waiter.worker_is_here |= from_here
            if waiter.wanted(progress):
                waiter.woken.set()

    async def _poll(self) -> None:
        tick = 0
        while self._waiters:
            tick += await self._sleep(min(self._periods().values()), tick)
            due = [uid for uid, period in self._periods().items() if tick % period == 0]
            try:
                if due:
                    await self._look_at(due)
            except Exception as error:
                if not isinstance(error, Unavailable):
                    log_fault("Watching jobs", error)
                await asyncio.sleep(1)

    def _periods(self) -> dict[str, int]:
        now = time.monotonic()
        return {uid: min(each.period(now) for each in waiters) for uid, waiters in self._waiters.items()}

    async def _sleep(self, period: int, tick: int) -> int:
        """Until the next look that is due, or a tick after a new waiter has come. Gives the ticks that passed."""
        ticks, began = period - tick % period, time.monotonic()
        self._joined.clear()
        if ticks > 1:
            try:
                async with asyncio.timeout(ticks * _TICK_SECONDS):
                    await self._joined.wait()
            except TimeoutError:
                return ticks
        await asyncio.sleep(_TICK_SECONDS)
        return min(max(round((time.monotonic() - began) / _TICK_SECONDS), 1), ticks)

    async def _look_at(self, uids: list[str]) -> None:
        for uid, progress in (await self.progress(uids)).items():
            self._tell(uid, progress)

    async def progress(self, uids: list[str]) -> dict[str, Progress]:
        rows = await self._database.read("SELECT uid::text, records, status FROM job_progress($1)", uids)
        return {uid: Progress(records, status) for uid, records, status in rows}
