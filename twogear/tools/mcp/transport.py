"""The two ways to reach an MCP server, and what to tell the user when one fails."""

import logging
import os
import shutil
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from twogear.engine.spec.servers import McpSpec

_STDERR_BYTES_KEPT = 16_384
_STDERR_CHARACTERS_SHOWN = 600


def silence_library_logs() -> None:
    """The client logs messages that it cannot parse as errors, and httpx2 logs each URL with its query."""
    for name in ("mcp.client", "mcp.shared", "client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("httpx2").setLevel(logging.WARNING)


class Stdio:
    def __init__(self, spec: McpSpec, folder: Path) -> None:
        assert spec.command
        self._program, *self._arguments = spec.command
        self._env = spec.env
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
                    yield watched, outgoing
        finally:
            # The last words of a server that died are the ones that say why.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(reader.join, 0.5)

    def explain(self, error: BaseException) -> str:
        if isinstance(error, OSError) and not isinstance(error, TimeoutError):
            return f"`{self._program}` cannot be started ({error.strerror}). Install it, or correct `command`"
        cause = "did not answer" if isinstance(error, TimeoutError) else "exited, or does not speak MCP"
        tail = _redact(self._stderr.decode(errors="replace"), [*self._env.values(), *self._secret_flags()])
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

    def _secret_flags(self) -> list[str]:
        """The values of arguments like `--token X` and `--api-key=X`, and passwords in URLs."""
        words = [word for argument in self._arguments for word in argument.split("=", 1)]
        telltales = ("key", "token", "secret", "password")
        flagged = [
            value
            for flag, value in pairwise(words)
            if any(telltale in flag.lower() for telltale in telltales)
        ]
        return flagged + [secret for word in self._arguments for secret in _url_secrets(word)]

    def _keep_stderr_tail(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(65_536):
                self._stderr = (self._stderr + chunk)[-_STDERR_BYTES_KEPT:]


class Http:
    def __init__(self, spec: McpSpec) -> None:
        assert spec.url is not None
        self._url = spec.url
        self._headers = spec.headers
        self._last_status = 0

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers=self._headers,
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
        if self._last_status in (401, 403):
            return f"{host} answered HTTP {self._last_status}. Check the credentials in `headers`"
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


def _url_secrets(word: str) -> list[str]:
    try:
        parts = urlsplit(word[word.find("://") + 1 :] if "://" in word else "")
    except ValueError:
        return []
    return [parts.password or "", *(value for _, value in parse_qsl(parts.query))]


def _redact(text: str, secrets: list[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:  # Shorter values are settings like "1", found all over any text.
            text = text.replace(secret, "[hidden]")
    return text
