"""Putting the catalog to the server as a choice, and checking what comes back."""

import asyncio
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from twogear.engine.canonical import digest
from twogear.engine.spec.catalog import Tool
from twogear.engine.spec.system1 import RemoteSpec
from twogear.system1.questions.forms import TOOL_QUESTION, no_tool_option
from twogear.system1.train import describe

if TYPE_CHECKING:
    from typesafe_sdk import AsyncTypeSafeClient, SystemOneResponse

UNAVAILABLE, INVALID = "remote_unavailable", "remote_invalid"

_TOOLS_A_QUESTION = 254
"""With the option for no tool, the most that Jev takes."""
_DESCRIPTION_CHARACTERS = 300
"""A full question then stays within Jev's 32k tokens."""
_KEPT = 5
_INSTRUCTIONS = "Which tool should be called first to serve this request?"
_NONE_FITS = "The request is for none of the other options."
_CHARACTERS_A_TOKEN = 3


@dataclass(frozen=True)
class Vote:
    ranking: list[tuple[str, float]]
    """The likeliest tools, with the server's own probabilities."""
    none: float


@dataclass
class Reply:
    vote: Vote | None = None
    served_by: str = ""
    """The model that the server says has answered."""
    fault: str | None = None
    cause: str = ""
    """For the log. It quotes neither the request nor the answer."""
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class _Invalid(Exception):
    pass


class RemoteClient:
    def __init__(self, spec: RemoteSpec, tools: Sequence[Tool]) -> None:
        self._spec, self._url = spec, spec.url.rstrip("/").removesuffix("/systemone").removesuffix("/v1")
        ordered = sorted(tools, key=lambda tool: tool.name)
        self._described = {tool.name: describe(tool)[:_DESCRIPTION_CHARACTERS] for tool in ordered}
        names = list(self._described)
        self._none, count = no_tool_option(names), math.ceil(len(names) / _TOOLS_A_QUESTION)
        self._groups = [names[first::count] for first in range(count)]
        self.question = digest([self._url, spec.model, _INSTRUCTIONS, _NONE_FITS, self._described])
        """Differs whenever the same text might get another vote from the same model."""

    def cost(self, reply: Reply) -> float:
        return self._spec.price.of(reply.input_tokens, reply.output_tokens) if self._spec.price else 0.0

    def unpriced_tokens(self, reply: Reply) -> int:
        return 0 if self._spec.price else reply.tokens

    def estimate(self, text: str) -> Reply:
        """What asking will use, roughly."""
        return Reply(input_tokens=sum(self._tokens(text, group) for group in self._groups))

    async def ask(self, text: str) -> Reply:
        """Takes masked text. A failure is a reply too, since it may have cost something."""
        from typesafe_sdk import (
            TypeSafeAPIError,
            TypeSafeAPIResponseValidationError,
            TypeSafeAPITimeoutError,
            TypeSafeError,
        )

        reply = Reply()
        try:
            async with asyncio.timeout(self._spec.timeout):
                reply.vote = await self._vote(text, reply)
        except _Invalid as error:
            reply.fault, reply.cause = INVALID, str(error)
        except TypeSafeAPIResponseValidationError:
            reply.fault, reply.cause = INVALID, "its answer is not in the System One API's format"
        except (TimeoutError, TypeSafeAPITimeoutError):
            reply.fault, reply.cause = UNAVAILABLE, f"it gave no answer in {self._spec.timeout:g} s"
        except TypeSafeAPIError as error:
            reply.fault, reply.cause = UNAVAILABLE, f"it answered with HTTP status {error.status}"
        except TypeSafeError:
            reply.fault, reply.cause = UNAVAILABLE, "it cannot be reached"
        # The server may have billed a request whose answer never came, or cannot be read.
        if not reply.tokens and (reply.fault == INVALID or reply.cause.startswith("it gave no answer")):
            reply.input_tokens = self.estimate(text).input_tokens
        return reply

    async def close(self) -> None:
        if client := vars(self).pop("_client", None):  # It is made at the first request.
            await client.aclose()

    async def _vote(self, text: str, reply: Reply) -> Vote:
        """A catalog past the option limit is asked in groups, and then each group's best against each other."""
        groups = self._groups
        while True:
            votes = await asyncio.gather(
                *(self._choose(text, group, reply) for group in groups), return_exceptions=True
            )
            for vote in votes:
                if isinstance(vote, BaseException):
                    raise vote
            sound = [vote for vote in votes if isinstance(vote, Vote)]
            if len(sound) == 1:
                return sound[0]
            best = sorted(name for vote in sound for name, _ in vote.ranking)
            groups = [
                best[first : first + _TOOLS_A_QUESTION] for first in range(0, len(best), _TOOLS_A_QUESTION)
            ]

    async def _choose(self, text: str, tools: list[str], reply: Reply) -> Vote:
        from typesafe_sdk import Choice

        criteria = self._criteria(tools)
        response = await self._client.system_one(
            state=text, questions={TOOL_QUESTION: Choice(instructions=_INSTRUCTIONS, criteria=criteria)}
        )
        usage = response.usage
        reply.input_tokens += _counted(usage.input_tokens, otherwise=self._tokens(text, tools))
        reply.output_tokens += _counted(usage.output_tokens, otherwise=0)
        served_by = "".join(filter(str.isprintable, response.model))[:100]
        if reply.served_by not in ("", served_by):
            raise _Invalid("two models answered the parts of one decision")
        reply.served_by = served_by
        shares = _checked(response, criteria)
        none = shares.pop(self._none)
        return Vote(sorted(shares.items(), key=lambda entry: (-entry[1], entry[0]))[:_KEPT], none)

    def _criteria(self, tools: list[str]) -> dict[str, str]:
        return {name: self._described[name] for name in tools} | {self._none: _NONE_FITS}

    def _tokens(self, text: str, tools: list[str]) -> int:
        return (
            len(text) + len(_INSTRUCTIONS) + len(json.dumps(self._criteria(tools)))
        ) // _CHARACTERS_A_TOKEN

    @cached_property
    def _client(self) -> "AsyncTypeSafeClient":
        from typesafe_sdk import AsyncTypeSafeClient, RetryPolicy

        logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each URL, credentials included.
        # Everything is given, or the SDK would take another server's address or key from the environment.
        return AsyncTypeSafeClient(
            base_url=self._url,
            api_key=(self._spec.api_key or "").strip() or "none",
            model=self._spec.model,
            timeout=self._spec.timeout,
            retry=RetryPolicy(max_retries=1, backoff_initial=0.2, timeout=self._spec.timeout),
            compression=False,  # Not every compatible server reads zstd.
        )


def _counted(tokens: int | None, *, otherwise: int) -> int:
    return tokens if tokens is not None and 0 <= tokens < 2**31 else otherwise


def _checked(response: "SystemOneResponse", criteria: dict[str, str]) -> dict[str, float]:
    """The SDK checks only types. `confidence` is not read: each server has its own formula for it."""
    if (answer := response.choices.get(TOOL_QUESTION)) is None:
        raise _Invalid("its answer has no choice")
    shares = answer.probabilities
    if answer.choice not in shares or not shares.keys() <= criteria.keys():
        raise _Invalid("it chose an option that was not offered, or gave its choice no probability")
    # Jev rounds to two places, so many small shares may add up to a good deal too little.
    slack = min(0.01 + 0.005 * len(criteria), 0.5)
    if not all(0 <= share <= 1 for share in shares.values()) or abs(sum(shares.values()) - 1) > slack:
        raise _Invalid("its probabilities are not from 0 to 1, or do not add up to 1")
    if shares[answer.choice] < max(shares.values()):
        raise _Invalid("its choice is not its likeliest option")
    return {name: shares.get(name, 0.0) for name in criteria}
