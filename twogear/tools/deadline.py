"""A time limit that holds even if the work is slow to cancel, or refuses to."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_abandoned: set[asyncio.Task[Any]] = set()
"""The event loop holds its tasks only weakly."""


class Overdue(Exception):
    """Not a TimeoutError, which the work itself may raise."""


async def within(seconds: float, work: Coroutine[Any, Any, Result]) -> Result:
    task = asyncio.create_task(work)
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()
        _abandoned.add(task)
        task.add_done_callback(_forget)
    if not done:
        raise Overdue
    return task.result()


def _forget(task: asyncio.Task[Any]) -> None:
    _abandoned.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would log it, with whatever secret its text holds.
