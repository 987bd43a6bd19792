"""Requests to the API. Its refusals come back as the errors that the server raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2

from twogear import tls
from twogear.client.endpoint import Endpoint
from twogear.engine.errors import ConfigError, InvalidRequest, TwogearError, Unavailable
from twogear.schemas.api import to_json

_BY_CODE = {kind.code: kind for kind in TwogearError.__subclasses__()}
_TIMEOUT = httpx2.Timeout(60, connect=5)


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http: httpx2.Client | None = None

    def send(self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any) -> Any:
        with self.stream(method, path, body, patient=patient, **query) as response:
            response.read()
        try:
            return response.json() if response.content else None
        except ValueError:
            raise self._not_twogear(response) from None

    @contextmanager
    def stream(
        self, method: str, path: str, body: Any = None, *, patient: bool = False, **query: Any
    ) -> Iterator[httpx2.Response]:
        http = self._http = self._http or self._open()
        try:
            content = None if body is None else to_json(body)
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise InvalidRequest(
                "A value is not JSON. Use strings, numbers, booleans, lists and dicts."
            ) from None
        params = {name: value for name, value in query.items() if value is not None}
        timeout = httpx2.Timeout(None, connect=5) if patient else _TIMEOUT
        try:
            with http.stream(method, path, content=content, params=params, timeout=timeout) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx2.TransportError as error:
            raise Unavailable(
                f"The Twogear API at {self._place} cannot be reached: {str(error) or type(error).__name__}. "
                "Start it with `twogear dev` or `twogear serve`, or correct TWOGEAR_URL."
            ) from None

    def close(self) -> None:
        http, self._http = self._http, None
        if http:
            http.close()

    def _open(self) -> httpx2.Client:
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
        return httpx2.Client(
            base_url=f"{url.rstrip('/')}/api",
            headers={"content-type": "application/json"}
            | ({"authorization": f"Bearer {key}"} if key else {}),
            # A proxy from the environment cannot reach this machine's loopback, and should not see the key.
            trust_env=parts.hostname not in ("127.0.0.1", "localhost", "::1"),
            verify=tls.trusted(),
            # Shorter than the server's keep-alive, so that no request meets a closing connection.
            limits=httpx2.Limits(keepalive_expiry=2),
        )

    def _refusal(self, response: httpx2.Response) -> TwogearError:
        try:
            response.read()
            error = response.json()["error"]
            return _BY_CODE.get(error["code"], TwogearError)(error["message"])
        except (ValueError, KeyError, TypeError):
            return self._not_twogear(response)

    def _not_twogear(self, response: httpx2.Response) -> Unavailable:
        return Unavailable(
            f"{self._place} answered with HTTP {response.status_code}, but not as Twogear does. "
            "Check TWOGEAR_URL, and any proxy before it."
        )
