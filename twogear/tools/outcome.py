"""How one attempt at a call ended, told apart by what may have happened, and its time limit."""

import asyncio
import re
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from twogear.engine.spec.catalog import Tool

Status = Literal["ok", "refused", "unsent", "error", "timeout"]

MAX_ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class Outcome:
    status: Status
    """
    ok: `value` is the result.
    refused: the tool said no, and nothing happened. Repeating the call would not help.
    unsent: the call never reached the tool, so it is safe to send again whatever its effect.
    error: the call may have taken effect.
    timeout: the call may have taken effect, and may still be running.
    """
    value: Any = None
    """Plain JSON."""
    error: str | None = None
    """May hold secrets, like the arguments and the value: store it as content, and never log it."""


def failed(status: Status, text: str) -> Outcome:
    if len(text) > MAX_ERROR_CHARACTERS:
        text = f"{text[:MAX_ERROR_CHARACTERS]} [cut: {len(text)} characters in all]"
    return Outcome(status, error=text)


def timed_out(tool: Tool) -> Outcome:
    return Outcome("timeout", error=f"{tool.name} gave no answer within {tool.timeout:g} s")


def is_harmless(tool: Tool, own_text: str) -> bool:
    """Only for the tool's own words: a proxy's "404 not found" says nothing about what the tool did."""
    return any(re.search(pattern, own_text) for pattern in tool.rules.harmless_errors)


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
