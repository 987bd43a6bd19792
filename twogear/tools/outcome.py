"""How one attempt at a call ended, told apart by what may have happened, and its time limit."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from twogear.engine.redaction import without_credentials
from twogear.engine.regexes import Matcher, TooSlow
from twogear.engine.spec.catalog import Tool

Status = Literal["ok", "refused", "unsent", "error", "timeout"]

MAX_ERROR_CHARACTERS = 4000
PROGRESS_FACTOR = 10
"""A call that keeps reporting progress may run for this many times its time-out."""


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
    late: "asyncio.Future[Outcome] | None" = field(default=None, compare=False, repr=False)
    """After a time-out, what a call that runs on comes to in the end."""

    def changed(self, change: "Callable[[Outcome], Outcome]") -> "Outcome":
        """With the change made to it, and to its late outcome when that comes."""

        async def later(late: asyncio.Future[Outcome]) -> Outcome:
            return change(await late)

        return replace(change(self), late=self.late and asyncio.ensure_future(later(self.late)))


def failed(status: Status, text: str) -> Outcome:
    kept = without_credentials(text[: 2 * MAX_ERROR_CHARACTERS])
    if max(len(text), len(kept)) > MAX_ERROR_CHARACTERS:
        kept = f"{kept[:MAX_ERROR_CHARACTERS]} [cut: {len(text)} characters in all]"
    return Outcome(status, error=kept)


class Deadline:
    """A time-out that each report of progress starts afresh, up to a cap. Any thread may renew it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.start()

    def start(self) -> None:
        self._began = self._renewed = time.monotonic()

    def renew(self) -> None:
        self._renewed = time.monotonic()

    def left(self) -> float:
        return min(self._renewed + self._seconds, self._cap) - time.monotonic()

    @property
    def _cap(self) -> float:
        return self._began + PROGRESS_FACTOR * self._seconds

    def missed(self, tool: Tool) -> Outcome:
        if self._renewed + self._seconds <= self._cap:
            return Outcome("timeout", error=f"{tool.name} gave no answer within {self._seconds:g} s")
        most = PROGRESS_FACTOR * self._seconds
        return Outcome(
            "timeout", error=f"{tool.name} reported progress, but gave no answer within {most:g} s"
        )


def is_harmless(tool: Tool, own_text: str) -> bool:
    """Only for the tool's own words: a proxy's "404 not found" says nothing about what the tool did."""
    matcher = Matcher(len(own_text))
    try:
        return any(matcher.search(pattern, own_text) for pattern in tool.rules.harmless_errors)
    except TooSlow:
        return False


Result = TypeVar("Result")

_abandoned: set[asyncio.Task[Any]] = set()
"""The event loop holds its tasks only weakly."""


class Overdue(Exception):
    """Not a TimeoutError, which the work itself may raise."""


async def within(deadline: Deadline, work: Coroutine[Any, Any, Result]) -> Result:
    deadline.start()
    task = asyncio.create_task(work)
    try:
        while not task.done() and (left := deadline.left()) > 0:
            await asyncio.wait([task], timeout=left)
        done = task.done()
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
