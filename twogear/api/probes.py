"""Whether the services answer, and the gauges that describe the whole installation."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, get_args

from asyncpg import PostgresError
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector
from starlette.responses import JSONResponse, Response
from temporalio.client import Client

from twogear import temporal
from twogear.engine.errors import Unavailable
from twogear.engine.job.records import ItemKind
from twogear.store import agents
from twogear.store.database import NO_TENANT, Database
from twogear.store.operations import backlog
from twogear.telemetry.metrics import REGISTRY

_PROBE_SECONDS = 2
_GAUGE_SECONDS = 5


async def services_up(database: Database, client: Client | None) -> dict[str, bool]:
    async def postgres() -> bool:
        with suppress(Unavailable, TimeoutError, PostgresError):
            async with asyncio.timeout(_PROBE_SECONDS), database.transaction(NO_TENANT):
                return True
        return False

    if client is None:
        return {"postgres": await postgres()}
    answers = await asyncio.gather(postgres(), temporal.answers(client, _PROBE_SECONDS))
    return dict(zip(("postgres", "temporal"), answers, strict=True))


def readiness(up: Mapping[str, bool], needs: Iterable[str]) -> Response:
    ready = all(up.get(name) for name in needs)
    body = {"status": "ready" if ready else "unavailable"} | {
        name: "up" if up[name] else "down" for name in up
    }
    return JSONResponse(body, 200 if ready else 503)


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"twogear_{name}", meaning, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


def service_gauge(up: Mapping[str, bool]) -> Metric:
    return _gauge("service_up", "Whether this process reaches a service.", ["service"], up)


async def installation_gauges(database: Database, client: Client | None) -> list[Metric]:
    """What cannot be read in time is left out, so that a scrape during an outage still succeeds."""
    up = await services_up(database, client)
    gauges = [service_gauge(up)]
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(_GAUGE_SECONDS):
            if up["postgres"]:
                async with database.transaction(NO_TENANT) as connection:
                    names = await agents.names(connection)
                found = await backlog.read(database)
                gauges += _backlog_gauges(found, names)
            if up["postgres"] and client and up["temporal"]:
                counts = await asyncio.gather(*(temporal.count_workers(client, name) for name in names))
                # Temporal lists workers that have gone, and Postgres those on another namespace.
                polling = dict(zip(names, counts, strict=True))
                workers = {name: min(polling[name], found.workers.get(name, 0)) for name in names}
                gauges.append(_gauge("workers", "Job workers that are asking for work.", ["agent"], workers))
    return gauges


def _backlog_gauges(found: backlog.Backlog, names: list[str]) -> list[Metric]:
    no_jobs = {(name, status): 0 for name in names for status in ("running", "waiting")}
    no_items = {(name, kind): 0 for name in names for kind in get_args(ItemKind)}
    no_halts = dict.fromkeys(("everything", "tool", "system1"), 0)
    # Prometheus cannot see the rise of a series that first appears as 1.
    alerts = {
        (name, f"write_{kind}"): 0 for name in names for kind in ("repeated", "thought_failed")
    } | found.alerts
    by_kind = ["agent", "kind"]
    return [
        _gauge("jobs_open", "Jobs that have not ended.", ["agent", "status"], {**no_jobs, **found.jobs}),
        _gauge("jobs_held", "Jobs that wait with no inbox item.", ["agent", "reason"], found.held),
        _gauge("inbox_items", "Items that wait for a person.", by_kind, {**no_items, **found.inbox}),
        _gauge("inbox_oldest_seconds", "The oldest item's age.", by_kind, {**no_items, **found.oldest}),
        _gauge("halts", "Halts that stand.", ["stops"], {**no_halts, **found.halts}),
        _gauge("alerts", "Alerts that stand.", by_kind, alerts),
        GaugeMetricFamily("twogear_restored", "Whether a restore has halted everything.", found.is_restored),
    ]


class _Scrape(Collector):
    def __init__(self, gauges: Iterable[Metric]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterable[Metric]:
        for family in REGISTRY.collect():
            # The library's own switch for these is global, and they would double every counter's series.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        yield from self._gauges


def exposition(gauges: Iterable[Metric]) -> Response:
    return Response(generate_latest(_Scrape(gauges)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
