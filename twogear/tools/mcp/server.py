"""One MCP server of an agent: keeps a working connection to it, and sends each call once."""

import asyncio
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import httpx2
import mcp_types
from mcp.shared.exceptions import SessionNotFoundError

from twogear.engine.arguments.amounts import as_digits
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import Unavailable
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.tools.mcp import results
from twogear.tools.mcp.attachments import Attachments
from twogear.tools.mcp.connection import Connection
from twogear.tools.mcp.transport import EXACT, Http, Stdio, silence_library_logs
from twogear.tools.outcome import PROGRESS_FACTOR, Deadline, Outcome, Overdue, failed, within
from twogear.tools.python.parameters import Context
from twogear.tools.schemas import IDEMPOTENCY_KEY, takes_key
from twogear.tools.workspace import Files

LISTING_LIFE_SECONDS = 3.0
PROBE_SECONDS = 5.0
"""A server that cannot list its tools in this time counts as hung."""
MIN_START_SECONDS = 20.0
"""A short `timeout` is meant for calls; starting an interpreter on a busy machine takes longer."""
_LATE_SECONDS = 300.0
"""After its time-out, a write's answer is awaited for at least this long."""


class McpServer:
    def __init__(
        self, name: str, spec: McpSpec, folder: Path, files: Files | None, oauth: httpx2.Auth | None
    ) -> None:
        silence_library_logs()
        self._name, self._spec, self._folder = name, spec, folder
        self._files, self._oauth = files, oauth
        self._connection: Connection | None = None
        self._unfinished: set[Connection] = set()
        self._refreshing: asyncio.Task[Connection | str] | None = None
        self._late: set[asyncio.Future[Outcome]] = set()
        self._closed = False

    @property
    def awaits_answers(self) -> bool:
        return bool(self._late)

    async def start(self) -> None:
        await self._connected()

    async def close(self) -> None:
        self._closed = True
        tasks: list[asyncio.Task[Any]] = [connection.task for connection in self._unfinished]
        for connection in self._unfinished:
            connection.close()
        if self._refreshing:
            tasks.append(self._refreshing)
        if tasks:
            await asyncio.wait(tasks)  # Unlike gather, it lets them finish if we are cancelled.

    def offered(self) -> list[tuple[Descriptor, dict[str, Any]]]:
        listing = self._connection.tools.values() if self._connection else ()
        return [
            (results.descriptor_of(listed, self._spec.prefix), results.hints_of(listed)) for listed in listing
        ]

    async def current(self, name: str, *, fresh: bool) -> Descriptor | None:
        connection = await self._connected(time.monotonic() - (0 if fresh else LISTING_LIFE_SECONDS))
        listed = self._listed(connection, name)
        return results.descriptor_of(listed, self._spec.prefix) if listed else None

    def _listed(self, connection: Connection, name: str) -> mcp_types.Tool | None:
        prefix = self._spec.prefix
        return connection.tools.get(name.removeprefix(prefix)) if name.startswith(prefix) else None

    async def call(self, tool: Tool, args: dict[str, Any], context: Context, deadline: Deadline) -> Outcome:
        try:
            # What the transport cannot encode would end the connection, and every call on it.
            json.dumps(args, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, TypeError, RecursionError):
            return failed("refused", "Invalid arguments: they are not JSON in valid Unicode")
        try:
            async with asyncio.timeout(tool.timeout):
                connection = await self._connected()
        except Unavailable as error:
            return failed("unsent", str(error))
        except TimeoutError:
            return failed("unsent", f"MCP server {self._name} was not ready within {tool.timeout:g} s")
        listed = self._listed(connection, tool.name)
        if listed is None:
            connection.doubt_listing()
            return failed("unsent", f"MCP server {self._name} no longer offers {tool.name}")
        attempt = asyncio.ensure_future(self._attempt(connection, tool, listed, args, context))
        try:
            return await within(deadline, _shielded(attempt))
        except Overdue:
            # Slow or hung? The listing that must now precede the next call finds out.
            connection.doubt_listing()
            if tool.rules.effect == "read":
                attempt.cancel()
                return deadline.missed(tool)
        except BaseException:
            attempt.cancel()
            raise
        # A cancellation would not undo a write, and the server would then keep its answer to itself.
        late = asyncio.ensure_future(_late(attempt, tool, deadline))
        self._late.add(late)
        late.add_done_callback(self._late.discard)
        return replace(deadline.missed(tool), late=late)

    async def _attempt(
        self,
        connection: Connection,
        tool: Tool,
        listed: mcp_types.Tool,
        args: dict[str, Any],
        context: Context,
    ) -> Outcome:
        with connection.in_use():
            try:
                result = await _send(connection, listed, _exact(tool, args), context)
            except Exception as error:
                connection.doubt_listing()
                if isinstance(error, SessionNotFoundError):
                    connection.retire()
                return results.outcome_of_error(tool, listed, error, over_http=self._spec.url is not None)
        return await results.outcome_of_result(tool, listed, result, Attachments(self._files, context))

    async def _connected(self, listed_since: float = float("-inf")) -> Connection:
        """A working connection, whose listing is no older than `listed_since` or the last doubt."""
        connection = self._connection
        if connection:
            listed_since = max(listed_since, connection.changed_at)
        while not (connection and connection.usable and connection.listed_at >= listed_since):
            # One task serves all who wait, and goes on if they give up.
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._refresh())
            refreshed = await asyncio.shield(self._refreshing)
            if isinstance(refreshed, str) or not refreshed.usable:
                cause = refreshed if isinstance(refreshed, str) else "it keeps closing. Check its logs"
                raise Unavailable(f"MCP server {self._name} is unavailable: {cause}")
            connection = refreshed
        return connection

    async def _refresh(self) -> Connection | str:
        """Lists again, on a new connection if the old one cannot. Returns the cause if neither works."""
        if (old := self._connection) and old.usable:
            try:
                await old.relist(PROBE_SECONDS)
            except Exception:
                old.retire()
            if old.usable:
                return old
        if self._closed:
            return "the worker is stopping. Try again once it is back"
        transport = Stdio(self._spec, self._folder) if self._spec.command else Http(self._spec, self._oauth)
        new = Connection(transport, max(self._spec.timeout, MIN_START_SECONDS))
        self._unfinished.add(new)
        new.task.add_done_callback(lambda _: self._unfinished.discard(new))
        if error := await new.opened():
            return transport.explain(error)
        self._connection = new
        return new


async def _shielded(attempt: asyncio.Future[Outcome]) -> Outcome:
    return await asyncio.shield(attempt)


async def _late(attempt: asyncio.Future[Outcome], tool: Tool, deadline: Deadline) -> Outcome:
    try:
        return await asyncio.wait_for(attempt, max(_LATE_SECONDS, PROGRESS_FACTOR * tool.timeout))
    except TimeoutError:
        return deadline.missed(tool)


def _exact(tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    """Most servers read a number as a float, so a long amount goes as text if the tool takes that."""
    schema = tool.descriptor.input_schema
    if (spelled := as_digits(args, schema)) is not args and argument_fault(spelled, schema) is None:
        args = spelled
    return dict(EXACT.put(args))


async def _send(
    connection: Connection, listed: mcp_types.Tool, args: dict[str, Any], context: Context
) -> Any:
    if takes_key(listed.input_schema):
        args = args | {IDEMPOTENCY_KEY: context.idempotency_key}
    meta = {IDEMPOTENCY_KEY: context.idempotency_key, "job_id": context.job_id, "tenant": context.tenant}

    async def report(progress: float, total: float | None, message: str | None) -> None:
        context.progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

    # The session's method sends once. Client.call_tool sends again when the server asks for input
    # or reports a header mismatch.
    return await connection.client.session.call_tool(
        listed.name, args, progress_callback=report, meta=cast(Any, meta), allow_input_required=True
    )
