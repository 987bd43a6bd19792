"""Quick refusals of requests that are too large, too deep or too many."""

import json
import math
import time

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twogear.engine import errors
from twogear.engine.access import Principal
from twogear.engine.limits import MAX_DEPTH, MAX_REQUEST_BYTES, too_deep

_STATUS: dict[type[errors.TwogearError], int] = {
    errors.Unauthenticated: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.RateLimited: 429,
    errors.Unavailable: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_response(status: int, code: str, message: str) -> JSONResponse:
    printable = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"code": code, "message": printable}}, status, _HEADERS.get(status))


def refusal(error: errors.TwogearError) -> JSONResponse:
    status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 422)
    return error_response(status, error.code, str(error))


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
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _check_json(body: bytes) -> None:
    try:
        deep = too_deep(json.loads(body, parse_constant=_finite, parse_float=_finite))
    except RecursionError:
        deep = True
    except ValueError as error:
        raise errors.InvalidRequest(f"The body is not JSON: {error}. Send a JSON object.") from None
    if deep:
        raise errors.InvalidRequest(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")


async def _read_body(scope: Scope, receive: Receive) -> bytes:
    too_large = errors.TooLarge(
        f"The request is over {MAX_REQUEST_BYTES // 2**20} MiB. Pass large data by reference."
    )
    if int(dict(scope["headers"]).get(b"content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    while True:
        message = await receive()
        body += message.get("body", b"")
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
        if not message.get("more_body"):
            return bytes(body)


class RequestGuard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        try:
            if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                raise errors.InvalidRequest("The address holds a NUL character. Remove it.")
            if body := await _read_body(scope, receive):
                _check_json(body)
        except errors.TwogearError as error:
            await refusal(error)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)
