"""A client of the Unified Harness Protocol, for one task at a time. It keeps no state of its own."""

import asyncio
import base64
import json
import mimetypes
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from typing import Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, Field, ValidationError

from twogear import tls
from twogear.engine.limits import MAX_RESULT_BYTES
from twogear.engine.redaction import without_credentials
from twogear.engine.spec.servers import HarnessSpec
from twogear.engine.templates import as_text, excerpt
from twogear.tools.outcome import Status

_POLL_SECONDS = 1.0
# A server sends a comment at least every 30 s.
_TIMEOUT = httpx2.Timeout(75, connect=10)


class HarnessError(Exception):
    def __init__(self, status: Status, message: str, code: str = "", http_status: int = 0) -> None:
        """`status` says what may have come of the request, as for any call."""
        super().__init__(without_credentials(message))
        self.status, self.code, self.http_status = status, code, http_status


class Usage(BaseModel):
    input_tokens: int = Field(default=0, ge=0, le=10**12)
    output_tokens: int = Field(default=0, ge=0, le=10**12)
    cache_read_tokens: int | None = Field(default=None, ge=0, le=10**12)
    cache_write_tokens: int | None = Field(default=None, ge=0, le=10**12)

    @property
    def all_input_tokens(self) -> int:
        """The protocol's `input_tokens` leaves out what was read from or written to the cache."""
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)


class Response(BaseModel):
    """A remote task, as far as it has got."""

    id: str
    status: str
    model: str | None = None
    output: list[dict[str, Any]] = []
    metadata: dict[str, Any] | None = None
    usage: Usage | None = None
    error: dict[str, Any] | None = None
    incomplete_details: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        # Not "anything but in_progress": some servers answer a poll with a word of their own, like `running`.
        return self.status in ("completed", "incomplete", "failed", "cancelled")

    @property
    def session(self) -> str | None:
        return str(found) if (found := (self.metadata or {}).get("session_id")) else None

    @property
    def question(self) -> dict[str, Any] | None:
        asks = (self.incomplete_details or {}).get("reason") == "input_required"
        requests = [item for item in self.output if item.get("type") == "input_request" and item.get("id")]
        return requests[-1] if asks and requests else None


Responses = AsyncGenerator[Response, None]


class Harness:
    def __init__(self, spec: HarnessSpec) -> None:
        self._spec, key = spec, (spec.api_key or "").strip()
        self._http = httpx2.AsyncClient(
            base_url=f"{spec.url.rstrip('/').removesuffix('/v1')}/v1",
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            verify=tls.trusted(),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def capabilities(self) -> set[str]:
        try:
            offered = (await self._get("uhp")).get("capabilities")
        except HarnessError as error:
            raise HarnessError("refused" if error.status == "refused" else "unsent", str(error)) from None
        return {name for name, has in offered.items() if has} if isinstance(offered, dict) else set()

    async def require_harness(self) -> None:
        """A server may run a task for an id that it does not know, on some other back end."""
        if (name := self._spec.harness) is None:
            return
        try:
            await self._get(f"harnesses/{quote(name, safe='')}")
        except HarnessError as error:
            if error.http_status == 404:
                raise HarnessError(
                    "refused", f"The server has no harness {name!r}. Correct `harness`."
                ) from None
            raise HarnessError("refused" if error.status == "refused" else "unsent", str(error)) from None

    async def require_key(self) -> None:
        """Discovery needs no key, so it does not show that the server takes this one."""
        await self._get("harnesses")

    def start(self, task: str, files: Mapping[str, bytes], seconds: int, key: str) -> Responses:
        parts = [{"type": "input_text", "text": task}, *(_attachment(*file) for file in files.items())]
        return self._send({"input": [{"role": "user", "content": parts}]}, seconds, key)

    def answer(self, response: str, request: str, text: str, seconds: int, key: str) -> Responses:
        item = {"type": "input_response", "input_request_id": request, "answer": text}
        return self._send({"previous_response_id": response, "input": [item]}, seconds, key)

    async def attach(self, response: str) -> Responses:
        """Until the task ends. It waits out an outage, so the caller sets the deadline."""
        heard: dict[int, dict[str, Any]] = {}
        listening: asyncio.Future[None] | None = None
        try:
            while True:
                try:
                    found = _response(await self._get(f"responses/{quote(response, safe='')}"))
                except HarnessError as error:
                    if error.status == "refused":
                        raise
                else:
                    if not (found.ended or found.output):
                        harness = (found.metadata or {}).get("harness_id") or self._spec.harness
                        if harness and not listening:
                            listening = asyncio.ensure_future(self._listen(str(harness), response, heard))
                        found.output = [heard[at] for at in takewhile(heard.__contains__, count())]
                    yield found
                    if found.ended:
                        return
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            if listening:
                listening.cancel()
                await asyncio.gather(listening, return_exceptions=True)

    async def _listen(self, harness: str, response: str, heard: dict[int, dict[str, Any]]) -> None:
        """Some servers store a task's output only at its end, but replay it on the harness's feed of events."""
        while True:
            try:
                path = f"harnesses/{quote(harness, safe='')}/events"
                async with self._http.sse(path, max_event_size=MAX_RESULT_BYTES) as events:
                    await _require_success(events.response)
                    async for sent in events:
                        message = _object(sent.data or "{}")
                        match message.get("response_id") == response and message.get("event"):
                            case {
                                "type": "response.output_item.done",
                                "output_index": int(at),
                                "item": dict(item),
                            }:
                                if at < _MOST_REPORTED:
                                    heard[at] = item
            except HarnessError as error:
                if error.status == "refused":
                    return
            except httpx2.HTTPError:
                pass
            await asyncio.sleep(5 * _POLL_SECONDS)

    async def cancel(self, response: str, session: str | None) -> bool:
        """Whether the server took it. Cancelling the session also ends a task that waits for an answer."""
        kind, name = ("sessions", session) if session else ("responses", response)
        with suppress(httpx2.HTTPError):
            return (await self._http.post(f"{kind}/{quote(name, safe='')}/cancel", timeout=10)).is_success
        return False

    async def listing(self, session: str) -> list[dict[str, Any]]:
        files = (await self._get(f"sessions/{quote(session, safe='')}/files")).get("files")
        return [file for file in files if isinstance(file, dict)] if isinstance(files, list) else []

    async def download(self, file: Mapping[str, Any], most_bytes: int) -> bytes | None:
        """None if it is larger. The listing's own `download_url` is not followed: the key would go with it."""
        container, name = (quote(str(file.get(key)), safe="") for key in ("container_id", "id"))
        return await self._read(f"containers/{container}/files/{name}/content", most_bytes)

    async def _send(self, body: dict[str, Any], seconds: int, key: str) -> Responses:
        spec, latest = self._spec, None
        chosen = {"model": spec.model, "metadata": spec.harness and {"harness_id": spec.harness}}
        body |= {"stream": True, "timeout_seconds": seconds} | {k: v for k, v in chosen.items() if v}
        try:
            async with self._http.sse(
                "responses",
                method="POST",
                content=json.dumps(body),
                headers={"Idempotency-Key": key, "Content-Type": "application/json"},
                max_event_size=MAX_RESULT_BYTES,
            ) as events:
                await _require_success(events.response)
                async for latest in _responses(events):
                    yield latest
        except httpx2.HTTPError as error:
            if latest is None:
                raise _unreachable(error) from None
        if latest is None:
            raise HarnessError("error", "The harness ended its stream before it named a task.")
        if not latest.ended:
            async for polled in self.attach(latest.id):
                yield polled

    async def _get(self, path: str) -> dict[str, Any]:
        return _object(await self._read(path, MAX_RESULT_BYTES) or b"")

    async def _read(self, path: str, most_bytes: int) -> bytes | None:
        body = bytearray()
        try:
            async with self._http.stream("GET", path) as reply:
                await _require_success(reply)
                async for chunk in reply.aiter_bytes():
                    body += chunk
                    if len(body) > most_bytes:
                        return None
        except httpx2.HTTPError as error:
            raise _unreachable(error) from None
        return bytes(body)


async def _responses(events: httpx2.EventSource) -> Responses:
    if "json" in events.response.headers.get("content-type", ""):  # A repeated key may get the stored result.
        yield _response(_object(await events.response.aread()))
        return
    latest = None
    async for sent in events:
        event = {} if sent.data in ("", "[DONE]") else _object(sent.data)
        if "response" in event:
            given = _response(event["response"])
            if latest is None or given.ended:
                yield (latest := given.model_copy(update={} if given.ended else {"output": []}))
        elif (
            latest
            and event.get("type") == "response.output_item.done"
            and isinstance(event.get("item"), dict)
        ):
            latest.output.append(event["item"])
            yield latest


def _attachment(name: str, content: bytes) -> dict[str, str]:
    kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
    data = f"data:{kind};base64,{base64.b64encode(content).decode()}"
    return {"type": "input_file", "filename": name, "file_data": data}


def _object(text: bytes | str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise HarnessError("error", "The harness did not answer with a JSON object. Check its `url`.")


def _response(value: Any) -> Response:
    try:
        return Response.model_validate(value)
    except ValidationError:
        raise HarnessError("error", "The harness sent a response that the protocol does not allow.") from None


def _unreachable(error: httpx2.HTTPError) -> HarnessError:
    unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
    return HarnessError(
        "unsent" if unsent else "error",
        f"The harness did not answer ({type(error).__name__}). Check its `url`.",
    )


async def _require_success(reply: httpx2.Response) -> None:
    if reply.is_success:
        return
    error: Any = {}
    with suppress(HarnessError):
        error = _object(await reply.aread()).get("error")
    code, message = (
        str(error.get(key, "")) if isinstance(error, dict) else "" for key in ("code", "message")
    )
    busy = reply.status_code == 429 or code in ("session_busy", "harness_busy")
    status: Status = "unsent" if busy else "error" if reply.status_code >= 500 else "refused"
    raise HarnessError(
        status, f"The harness answered {reply.status_code} {code}: {message}", code, reply.status_code
    )


Item = dict[str, Any]

_PROGRESS_CHARACTERS = 2000
# Keeps a talkative harness from filling the audit. The result is complete regardless.
_MOST_REPORTED = 2000


def settled(items: list[Item], *, ended: bool) -> list[Item]:
    """Those that will not change any more."""
    return list(takewhile(lambda item: ended or item.get("status") != "in_progress", items))[:_MOST_REPORTED]


def _parts(item: Item, key: str) -> list[Item]:
    parts = item.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _text(item: Item, key: str = "content") -> str:
    return "".join(as_text(part.get("text", "")) for part in _parts(item, key))


def summary(item: Item) -> str:
    match kind := item.get("type"):
        case "message":
            text = _text(item)
        case "reasoning":
            text = _text(item, "summary")
        case "function_call":
            text = f"calls {item.get('name')}({as_text(item.get('arguments', ''))})"
        case "function_call_output":
            text = f"got {as_text(item.get('output', ''))}"
        case "input_request":
            text = f"asks {item.get('prompt')}"
        case _:
            text = str(kind)
    return excerpt(text, _PROGRESS_CHARACTERS)


def prompt(question: Item) -> str:
    options = [f"{option.get('id')} ({option.get('label')})" for option in _parts(question, "options")]
    if not options and question.get("kind") == "confirm":
        options = ["yes", "no"]
    return as_text(question.get("prompt", "")) + (f"\nAnswer one of: {', '.join(options)}" if options else "")


def result(response: Response) -> dict[str, Any]:
    messages = [_text(item) for item in response.output if item.get("type") == "message"]
    reason = (response.error or {}).get("message") or (response.incomplete_details or {}).get("reason")
    outcome: dict[str, Any] = {"status": response.status, "output": messages[-1] if messages else ""}
    outcome |= {"reason": as_text(reason)} if reason else {}
    if (metadata := response.metadata or {}).get("model_fallback"):
        outcome["model_fallback"] = {"requested": metadata.get("requested_model"), "used": response.model}
    return outcome if response.usage else outcome | {"usage": "unknown"}


def path_of(file: Item) -> str:
    """Some servers give only the base name as `filename`, and the whole as `path`."""
    name, path = str(file.get("filename")), file.get("path")
    is_relative = isinstance(path, str) and not path.startswith("/") and path.endswith(f"/{name}")
    return str(path) if is_relative else name
