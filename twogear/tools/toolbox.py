"""All the tools of one agent, behind one way to describe and call them."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.tools.outcome import Outcome, failed
from twogear.tools.python.call import call_function
from twogear.tools.python.declaration import Context, PythonTool

if TYPE_CHECKING:
    from twogear.tools.mcp.server import McpServer


@dataclass(frozen=True)
class Offer:
    descriptor: Descriptor
    server: str | None = None
    hints: dict[str, Any] = field(default_factory=dict)
    """MCP annotations such as `readOnlyHint`. They are the server's claims, never authority."""


class Toolbox:
    """Holds the MCP servers open while it is entered. It keeps no record, and never repeats a call."""

    def __init__(self, functions: Sequence[PythonTool], servers: Mapping[str, McpSpec], folder: Path) -> None:
        self._functions = list(functions)
        self._by_name = {function.descriptor.name: function for function in functions}
        self._specs, self._folder = servers, folder
        self._servers: dict[str, McpServer] = {}

    async def __aenter__(self) -> Self:
        if not self._specs:
            return self
        from twogear.tools.mcp.server import McpServer  # mcp is slow to import.

        self._servers = {name: McpServer(name, spec, self._folder) for name, spec in self._specs.items()}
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
        if tool.server is None and (function := self._by_name.get(tool.name)):
            return await call_function(function, tool, args, context)
        if tool.server is not None and (server := self._servers.get(tool.server)):
            return await server.call(tool, args, context)
        return failed("unsent", f"This worker has no tool {tool.name}. Restore it in the agent file")
