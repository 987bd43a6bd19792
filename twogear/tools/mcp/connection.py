"""One connection to an MCP server, from its start to its end. It is never reopened."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import mcp_types
from mcp import Client

from twogear.tools.mcp.transport import Http, Stdio
from twogear.tools.outcome import Deadline, within

_GOODBYE_SECONDS = 3.0


class Connection:
    """A task of its own holds the client open, since only the task that entered a client may leave it."""

    client: Client
    """Set once `opened` has returned no error."""

    def __init__(self, transport: Stdio | Http, start_timeout: float) -> None:
        self.transport = transport
        self.tools: dict[str, mcp_types.Tool] = {}
        self.listed_at = -math.inf
        """When the listing in `tools` was asked for."""
        self.changed_at = -math.inf
        """When the server last gave reason to list again."""
        self.usable = False
        self._users = 0
        self._error: BaseException = TimeoutError()
        self._settled = asyncio.Event()
        self._ending = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = asyncio.create_task(self._hold())

    async def opened(self) -> BaseException | None:
        """Waits for the first listing, or for the error that prevented it."""
        await self._settled.wait()
        return None if self.usable else self._error

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self.usable:
                self.retire()

    def retire(self) -> None:
        """Takes no new calls, and closes once those in flight have ended."""
        self.usable = False
        if not self._users:
            self.close()

    def close(self) -> None:
        self._end()
        grace = _GOODBYE_SECONDS if self._settled.is_set() else 0
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + grace)

    def doubt_listing(self) -> None:
        self.changed_at = time.monotonic()

    async def relist(self, timeout: float) -> None:
        await within(Deadline(timeout), self._list())

    async def _list(self) -> None:
        asked_at = time.monotonic()
        tools: dict[str, mcp_types.Tool] = {}
        cursors: set[str | None] = set()
        cursor = None
        while cursor not in cursors:  # The last page's cursor is None, like the first's.
            cursors.add(cursor)
            page = await self.client.list_tools(cursor=cursor)
            tools.update({tool.name: tool for tool in page.tools})
            cursor = page.next_cursor or None
        if asked_at >= self.listed_at:
            self.tools, self.listed_at = tools, asked_at

    def _end(self) -> None:
        self.usable = False
        self._ending.set()

    async def _hold(self) -> None:
        # Results are not validated: that would report a write that has happened as a failure.
        self.client = Client(
            self.transport.open(self._end),
            cache=None,
            validate_tool_results=False,
            message_handler=self._on_message,
        )
        try:
            with self._scope:
                async with self.client, anyio.create_task_group() as tasks:
                    await self._list()
                    if not self._ending.is_set():
                        self._scope.deadline = math.inf
                        self.usable = True
                        self._settled.set()
                        tasks.start_soon(self._listen)
                        await self._ending.wait()
                    self._error = ConnectionAbortedError(0, "it closed the connection")
                    tasks.cancel_scope.cancel()
        except Exception as error:
            self._error = _first_leaf(error)
        finally:
            self._end()
            self._settled.set()

    async def _on_message(self, message: Any) -> None:
        if isinstance(message, mcp_types.ToolListChangedNotification):
            self.doubt_listing()

    async def _listen(self) -> None:
        """Newer servers announce changes only to subscribers. Without them, listings still expire."""
        offers = self.client.server_capabilities.tools
        if offers and offers.list_changed:
            with suppress(Exception):
                async with self.client.listen(tools_list_changed=True) as changes:
                    async for _ in changes:
                        self.doubt_listing()


def _first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
