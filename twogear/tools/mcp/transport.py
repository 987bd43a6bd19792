"""The two ways to reach an MCP server, and what to tell the user when one fails."""

import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import ObjectSendStream
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCRequest

from twogear.engine.canonical import Marks
from twogear.engine.errors import ConfigError
from twogear.engine.redaction import Redactor
from twogear.engine.spec.servers import McpSpec
from twogear.tools.secrets import credentials_of

_STDERR_BYTES_KEPT = 16_384
_STDERR_CHARACTERS_SHOWN = 600

EXACT = Marks()
"""The client writes numbers as floats. Exact ones are marked before it, and restored on the wire."""


def silence_library_logs() -> None:
    """The client logs messages that it cannot parse as errors, and httpx2 logs each URL with its query."""
    for name in ("mcp.client", "mcp.shared", "client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("httpx2").setLevel(logging.WARNING)


class _ExactRequest(JSONRPCRequest):
    def model_dump_json(self, **options: Any) -> str:
        return EXACT.remove(super().model_dump_json(**options))


class _ExactClient(httpx2.AsyncClient):
    def build_request(self, *args: Any, **options: Any) -> httpx2.Request:
        if (body := options.pop("json", None)) is not None:
            options["content"] = EXACT.remove(json.dumps(body, ensure_ascii=False, separators=(",", ":")))
            options["headers"] = httpx2.Headers(options.get("headers"))
            options["headers"].setdefault("content-type", "application/json")
        return super().build_request(*args, **options)

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        response = await super().send(request, **options)
        if (
            response.status_code == 401
            and request.method == "POST"
            and b'"tools/call"' in request.content[:200]
        ):
            # The client would report a failure like any other, though this one shows that nothing ran.
            await response.aclose()
            raise OAuthError("it answered HTTP 401")
        return response


class Stdio:
    def __init__(self, spec: McpSpec, folder: Path) -> None:
        assert spec.command
        self._program, *self._arguments = spec.command
        self._env = spec.env
        self._redactor = Redactor.hiding([*spec.env.values(), *credentials_of(spec)])
        self._folder = folder.absolute()
        self._stderr = b""

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        parameters = StdioServerParameters(
            command=self._find_program(), args=self._arguments, env=self._env, cwd=self._folder
        )
        reading, writing = os.pipe()
        reader = threading.Thread(target=self._keep_stderr_tail, args=(reading,), daemon=True)
        reader.start()
        try:
            with os.fdopen(writing, "w") as stderr:
                async with (
                    stdio_client(parameters, stderr) as (incoming, outgoing),
                    _watched(incoming, on_end) as watched,
                ):
                    yield watched, _Exactly(outgoing)
        finally:
            # The last words of a server that died are the ones that say why.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(reader.join, 0.5)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, OSError) and not isinstance(error, TimeoutError):
            return f"`{self._program}` cannot be started ({error.strerror}). Install it, or correct `command`"
        cause = "did not answer" if isinstance(error, TimeoutError) else "exited, or does not speak MCP"
        tail = self._redactor.text(self._stderr.decode(errors="replace"))
        lines = tail[-_STDERR_CHARACTERS_SHOWN:].strip().splitlines()
        # A traceback's frames are indented; its last line is the one that names the cause.
        telling = [line for line in lines if not line.startswith((" ", "Traceback"))] or lines
        said = f" (its last output: {' / '.join(telling[-3:])})" if lines else ""
        return f"`{self._program}` {cause}{said}. Run its `command` in {self._folder} to see why"

    def _find_program(self) -> str:
        """Beside this interpreter first, so that a virtual environment need not be activated."""
        if self._program in ("python", "python3"):
            return sys.executable
        if Path(self._program).name != self._program:
            return str(self._folder / self._program)
        return shutil.which(self._program, path=Path(sys.executable).parent) or self._program

    def _keep_stderr_tail(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(65_536):
                self._stderr = (self._stderr + chunk)[-_STDERR_BYTES_KEPT:]


class _Exactly(ObjectSendStream[SessionMessage]):
    def __init__(self, outgoing: Any) -> None:
        self._outgoing = outgoing

    async def send(self, item: SessionMessage) -> None:
        if isinstance(request := item.message, JSONRPCRequest):
            exact = _ExactRequest.model_construct(request.model_fields_set, **dict(request))
            item = SessionMessage(exact, item.metadata)
        await self._outgoing.send(item)

    async def aclose(self) -> None:
        await self._outgoing.aclose()


def oauth_of(name: str, spec: McpSpec) -> httpx2.Auth | None:
    if not (spec.oauth and spec.url):
        return None
    try:
        return ClientCredentialsAuth(spec.url, **spec.oauth.model_dump())
    except (ValueError, OAuthError):
        raise ConfigError(
            f"MCP server {name}: OAuth cannot use its `url` or `issuer`. Give https addresses with no password"
        ) from None


class Http:
    def __init__(self, spec: McpSpec, oauth: httpx2.Auth | None) -> None:
        assert spec.url is not None
        self._url = spec.url
        self._headers, self._oauth = spec.headers, oauth
        self._last_status = 0

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        client = _ExactClient(
            headers=self._headers,
            auth=self._oauth,
            timeout=httpx2.Timeout(None, connect=10),
            # Idle connections are dropped before a server would drop them (commonly after 5 s):
            # a write sent down a closing connection would have an unknown outcome.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=1.5),
            event_hooks={"response": [self._note_status]},
        )
        async with (
            client,
            streamable_http_client(
                self._url, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
            ) as (incoming, outgoing),
            _watched(incoming, on_end) as watched,
        ):
            yield watched, outgoing

    def explain(self, error: BaseException) -> str:
        """Names the host alone: some providers put the credential in the path."""
        try:
            parts = urlsplit(self._url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            return "its `url` is not an HTTP address. Write one like https://host/mcp"
        host = parts.netloc.rpartition("@")[2]
        if isinstance(error, OAuthError):
            return f"signing in for {host} failed ({error.error_code or error.reason}). Check `oauth`"
        if self._last_status in (401, 403):
            return f"{host} answered HTTP {self._last_status}. Check the credentials in `headers`, `oauth` or `auth`"
        if self._last_status >= 300:
            return f"{host} answered HTTP {self._last_status}. Check the server, and the path in `url`"
        if isinstance(error, TimeoutError):
            return f"{host} did not answer. Check the server, and `url`"
        if isinstance(cause := error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            reason = str(cause) or "timed out"
            return f"no connection to {host} ({reason}). Start the server, or correct `url`"
        kind = type(cause or error).__name__
        return f"{host} did not answer in MCP over streamable HTTP ({kind}). Check `url` and `headers`"

    async def _note_status(self, response: httpx2.Response) -> None:
        self._last_status = response.status_code


@asynccontextmanager
async def _watched(incoming: Any, on_end: Callable[[], None]) -> AsyncIterator[Any]:
    """Reports the end of the server's messages. The client would notice only by losing a call to it."""
    sender, receiver = anyio.create_memory_object_stream[Any]()

    async def relay() -> None:
        with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in incoming:
                await sender.send(message)
        on_end()

    with sender, receiver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(relay)
            yield receiver
            tasks.cancel_scope.cancel()
