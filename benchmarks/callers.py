"""Callers that ask for whole decisions through the batcher, as jobs do."""

import asyncio
import time
from collections.abc import Sequence

from twogear.schemas.system1 import AgentState, Decision
from twogear.serving.batcher import Batcher, next_call
from twogear.system1.router import Router


async def decide(batcher: Batcher, router: Router, text: str) -> Decision:
    state = AgentState(objective=text)
    return await batcher.ask(next_call(router, state, audit_id="benchmark", policy_version="none"))


async def one_at_a_time(batcher: Batcher, router: Router, texts: Sequence[str]) -> list[float]:
    """The seconds that each decision took."""
    seconds = []
    for text in texts:
        began = time.perf_counter()
        await decide(batcher, router, text)
        seconds.append(time.perf_counter() - began)
    return seconds


async def decisions_a_second(batcher: Batcher, router: Router, texts: Sequence[str], callers: int) -> float:
    remaining = iter(texts)

    async def call() -> None:
        for text in remaining:
            await decide(batcher, router, text)

    began = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(callers)))
    return len(texts) / (time.perf_counter() - began)
