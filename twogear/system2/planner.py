"""System 2: asks an LLM for a job's next turn. The caller does retries, budgets and recording."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, Any

from twogear.engine.errors import SpecError
from twogear.engine.spec.providers import System2Spec
from twogear.system2.brief import Brief, Reply, Request
from twogear.system2.dialects import Chat, Dialect, Responses
from twogear.system2.prompt import encode, write_request
from twogear.system2.replies import PlannerFailure, read_reply

if TYPE_CHECKING:
    from twogear.system2.provider import Provider

__all__ = ["Brief", "Planner", "PlannerFailure", "Reply", "Request"]

_CAP_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_OWN_KEYS = ("messages", "input", "tools")


class Planner:
    def __init__(self, spec: System2Spec) -> None:
        _check_params(spec.params)
        self._spec = spec
        self._dialect: Dialect = Chat() if spec.api == "chat" else Responses()
        self._provider: Provider | None = None

    def prepare(self, brief: Brief) -> Request:
        """Pure, so that the request's cost can be reserved before it is sent."""
        return write_request(brief, self._spec, self._dialect)

    async def send(self, request: Request, *, max_output_tokens: int, timeout: float) -> Reply:
        """Makes one attempt. Raises PlannerFailure if no reply came; an unusable one is a `Reply`."""
        if self._provider is None:
            # In a thread: importing openai would hold up every other job for a second.
            module = await asyncio.to_thread(import_module, "twogear.system2.provider")
            self._provider = self._provider or module.Provider(self._spec)
        caps = self._caps(max_output_tokens)
        body = encode(request.body | caps)
        content = await self._provider.post(self._dialect.path, body, timeout)
        return read_reply(content, request, self._dialect, min(caps.values(), default=None))

    async def close(self) -> None:
        provider, self._provider = self._provider, None
        if provider:
            await provider.close()

    def _caps(self, limit: int) -> dict[str, int]:
        """The budget's cap, under the name that `params` uses for it, or the first that it leaves in."""
        params = self._spec.params
        named = {key: min(params[key], limit) for key in _CAP_KEYS if params.get(key) is not None}
        allowed = [key for key in self._dialect.cap_keys if key not in params]
        return named or dict.fromkeys(allowed[:1], limit)


def _check_params(params: dict[str, Any]) -> None:
    for key, value in params.items():
        path = ("system2", "params", key)
        if key in _OWN_KEYS:
            raise SpecError(path, "Twogear writes this part of the request. Remove it")
        if (key in ("stream", "background") and value) or (key == "n" and value not in (1, None)):
            raise SpecError(path, "the planner reads one whole reply to each request. Remove it")
        if key in _CAP_KEYS and value is not None and (type(value) is not int or value < 1):
            raise SpecError(path, "this is a number of tokens. Write a whole number above 0, or null")
