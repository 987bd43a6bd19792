"""System 2: asks an LLM for a job's next turn. The caller does retries, budgets and recording."""

import asyncio
import re
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from twogear.engine.spec.providers import Price, System2Spec
from twogear.system2.brief import Brief, Reply, Request
from twogear.system2.dialects import CUT_SHORT, Chat, Dialect, Malformed, Responses
from twogear.system2.failures import PlannerFailure, Refusal
from twogear.system2.prices import address_of, price_of
from twogear.system2.prompt import encode, write_request
from twogear.system2.replies import read_only_part, read_reply
from twogear.system2.settings import CAP_KEYS, CHAT_CAP_KEYS, check_settings

if TYPE_CHECKING:
    from twogear.system2.provider import Provider

__all__ = ["Brief", "Planner", "PlannerFailure", "Reply", "Request"]

# Small at first: providers count the cap against rate limits, and a lost request is charged for all of it.
_OUTPUT_CAPS = (4096, 16_384, 65_536)
_SMALLEST_LOWERED_CAP = 1024
_MOST_REWRITES = 10
_UNSUPPORTED = re.compile("unsupported|not supported|unknown|unrecognized|not permitted", re.IGNORECASE)


class Planner:
    def __init__(self, spec: System2Spec) -> None:
        check_settings(spec)
        self.spec = spec
        self._dialect: Dialect = (Responses if spec.api == "responses" else Chat)(spec.model)
        self._params = spec.params
        # Servers that do not know the newer name may ignore it, while those that need it say so.
        is_openais = re.match(r"https://[^/]*\.(openai|azure)\.com\b", address_of(spec))
        self._cap_keys = CHAT_CAP_KEYS[:: -1 if is_openais else 1]
        self._provider: Provider | None = None
        self.is_loaded = False

    async def load(self) -> None:
        """Import openai and the prices in a thread, since that would hold up every other job for a second."""
        if not self.is_loaded:
            await asyncio.to_thread(import_module, "twogear.system2.provider")
            await asyncio.to_thread(price_of, self.spec)
            self.is_loaded = True

    def price(self, input_tokens: int) -> Price | None:
        return price_of(self.spec, input_tokens)

    def output_cap(self, brief: Brief) -> int:
        """A model that reasons at length is given more room, for the rest of the job."""
        cut_off = sum(turn.feedback == CUT_SHORT for turn in brief.turns)
        return self.spec.max_output_tokens or _OUTPUT_CAPS[min(cut_off, len(_OUTPUT_CAPS) - 1)]

    def prepare(self, brief: Brief, context_tokens: int | None = None) -> Request:
        """Pure, so that the request's cost can be reserved before it is sent."""
        return write_request(brief, self._dialect, self._params, context_tokens or self.spec.context_tokens)

    async def send(self, request: Request, *, max_output_tokens: int, timeout: float) -> Reply:
        """Gets at most one reply. Raises PlannerFailure if none came; an unusable one is a `Reply`.

        A refused request costs nothing, so where the refusal says what would do, that is sent at once.
        """
        await self.load()
        provider = self._provider = self._provider or import_module("twogear.system2.provider").Provider(
            self.spec
        )
        cap, context = max_output_tokens, self.spec.context_tokens
        deadline = asyncio.get_running_loop().time() + timeout
        for rewrites in range(_MOST_REWRITES + 1):
            if ("messages" in request.body) != (
                self._dialect.name == "chat"
            ):  # Another job has learned better.
                request = self.prepare(request.brief, context)
            dialect, caps = self._dialect, self._caps(cap)
            left = max(round(deadline - asyncio.get_running_loop().time(), 1), 0.1)
            try:
                body = await provider.post(dialect.path, encode(request.body | caps), left)
                return self._read(body, request, dialect, min(caps.values(), default=None), provider.host)
            except Malformed as problem:
                return Reply(malformed=str(problem), request=request)
            except Refusal as error:
                refusal = error
            about_the_cap = refusal.status in (400, 422) and any(key in refusal.said for key in caps)
            if rewrites < len(CAP_KEYS) and self._learn(refusal, caps):
                request = self.prepare(request.brief, context)
            elif about_the_cap and cap > _SMALLEST_LOWERED_CAP:
                cap //= 2
            elif refusal.meant_status == 413:
                context = request.input_tokens * 2 // 3
                if (shorter := self.prepare(request.brief, context)).input_tokens >= request.input_tokens:
                    break
                request = shorter
            else:
                break
        raise refusal.as_failure(provider.host)

    async def close(self) -> None:
        provider, self._provider = self._provider, None
        if provider:
            await provider.close()

    def _learn(self, refusal: Refusal, caps: dict[str, int]) -> bool:
        """Whether the refusal named a better form for a part of the request that the agent file leaves open."""
        said = refusal.said
        if refusal.status not in (400, 404, 422):
            return False
        if "v1/responses" in said and self.spec.api is None and "max_output_tokens" not in caps:
            self._dialect = Responses(self.spec.model)
        elif not _UNSUPPORTED.search(said):
            return False
        elif refused := [key for key in CHAT_CAP_KEYS if key in caps and key in said]:
            self._cap_keys = CHAT_CAP_KEYS[:: -1 if refused == ["max_tokens"] else 1]
            return self._caps(1).keys() != caps.keys()
        elif "encrypted" in said.lower() and "include" not in self.spec.params:
            self._params = self.spec.params | {"include": None}
        else:
            return False
        return True

    def _caps(self, limit: int) -> dict[str, int]:
        """The budget's cap, under the name that `params` uses for it, or the first that it leaves in."""
        params = self.spec.params
        named = {key: min(params[key], limit) for key in CAP_KEYS if params.get(key) is not None}
        keys = self._cap_keys if self._dialect.name == "chat" else ("max_output_tokens",)
        return named or dict.fromkeys([key for key in keys if key not in params][:1], limit)

    def _read(
        self, body: dict[str, Any], request: Request, dialect: Dialect, cap: int | None, host: str
    ) -> Reply:
        reply = read_reply(body, request, dialect, cap)
        if read_only_part(body, request, reply.input_tokens):
            raise PlannerFailure(
                f"The LLM at {host} read only {reply.input_tokens:,} tokens of about {request.input_tokens:,}, "
                "so its context window is too small and its reply was not used. Enlarge the window (for Ollama, "
                "set OLLAMA_CONTEXT_LENGTH), or lower `system2.context_tokens` to fit it",
                retryable=False,
                maybe_billed=True,
            )
        return replace(reply, request=request)
