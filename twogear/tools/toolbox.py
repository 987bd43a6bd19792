"""All the tools of one agent, behind one way to describe and call them."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import ToolError
from twogear.engine.paths import MissingValue, look_up
from twogear.engine.redaction import HIDDEN, Redactor, credentials_among, without_credentials
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.faults import log
from twogear.tools.outcome import Deadline, Outcome, failed
from twogear.tools.python.call import call_function
from twogear.tools.python.declaration import Context, PythonTool
from twogear.tools.secrets import Secrets, credentials_of
from twogear.tools.workspace import Files

if TYPE_CHECKING:
    from twogear.tools.mcp.server import McpServer
    from twogear.tools.mcp.users import PerUserServer


@dataclass(frozen=True)
class Offer:
    descriptor: Descriptor
    server: str | None = None
    hints: dict[str, Any] = field(default_factory=dict)
    """MCP annotations such as `readOnlyHint`. They are the server's claims, never authority."""


class Toolbox:
    """Holds the MCP servers open while it is entered. It keeps no record, and never repeats a call."""

    def __init__(
        self,
        functions: Sequence[PythonTool],
        servers: Mapping[str, McpSpec],
        folder: Path,
        *,
        secrets: Secrets | None = None,
        files: Files | None = None,
    ) -> None:
        """`files` takes the images and other files that MCP tools return."""
        self._functions = list(functions)
        self._by_name = {function.descriptor.name: function for function in functions}
        self._specs, self._folder = servers, folder
        self._servers: dict[str, McpServer | PerUserServer] = {}
        self._secrets, self._files = secrets or Secrets(), files
        self._checked_paths: set[tuple[str, str]] = set()
        configured = [each for spec in servers.values() for each in credentials_of(spec)]
        known = dict.fromkeys([*credentials_among(os.environ), *configured], HIDDEN)
        given = {value: shown for shown, value in self._secrets.values.items()}
        self._for_errors = Redactor(known | given)
        # A password like "postgres" is also ordinary data, which a result must keep.
        long = {value: HIDDEN for value in known if len(value) >= 16}
        self._for_results = Redactor(long | {value: given[value] for value in given if len(value) >= 8})
        self._for_echoes = Redactor(long | given)

    async def __aenter__(self) -> Self:
        if not self._specs:
            return self
        from twogear.tools.mcp.users import server_for  # mcp is slow to import.

        self._servers = {
            name: server_for(name, spec, self._folder, self._files) for name, spec in self._specs.items()
        }
        try:
            await asyncio.gather(*(server.start() for server in self._servers.values()))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))

    def offered(self) -> list[Offer]:
        """Every tool as last listed, allowed or not. Two sources may offer the same name."""
        offers = [Offer(function.descriptor) for function in self._functions]
        for name, server in self._servers.items():
            offers += [Offer(descriptor, name, hints) for descriptor, hints in server.offered()]
        return offers

    async def current(self, tool: Tool, *, fresh: bool = False) -> Descriptor | None:
        """What the tool says about itself now, or None if it is gone. Raises Unavailable.

        A server's listing is kept for a few seconds, unless `fresh` is set.
        """
        if tool.server is None:
            function = self._by_name.get(tool.name)
            return function.descriptor if function else None
        server = self._servers.get(tool.server)
        return await server.current(tool.name, fresh=fresh) if server else None

    async def call(self, tool: Tool, args: dict[str, Any], context: Context) -> Outcome:
        """Makes one attempt, and raises nothing but cancellation.

        A server that has to be restarted first gets `tool.timeout` for that too, so that no write is
        sent with only a moment left to answer.
        """
        try:
            filled = self._secrets.fill((tool.name,), args)
        except ToolError as error:
            return failed("refused", str(error))
        if filled != args and argument_fault(filled, tool.descriptor.input_schema):
            return failed(
                "refused", f"A credential does not fit the schema of {tool.name}. Check its variable"
            )
        loop, deadline, listener = asyncio.get_running_loop(), Deadline(tool.timeout), context.on_progress

        def on_progress(text: str) -> None:
            deadline.renew()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(listener, without_credentials(self._for_errors.text(text)))

        context = replace(context, on_progress=on_progress)
        try:
            outcome = await self._send(tool, filled, context, deadline)
        except asyncio.CancelledError:
            context.cancellation.set()
            raise
        if outcome.status == "timeout":
            context.cancellation.set()
        redactor = self._for_results if filled == args else self._for_echoes
        return outcome.changed(lambda each: self._finished(tool, each, redactor))

    async def _send(self, tool: Tool, args: dict[str, Any], context: Context, deadline: Deadline) -> Outcome:
        if tool.server is None and (function := self._by_name.get(tool.name)):
            return await call_function(function, tool, args, context, deadline)
        if tool.server is not None and (server := self._servers.get(tool.server)):
            return await server.call(tool, args, context, deadline)
        return failed("unsent", f"This worker has no tool {tool.name}. Restore it in the agent file")

    def _finished(self, tool: Tool, outcome: Outcome, redactor: Redactor) -> Outcome:
        if outcome.status == "ok":
            self._check_trusted_paths(tool, outcome.value)
        return Outcome(outcome.status, redactor.value(outcome.value), self._for_errors.value(outcome.error))

    def _check_trusted_paths(self, tool: Tool, result: Any) -> None:
        """A misspelt path would silently leave its field untrusted. Each is judged once, on a result with content."""
        for path in tool.rules.trusted if result else ():
            if (tool.name, path) not in self._checked_paths:
                self._checked_paths.add((tool.name, path))
                try:
                    look_up(path, result)
                except MissingValue:
                    log.warning(
                        "The `trusted` path %s matches nothing in what %s returned, so that field is not trusted. "
                        "Correct the path, unless the field is optional.",
                        *(path, tool.name),
                    )
