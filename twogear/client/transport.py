"""Requests to the API. Its refusals come back as the errors that the server raised."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2

from twogear import tls
from twogear.client.endpoint import Endpoint
from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError, InvalidRequest, TwogearError, Unavailable
from twogear.schemas.api import to_json


class Interrupted(Unavailable):
    """The request may have been taken, and its answer is lost."""


_BY_CODE = {kind.code: kind for kind in TwogearError.__subclasses__()} | {"interrupted": Interrupted}


def _request(body: Any, patient: bool, query: dict[str, Any]) -> dict[str, Any]:
    try:
        content = None if body is None else to_json(body, allow_nan=False)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise InvalidRequest(
            "A value is not JSON. Use strings, finite numbers, booleans, dates, lists and dicts."
        ) from None
    return {
        "content": content,
        "params": {name: value for name, value in query.items() if value is not None},
        "timeout": httpx2.Timeout(None if patient else 60, connect=5),
    }


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http: httpx2.Client | None = None
        self._async_http: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}
        """Connections belong to one loop, and a client may outlive an `asyncio.run`."""

    def send(self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any) -> Any:
        http = self._http = self._http or httpx2.Client(**self._options())
        with self._explained():
            return self._answer(http.request(method, path, **_request(body, patient, query)))

    async def send_async(
        self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any
    ) -> Any:
        if (http := self._async_http.get(loop := asyncio.get_running_loop())) is None:
            options = await asyncio.to_thread(self._options)  # It may start the local stack.
            for closed in [each for each in list(self._async_http) if each.is_closed()]:
                self._async_http.pop(closed, None)
            http = self._async_http[loop] = self._async_http.get(loop) or httpx2.AsyncClient(**options)
        with self._explained():
            return self._answer(await http.request(method, path, **_request(body, patient, query)))

    @contextmanager
    def stream(
        self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any
    ) -> Iterator[httpx2.Response]:
        http = self._http = self._http or httpx2.Client(**self._options())
        with self._explained(), http.stream(method, path, **_request(body, patient, query)) as response:
            if not response.is_success:
                raise self._refusal(response)
            yield response

    def close(self) -> None:
        http, self._http = self._http, None
        if http:
            http.close()

    async def close_async(self) -> None:
        # The blocking client gets here with no loop, and with no such connections.
        if self._async_http and (http := self._async_http.pop(asyncio.get_running_loop(), None)):
            await http.aclose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise (Unavailable if unsent else Interrupted)(
                f"The Twogear API at {self._place} cannot be reached: {str(error) or type(error).__name__}. "
                "Start it with `twogear dev` or `twogear serve`, or correct TWOGEAR_URL."
            ) from None

    def _answer(self, response: httpx2.Response) -> Any:
        if not response.is_success:
            raise self._refusal(response)
        try:
            return loads(response.content) if response.content else None
        except ValueError:
            raise self._not_twogear(response) from None

    def _options(self) -> dict[str, Any]:
        url, key = self._endpoint.address()
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(
                f"TWOGEAR_URL is {url!r}, which is no address. Write it like http://127.0.0.1:8420."
            )
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("TWOGEAR_API_KEY holds characters that no key has. Copy it again.")
        self._place = parts.netloc.rpartition("@")[2]
        return {
            "base_url": f"{url.rstrip('/')}/api",
            "headers": {"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            # A proxy from the environment cannot reach this machine's loopback, and should not see the key.
            "trust_env": parts.hostname not in ("127.0.0.1", "localhost", "::1"),
            "verify": tls.trusted(),
            # Each wait holds a connection, so a cap would let waits block the answer that ends them.
            # The expiry is shorter than the server's, so that no request meets a closing connection.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2),
        }

    def _refusal(self, response: httpx2.Response) -> TwogearError:
        try:
            response.read()
            error = response.json()["error"]
            return _BY_CODE.get(error["code"], TwogearError)(error["message"])
        except (ValueError, KeyError, TypeError):
            return self._not_twogear(response)

    def _not_twogear(self, response: httpx2.Response) -> Unavailable:
        return (Interrupted if response.status_code in (502, 504) else Unavailable)(
            f"{self._place} answered with HTTP {response.status_code}, but not as Twogear does. "
            "Check TWOGEAR_URL, and any proxy before it."
        )
