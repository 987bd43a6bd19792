"""A Temporal worker's lifetime."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from temporalio.worker import Worker

from twogear.faults import log


@dataclass(frozen=True)
class Running:
    system1: str
    """What System 1 will act on, in a sentence."""
    failed: asyncio.Future[None]
    """Done only if the worker has died."""


@asynccontextmanager
async def running(worker: Worker, chores: Awaitable[None], system1: str) -> AsyncIterator[Running]:
    """Run the worker, and its endless chores beside it. Leaving the block lets its activities finish."""
    working, tending = asyncio.ensure_future(worker.run()), asyncio.ensure_future(chores)
    try:
        yield Running(system1, working)
    finally:
        tending.cancel()
        await asyncio.gather(tending, return_exceptions=True)
        if not working.done():
            patience = "Waiting for calls in flight. Interrupting now would leave a write's outcome unknown."
            notice = asyncio.get_running_loop().call_later(2, log.warning, patience)
            await worker.shutdown()
            notice.cancel()
        await asyncio.gather(working, return_exceptions=True)
