"""A capacity that tenants share fairly."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Shares:
    """A semaphore that no tenant can use up.

    One tenant may take all `shared` slots. Another still gets `guaranteed` slots at once, above that number,
    and each slot that comes free goes to the waiting tenant that has the fewest.
    """

    def __init__(self, *, shared: int, guaranteed: int) -> None:
        self._shared, self._guaranteed = shared, guaranteed
        self._held: Counter[str] = Counter()
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}

    def demand(self) -> int:
        """The slots that are held or waited for."""
        return self._held.total() + sum(map(len, self._queues.values()))

    def waiting(self, tenant: str) -> int:
        return len(self._queues.get(tenant, ()))

    @asynccontextmanager
    async def slot(self, tenant: str, *, timeout: float | None = None) -> AsyncIterator[None]:
        """Raises TimeoutError if the turn does not come in time."""
        if tenant not in self._queues and self._has_room(tenant):
            self._held[tenant] += 1
        else:
            await self._wait(tenant, timeout)
        try:
            yield
        finally:
            self._release(tenant)

    def _has_room(self, tenant: str) -> bool:
        return self._held[tenant] < self._guaranteed or self._held.total() < self._shared

    async def _wait(self, tenant: str, timeout: float | None) -> None:
        turn = asyncio.Future[None]()
        self._queues.setdefault(tenant, deque()).append(turn)
        try:
            async with asyncio.timeout(timeout):
                await asyncio.shield(turn)
        except BaseException:
            if turn.done():  # It came in the same moment.
                self._release(tenant)
            else:
                self._leave_queue(tenant, turn)
            raise

    def _leave_queue(self, tenant: str, turn: asyncio.Future[None]) -> None:
        self._queues[tenant].remove(turn)
        if not self._queues[tenant]:
            del self._queues[tenant]

    def _release(self, tenant: str) -> None:
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        if self._queues and self._has_room(poorest := min(self._queues, key=self._held.__getitem__)):
            turn = self._queues[poorest][0]
            self._leave_queue(poorest, turn)
            self._held[poorest] += 1
            turn.set_result(None)
