"""All that a client method may await. This is what lets one implementation serve both clients."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from twogear.client.transport import Transport

T = TypeVar("T")


class Io(Protocol):
    async def send(
        self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any
    ) -> Any: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run(self, work: Callable[[], T]) -> T:
        """Do something that blocks, such as reading the agent's file."""


class AsyncIo:
    def __init__(self, api: Transport) -> None:
        self._api = api

    async def send(self, *request: Any, **options: Any) -> Any:
        return await self._api.send_async(*request, **options)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)


class BlockingIo:
    """It never suspends, so it needs no event loop, and works in any thread and inside a running loop."""

    def __init__(self, api: Transport) -> None:
        self._api = api

    async def send(self, *request: Any, **options: Any) -> Any:
        return self._api.send(*request, **options)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def run(self, work: Callable[[], T]) -> T:
        return work()


def finish(work: Awaitable[T]) -> T:
    """Run a method that awaits only `BlockingIo`."""
    try:
        next(work.__await__())
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("A client method awaited something other than its Io.")
