"""The API alone, or a worker alone, on services that someone else runs."""

import asyncio
import gc
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Literal

from temporalio.client import Client

from twogear import temporal
from twogear.agent import Agent
from twogear.engine.errors import ConfigError, Unavailable
from twogear.faults import log
from twogear.settings import Settings, read_settings
from twogear.store import restores
from twogear.store.database import Database
from twogear.store.migrate import require_migrated
from twogear.telemetry import metrics

Phase = Literal["working", "stopping"]

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


@asynccontextmanager
async def _connected() -> AsyncIterator[tuple[Settings, Database, Client]]:
    settings = read_settings()
    if not settings.database_url or not settings.temporal_address:
        raise ConfigError(
            "This command needs both TWOGEAR_DATABASE_URL and TWOGEAR_TEMPORAL_ADDRESS. "
            "Set them, or use `twogear dev`, which starts the services itself."
        )
    await require_migrated(settings.database_url)
    client = await temporal.connect(settings, settings.temporal_address)
    async with Database(settings.database_url) as database:
        await restores.check_identity(database)
        yield settings, database, client


@asynccontextmanager
async def _monitored(
    settings: Settings, database: Database, client: Client, *, of_worker: bool
) -> AsyncIterator[Callable[[Phase], None]]:
    """Opens the metrics port, if there is one. Yields the way to tell it of each phase."""
    if settings.metrics_port is None:
        yield lambda phase: None
        return
    from twogear.api.monitor import Monitor, serving

    monitor = Monitor(database, client, of_worker)
    async with serving(monitor, settings.metrics_host, settings.metrics_port):
        yield partial(setattr, monitor, "phase")


@contextmanager
def _working(enter: Callable[[Phase], None], what: str) -> Iterator[None]:
    # What start-up has made stays for good, and each full collection would walk through all of it.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    enter("working")
    log.info("%s is ready.", what)
    try:
        yield
    finally:
        enter("stopping")
        log.info("%s is stopping.", what)


async def serve(host: str, port: int, default_agent: str | None, ready: Callable[[str], None]) -> None:
    from twogear.api.app import listen, serving
    from twogear.api.service import Service

    async with (
        _connected() as connections,
        _monitored(*connections, of_worker=False) as enter,
        serving(Service(*connections, default_agent), listen(host, port)) as url,
    ):
        with _working(enter, "The API"):
            ready(url)
            await asyncio.Event().wait()


async def work(
    agent: Agent, ready: Callable[[str], None], *, decisions: bool, device: str | None, backend: str | None
) -> None:
    from twogear.worker import offloading
    from twogear.worker.decisions import decision_worker
    from twogear.worker.jobs import job_worker

    chosen = {name: value for name, value in (("device", device), ("backend", backend)) if value}
    async with (
        _connected() as (settings, database, client),
        _monitored(settings, database, client, of_worker=True) as enter,
    ):
        settings = settings.model_copy(update=chosen)
        # A job worker starts again if it must change its back end to use a decision worker.
        for starts in itertools.count():
            settings = settings if decisions else await offloading.suited(agent, settings, database)
            worker = decision_worker if decisions else partial(job_worker, temporal=client)
            async with worker(agent, settings, database) as running:
                metrics.expect(agent.name)
                with _working(enter, f"The worker for {agent.name}"):
                    (log.warning if starts else ready)(running.system1)
                    while not (await asyncio.wait([running.failed], timeout=offloading.LOOK_SECONDS))[0]:
                        if not decisions and await offloading.suited(agent, settings, database) != settings:
                            log.warning("This worker starts again in fp32, to match a decision worker.")
                            break
                    else:
                        raise Unavailable(
                            "The worker has stopped by itself. See the log above, and start it again."
                        )
