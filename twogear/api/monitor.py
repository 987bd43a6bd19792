"""A port that serves only probes and metrics. It asks for no key, so it is off unless a setting opens it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from temporalio.client import Client

from twogear.api import probes
from twogear.api.app import listen, running
from twogear.engine.errors import ConfigError
from twogear.store.database import Database


@dataclass
class Monitor:
    database: Database
    temporal: Client
    of_worker: bool
    phase: Literal["starting", "working", "stopping"] = "starting"

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(self, request: Request) -> Response:
        if self.phase != "working":
            return JSONResponse({"status": self.phase}, 503)
        up = await probes.services_up(self.database, self.temporal)
        return probes.readiness(up, up if self.of_worker else ["postgres"])

    async def metrics(self, request: Request) -> Response:
        if self.of_worker:
            up = await probes.services_up(self.database, self.temporal)
            return probes.exposition([probes.service_gauge(up)])
        return probes.exposition(await probes.installation_gauges(self.database, self.temporal))


@asynccontextmanager
async def serving(monitor: Monitor, host: str, port: int) -> AsyncIterator[None]:
    """On the process's own event loop, so that a loop that is stuck fails the liveness probe."""
    try:
        listener = listen(host, port)
    except ConfigError as error:
        cause = str(error).rpartition(". ")[0]
        raise ConfigError(f"{cause}. Give each process a TWOGEAR_METRICS_PORT of its own.") from None
    routes = {"/healthz": monitor.health, "/readyz": monitor.ready, "/metrics": monitor.metrics}
    app = Starlette(routes=[Route(path, answer) for path, answer in routes.items()])
    async with running(app, listener, grace_seconds=1):
        yield
