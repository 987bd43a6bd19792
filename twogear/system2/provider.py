"""One HTTP request to an OpenAI-compatible server. Slow to import, because openai is."""

import asyncio
import logging
import os
import re
from base64 import b64encode
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

import httpx2
import openai

from twogear import tls
from twogear.engine.canonical import loads
from twogear.engine.limits import MAX_REQUEST_BYTES
from twogear.engine.spec.providers import System2Spec
from twogear.system2.dialects import Malformed
from twogear.system2.failures import PlannerFailure, Refusal, message_in, retry_after_in, status_within
from twogear.system2.prices import address_of

_CONNECT_SECONDS = 10.0
_SHORTEST_SECRET = 6


class _TooLarge(openai.OpenAIError):
    """The SDK passes its own errors through unchanged."""


class _BoundedClient(openai.DefaultAsyncHttpxClient):
    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        content, options["stream"] = bytearray(), True
        async with aclosing(await super().send(request, **options)) as response:
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > MAX_REQUEST_BYTES:
                    if response.is_success:
                        raise _TooLarge
                    break
        headers = {name: value for name, value in response.headers.items() if name.startswith("retry-after")}
        return httpx2.Response(response.status_code, headers=headers, content=bytes(content), request=request)


class Provider:
    def __init__(self, spec: System2Spec) -> None:
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each URL, credentials included.
        # The environment's key and headers belong to the environment's server, not to one that a file names.
        ambient_key = None if spec.base_url else os.environ.get("OPENAI_API_KEY")
        key = (spec.api_key or ambient_key or "").strip()
        if not (spec.base_url or os.environ.get("OPENAI_BASE_URL") or key or spec.headers):
            raise _misconfigured("The LLM has no key. Set `system2.api_key`, or `system2.base_url`")
        url = _checked(address_of(spec))
        own = {"Authorization": f"Bearer {key}"} if key else {}
        if (
            key and "api-version" in url.params
        ):  # Azure's deployment URLs take the key in a header of its own.
            own["Api-Key"] = key
        own |= {name.title(): value.strip() for name, value in spec.headers.items() if value.strip()}
        if not all(text.isascii() and text.isprintable() for text in own.values()):
            raise _misconfigured(
                "`system2.api_key` or `system2.headers` holds characters that no key has. Copy it again"
            )
        omitted = ["Authorization", *(_ambient_headers() if spec.base_url else ())]
        self._headers: dict[str, Any] = {name: openai.omit for name in omitted if name.title() not in own}
        self._headers |= {"Content-Type": "application/json"} | own
        self._client = openai.AsyncOpenAI(
            # Consoles show the whole address of a request, and people paste that.
            base_url=url.copy_with(path=re.sub("/(chat/completions|responses)/?$", "", url.path), query=None),
            default_query=dict(url.params),
            api_key=key or "unused",
            max_retries=0,
            # A redirect to another host drops `Authorization`, but would take any other header along.
            http_client=_BoundedClient(
                verify=tls.trusted(), follow_redirects=own.keys() <= {"Authorization"}
            ),
        )
        self.host = url.netloc.decode()
        self._secrets = _secrets(key, own, url)

    async def post(self, path: str, body: bytes, timeout: float) -> dict[str, Any]:
        """The reply as plain JSON: the SDK's own types would accept a malformed one without a word.

        Raises Refusal, PlannerFailure, or Malformed for a reply that is too large.
        """
        limits = httpx2.Timeout(None, connect=min(_CONNECT_SECONDS, timeout * 0.9))
        failure: Exception
        try:
            # The SDK's time-out is for each read, so a server that drips bytes would never meet it.
            async with asyncio.timeout(timeout):
                response = await self._client.post(
                    path,
                    cast_to=httpx2.Response,
                    content=body,
                    options={"headers": self._headers, "timeout": limits},
                )
            return self._read(response)
        except openai.APIStatusError as error:
            failure = self._refusal(error.status_code, error.body, error.response)
        except _TooLarge:
            failure = Malformed(f"It was larger than {MAX_REQUEST_BYTES // 2**20} MiB.")
        except TimeoutError:
            cause = f"gave no answer within {timeout:g} s. Raise `system2.timeout`, or use a faster model"
            failure = PlannerFailure(
                f"The LLM at {self.host} {cause}", retryable=True, maybe_billed=True, timed_out=True
            )
        except (openai.APIError, httpx2.HTTPError) as error:
            failure = self._broken(error.__cause__ if isinstance(error, openai.APIError) else error)
        # Raised out here, so that it carries no chained exception that holds the request.
        raise failure

    async def close(self) -> None:
        await self._client.close()

    def _read(self, response: httpx2.Response) -> dict[str, Any]:
        try:
            body = loads(response.content.decode("utf-8-sig", errors="replace"))
        except (ValueError, RecursionError):
            body = None
        if found := status_within(body):
            raise self._refusal(*found, response)
        return dict(body[0] if isinstance(body, list) else body)

    def _refusal(self, status: int, error: Any, response: httpx2.Response) -> Refusal:
        said = message_in(error)
        for secret in self._secrets:
            said = said.replace(secret, "[hidden]")
        if status == 401:  # It tends to quote both ends of the key.
            ends = [end for secret in self._secrets for end in (secret[:6], secret[-4:])]
            said = " ".join("[hidden]" if any(end in word for end in ends) else word for word in said.split())
        return Refusal(status, said, retry_after_in(response.headers))

    def _broken(self, cause: BaseException | None) -> PlannerFailure:
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return PlannerFailure(
                f"No connection to the LLM at {self.host} ({str(cause) or 'timed out'}). "
                "Start the server, or correct `system2.base_url`",
                retryable=True,
            )
        return PlannerFailure(
            f"The connection to the LLM at {self.host} broke ({type(cause).__name__}). "
            "If this lasts, check the server and any proxy before it",
            retryable=True,
            maybe_billed=True,
        )


def _misconfigured(message: str) -> PlannerFailure:
    return PlannerFailure(message, retryable=True)  # A deploy mends it.


def _checked(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise _misconfigured("`system2.base_url` is not an HTTP address. Write one like https://host/v1")
    return parsed


def _secrets(key: str, headers: dict[str, str], url: httpx2.URL) -> list[str]:
    """Whatever a server might echo that may be a credential, the longest first."""
    found = [word for value in headers.values() for word in value.removeprefix("Bearer ").split()]
    found += [value for name, value in url.params.multi_items() if name != "api-version"]
    found += [url.username, url.password, b64encode(f"{url.username}:{url.password}".encode()).decode()]
    found += [part for part in url.path.split("/") if len(part) >= 16]
    spellings = {form for secret in (key, *found) for form in (secret, quote(secret, safe=""))}
    return sorted((each for each in spellings if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)


def _ambient_headers() -> list[str]:
    """The headers that the SDK fills from the environment."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    custom = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return ["OpenAI-Organization", "OpenAI-Project", *custom]
