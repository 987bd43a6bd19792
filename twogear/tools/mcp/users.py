"""An MCP server that is called with each user's own credentials, which the agent's `auth` function supplies."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from twogear.engine.errors import ConfigError, ToolError
from twogear.engine.redaction import Redactor, credentials_among
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.servers import McpSpec
from twogear.tools.mcp.server import McpServer
from twogear.tools.mcp.transport import oauth_of
from twogear.tools.outcome import Deadline, Outcome, failed
from twogear.tools.python.declaration import Context, import_file
from twogear.tools.workspace import Files

MAX_CONNECTIONS = 32
"""Beyond this, the connections that have been idle longest are closed."""

Headers = frozenset[tuple[str, str]]


def server_for(name: str, spec: McpSpec, folder: Path, files: Files | None) -> "McpServer | PerUserServer":
    if spec.auth:
        return PerUserServer(name, spec, folder, files)
    return McpServer(name, spec, folder, files, oauth_of(name, spec))


class PerUserServer:
    """Servers tie a session to whoever opened it, so each set of headers has a connection of its own.

    Tools are listed with the agent's own `headers` or `oauth`, or else with what the function gives for no job.
    """

    def __init__(self, name: str, spec: McpSpec, folder: Path, files: Files | None) -> None:
        self._name, self._spec, self._folder, self._files = name, spec, folder, files
        self._function = spec.auth if callable(spec.auth) else _load(name, spec.auth or "", folder)
        self._oauth = oauth_of(name, spec)
        self._offered: list[tuple[Descriptor, dict[str, Any]]] = []
        self._servers: dict[Headers, McpServer] = {}
        self._calls: Counter[Headers] = Counter()
        self._closing: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        with self._using(await self._headers_for_listing()) as server:
            await server.start()
            self._offered = server.offered()

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(server.close() for server in self._servers.values()))

    def offered(self) -> list[tuple[Descriptor, dict[str, Any]]]:
        return self._offered

    async def current(self, name: str, *, fresh: bool) -> Descriptor | None:
        with self._using(await self._headers_for_listing()) as server:
            return await server.current(name, fresh=fresh)

    async def call(self, tool: Tool, args: dict[str, Any], context: Context, deadline: Deadline) -> Outcome:
        try:
            headers = await self._headers_for(context)
        except ToolError as error:
            return failed("refused", str(error) or f"`auth` of {self._name} refused the call")
        except (Exception, SystemExit) as error:
            # Only its type, since its message may quote the credential.
            return failed(
                "unsent", f"`auth` of {self._name} gave no headers ({type(error).__name__}). Correct it"
            )
        with self._using(headers) as server:
            outcome = await server.call(tool, args, context, deadline)
        secrets = credentials_among(headers)
        for_results, for_errors = Redactor.hiding(secrets), Redactor.hiding([*secrets, *headers.values()])
        return outcome.changed(
            lambda each: Outcome(each.status, for_results.value(each.value), for_errors.value(each.error))
        )

    @contextmanager
    def _using(self, headers: dict[str, str]) -> Iterator[McpServer]:
        key = frozenset(headers.items())
        self._servers[key] = server = self._servers.pop(key, None) or self._connect(headers)
        self._calls[key] += 1
        try:
            yield server
        finally:
            self._calls -= Counter([key])
            self._close_idle()

    async def _headers_for_listing(self) -> dict[str, str]:
        if not (self._spec.headers or self._spec.oauth):
            with suppress(Exception):  # A function that needs a user: the server may list for anyone.
                return await self._headers_for(Context(job_id="", tenant="", idempotency_key=""))
        return {}

    async def _headers_for(self, context: Context) -> dict[str, str]:
        async with asyncio.timeout(self._spec.timeout):
            given = await asyncio.to_thread(self._function, context)
            given = await given if inspect.isawaitable(given) else given
        # With none, the call would run as the agent itself, which may see more than this user.
        if not isinstance(given, Mapping) or not given:
            raise TypeError
        return dict(httpx2.Headers(dict(given)))

    def _connect(self, headers: dict[str, str]) -> McpServer:
        shared = {name: value for name, value in self._spec.headers.items() if name.lower() not in headers}
        spec = self._spec.model_copy(update={"headers": shared | headers})
        oauth = None if "authorization" in headers else self._oauth
        return McpServer(self._name, spec, self._folder, self._files, oauth)

    def _close_idle(self) -> None:
        idle = [
            key
            for key, server in self._servers.items()
            if key not in self._calls and not server.awaits_answers
        ]
        for key in idle[: max(0, len(self._servers) - MAX_CONNECTIONS)]:
            self._closing.add(task := asyncio.create_task(self._servers.pop(key).close()))
            task.add_done_callback(self._closing.discard)


def _load(server: str, reference: str, folder: Path) -> Callable[[Context], Any]:
    file, _, name = reference.rpartition(":")
    if not (folder / file).is_file():
        raise ConfigError(f"MCP server {server}: there is no {folder / file}. Correct `auth`")
    function: Callable[[Context], Any] | None = getattr(import_file(folder / file), name, None)
    if not callable(function):
        raise ConfigError(f"MCP server {server}: {file} has no function {name}. Correct `auth`")
    return function
