"""A job worker's use of its agent's decision workers."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from twogear.agent import Agent
from twogear.engine.errors import Unavailable
from twogear.faults import log
from twogear.settings import Settings
from twogear.store import decision_workers
from twogear.store.database import Database
from twogear.store.decision_workers import Endpoint
from twogear.system1.encoder.remote import Link, Offloading
from twogear.system1.router import Router
from twogear.worker.reconciler import every

LOOK_SECONDS = 2.0


def _arithmetic(identity: str) -> tuple[str, bool]:
    """The files, and whether they run in floating point. Encoders that agree on both differ only by rounding."""
    digest, _, backend = identity.partition(":")
    return digest, bool(backend)


@asynccontextmanager
async def offloading(agent: Agent, router: Router | None, database: Database) -> AsyncIterator[None]:
    """Meanwhile the router's texts go to decision workers, if they give the vectors that it was fitted on."""
    if router is None or router.encoder.device != "cpu":
        yield
        return
    encoder, budget_ms = router.encoder, agent.spec.system1.latency_budget_ms
    # Most of a latency budget must remain for deciding here after all.
    runner = Offloading(encoder.runner, budget_ms / 3000 if budget_ms else math.inf)
    known: dict[Endpoint, Link | None] = {}

    def link_to(to: Endpoint) -> Link | None:
        if _arithmetic(to.encoder) == _arithmetic(encoder.identity):
            return Link(to.host, to.port, to.certificate, to.token, to.device, to.precision)
        log.warning(
            "The decision worker at %s:%s computes other vectors (%s), so it is not used yet. Give both workers "
            "the same encoder, and `--backend onnx-fp32` wherever one runs on a CPU beside a GPU.",
            *(to.host, to.port, to.precision),
        )
        return None

    async def look() -> None:
        nonlocal known
        present = await decision_workers.endpoints(database, agent.name)
        known = {each: known[each] if each in known else link_to(each) for each in present}
        runner.links = [link for link in known.values() if link]
        await asyncio.gather(*(asyncio.to_thread(link.probe) for link in runner.links if not link.answers))

    encoder.runner, looking = runner, asyncio.ensure_future(every(LOOK_SECONDS, look))
    try:
        yield
    finally:
        encoder.runner = runner.local
        looking.cancel()
        await asyncio.wait([looking])


async def suited(agent: Agent, settings: Settings, database: Database) -> Settings:
    """A GPU cannot reproduce the CPU's int8 vectors, so a job worker that has one to ask runs in fp32."""
    if settings.backend == "onnx" and settings.device != "cuda" and agent.spec.system1.mode != "off":
        with suppress(Unavailable):
            present = await decision_workers.endpoints(database, agent.name)
            if any(_arithmetic(each.encoder)[1] for each in present):
                return settings.model_copy(update={"backend": "onnx-fp32"})
    return settings
