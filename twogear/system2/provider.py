"""One HTTP request to an OpenAI-compatible server. Slow to import, because openai is."""

import asyncio
import logging
import os
from typing import Any

import httpx2
import openai

from twogear import tls
from twogear.engine.spec.providers import System2Spec
from twogear.system2.replies import PlannerFailure, http_failure

_CONNECT_SECONDS = 10.0


class Provider:
    def __init__(self, spec: System2Spec) -> None:
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each URL, credentials included.
        # The environment's key and headers belong to the environment's server, not to one that a file names.
        ambient_key = None if spec.base_url else os.environ.get("OPENAI_API_KEY")
        self._key = (spec.api_key or ambient_key or "").strip()
        url = spec.base_url or os.environ.get("OPENAI_BASE_URL")
        if not url and not self._key:
            raise _misconfigured("The LLM has no key. Set `system2.api_key`, or `system2.base_url`")
        if not (self._key.isascii() and self._key.isprintable()):
            raise _misconfigured("`system2.api_key` holds characters that no key has. Copy it again")
        self._headers: dict[str, Any] = dict.fromkeys(
            _ambient_headers() if spec.base_url else (), openai.omit
        )
        self._headers["Content-Type"] = "application/json"
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        self._client = openai.AsyncOpenAI(
            base_url=_checked(url or "https://api.openai.com/v1"),
            api_key=self._key or "unused",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(verify=tls.trusted()),
        )
        self._host = self._client.base_url.netloc.decode()

    async def post(self, path: str, body: bytes, timeout: float) -> bytes:
        """The reply's bytes: the SDK's own types would accept a malformed reply without a word."""
        limits = httpx2.Timeout(None, connect=min(_CONNECT_SECONDS, timeout * 0.9))
        try:
            # The SDK's time-out is for each read, so a server that drips bytes would never meet it.
            async with asyncio.timeout(timeout):
                response = await self._client.post(
                    path,
                    cast_to=httpx2.Response,
                    content=body,
                    options={"headers": self._headers, "timeout": limits},
                )
                return response.content
        except openai.APIStatusError as error:
            failure = http_failure(
                self._host, error.status_code, error.response.headers, error.body, self._key
            )
        except TimeoutError:
            cause = f"gave no answer within {timeout:g} s. Raise `system2.timeout`, or use a faster model"
            failure = PlannerFailure(f"The LLM at {self._host} {cause}", retryable=True, maybe_billed=True)
        except (openai.APIError, httpx2.HTTPError) as error:
            failure = self._broken(error.__cause__ if isinstance(error, openai.APIError) else error)
        # Raised out here, so that it carries no chained exception that holds the request.
        raise failure

    async def close(self) -> None:
        await self._client.close()

    def _broken(self, cause: BaseException | None) -> PlannerFailure:
        if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
            return PlannerFailure(
                f"No connection to the LLM at {self._host} ({str(cause) or 'timed out'}). "
                "Start the server, or correct `system2.base_url`",
                retryable=True,
            )
        return PlannerFailure(
            f"The connection to the LLM at {self._host} broke ({type(cause).__name__}). "
            "If this lasts, check the server and any proxy before it",
            retryable=True,
            maybe_billed=True,
        )


def _misconfigured(message: str) -> PlannerFailure:
    return PlannerFailure(message, retryable=False)


def _checked(url: str) -> str:
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise _misconfigured("`system2.base_url` is not an HTTP address. Write one like https://host/v1")
    return url


def _ambient_headers() -> list[str]:
    """The headers that the SDK fills from the environment."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    custom = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return ["OpenAI-Organization", "OpenAI-Project", *custom]
