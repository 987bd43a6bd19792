"""The API alone, or a worker alone, on services that someone else runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from temporalio.client import Client

from twogear import temporal
from twogear.agent import Agent
from twogear.engine.errors import ConfigError, Unavailable
from twogear.settings import Settings, read_settings
from twogear.store.database import Database
from twogear.store.migrate import require_migrated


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
        yield settings, database, client


async def serve(host: str, port: int, default_agent: str | None, ready: Callable[[str], None]) -> None:
    from twogear.api.app import listen, serving
    from twogear.api.service import Service

    async with (
        _connected() as connections,
        serving(Service(*connections, default_agent), listen(host, port)) as url,
    ):
        ready(url)
        await asyncio.Event().wait()


async def work(
    agent: Agent, ready: Callable[[str], None], *, decisions: bool, device: str | None, backend: str | None
) -> None:
    from twogear.worker.decisions import decision_worker
    from twogear.worker.jobs import job_worker

    start = decision_worker if decisions else job_worker
    chosen = {name: value for name, value in (("device", device), ("backend", backend)) if value}
    async with (
        _connected() as (settings, database, client),
        start(agent, settings.model_copy(update=chosen), database, client) as running,
    ):
        ready(running.system1)
        await asyncio.wait([running.failed])
        raise Unavailable("The worker has stopped by itself. See the log above, and start it again.")
