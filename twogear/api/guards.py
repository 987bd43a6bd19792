"""Quick refusals of requests that are too large, too deep or too many."""

import asyncio
import gzip
import io
import json
import math
import sys
import time
import zlib
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twogear.api.refusals import Refused, refusal, speaks_protocol, too_large
from twogear.engine import errors
from twogear.engine.canonical import number
from twogear.engine.limits import MAX_DEPTH, MAX_REQUEST_BYTES, too_deep
from twogear.engine.policy.roles import Principal

VERSIONS = ("2026-08-11", "2026-09-12", "2026-09-28", "2026-10-04", "2026-10-19")
"""The later ones only add optional chapters, so one set of routes serves them all."""
DEFAULT_VERSION = VERSIONS[-1]


class NegotiateVersion:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not speaks_protocol(scope):
            await self._app(scope, receive, send)
            return
        asked = Headers(scope=scope).get("uhp-version") or DEFAULT_VERSION

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["UHP-Version"] = asked if asked in VERSIONS else DEFAULT_VERSION
            await send(message)

        if asked in VERSIONS:
            await self._app(scope, receive, stamped)
            return
        unsupported = Refused(
            400,
            "unsupported_protocol_version",
            f"This server does not speak that UHP-Version. Use one of: {', '.join(VERSIONS)}.",
            detail={"supported": list(VERSIONS)},
        )
        await refusal(scope, unsupported)(scope, receive, stamped)


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PARSED = "twogear.json"
_PARSED_ON_THE_LOOP_BYTES = 2**15
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
# A frame's header may ask for any amount of memory. HTTP allows a window of 8 MiB (RFC 9659).
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}


class RateLimiter:
    """A token bucket for each key, two seconds deep."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._buckets: dict[tuple[str, str], tuple[float, float]] = {}

    def admit(self, who: Principal) -> None:
        now, depth = time.monotonic(), max(1.0, 2 * self._per_second)
        tokens, then = self._buckets.get((who.tenant, who.name), (depth, now))
        tokens = min(depth, tokens + (now - then) * self._per_second)
        if tokens < 1:
            raise errors.RateLimited(
                f"This key sent over {self._per_second:g} requests a second. Slow down, or raise TWOGEAR_RATE_LIMIT."
            )
        self._buckets[who.tenant, who.name] = (tokens - 1, now)


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number(text)


def _parse(body: bytes) -> Any:
    try:
        value = json.loads(body, parse_constant=_finite, parse_float=_finite)
        if not too_deep(value):
            return value
    except RecursionError:
        pass
    except ValueError as error:
        raise errors.InvalidRequest(f"The body is not JSON: {error}. Send a JSON object.") from None
    raise errors.InvalidRequest(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")


def parsed_body(scope: Scope) -> Any:
    """The request's JSON, with every digit of its numbers. None if it has none."""
    return scope.get(_PARSED)


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return parsed_body(self.scope)


class ExactJson(APIRoute):
    """Takes the body as the guard parsed it. FastAPI would parse it again, on the loop, and round long numbers."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_parsed(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


def _is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").partition(";")[0].strip().lower() in _FORMS


def _oversized(scope: Scope) -> errors.TwogearError:
    message = f"The request is over {MAX_REQUEST_BYTES // 2**20} MiB. Pass large data by reference."
    return too_large(message, MAX_REQUEST_BYTES) if speaks_protocol(scope) else errors.TooLarge(message)


async def _read_body(scope: Scope, headers: Headers, receive: Receive) -> bytes:
    if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise _oversized(scope)
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_REQUEST_BYTES:
            raise _oversized(scope)
        if not message.get("more_body"):
            return bytes(body)


def _decompress(scope: Scope, body: bytes, encoding: str) -> bytes:
    """Reads no further than the limit, so a small body cannot become a huge one."""
    reader: gzip.GzipFile | zstd.ZstdFile
    if encoding in ("gzip", "x-gzip"):
        reader = gzip.GzipFile(fileobj=io.BytesIO(body))
    elif encoding == "zstd":
        reader = zstd.ZstdFile(io.BytesIO(body), options=_ZSTD_OPTIONS)
    else:
        raise errors.InvalidRequest("This Content-Encoding is not supported. Use gzip, zstd or none.")
    try:
        plain = reader.read(MAX_REQUEST_BYTES + 1)
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise errors.InvalidRequest(
            f"The body cannot be read as {encoding}: {error}. Compress it again, or drop Content-Encoding."
        ) from None
    if len(plain) > MAX_REQUEST_BYTES:
        raise _oversized(scope)
    return plain


class RequestGuard:
    """Hands on a body that is whole, decompressed and, unless it is a form, sound JSON."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise errors.InvalidRequest("The address holds a NUL character. Remove it.")
            body = await _read_body(scope, headers, receive)
            encoding = headers.get("content-encoding", "").strip().lower()
            if body and encoding not in ("", "identity"):
                body = await asyncio.to_thread(_decompress, scope, body, encoding)
                kept = [
                    pair for pair in headers.raw if pair[0] not in (b"content-encoding", b"content-length")
                ]
                scope["headers"] = [*kept, (b"content-length", str(len(body)).encode())]
            if body and not _is_form(headers):
                small = len(body) <= _PARSED_ON_THE_LOOP_BYTES
                scope[_PARSED] = _parse(body) if small else await asyncio.to_thread(_parse, body)
        except errors.TwogearError as error:
            await refusal(scope, error)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)
