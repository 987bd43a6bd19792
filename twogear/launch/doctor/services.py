"""Checks of Postgres and Temporal, for whoever holds their addresses or the local home."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from twogear import temporal
from twogear.engine.errors import TwogearError
from twogear.launch.doctor.findings import (
    NO_AGENT,
    Finding,
    Patient,
    fault,
    guarded,
    of_alert,
    of_catalog,
    of_halts,
    of_held,
    of_workers,
)
from twogear.launch.embedded import Services
from twogear.launch.home import Home
from twogear.settings import Settings
from twogear.store import agents
from twogear.store.database import NO_TENANT, Database, connect
from twogear.store.migrate import require_migrated
from twogear.store.operations import backlog

_SETTINGS = {"postgres": "TWOGEAR_DATABASE_URL", "temporal": "TWOGEAR_TEMPORAL_ADDRESS"}


def examine(settings: Settings, patient: Patient) -> Iterator[Finding]:
    url, address, services = settings.database_url, settings.temporal_address, Services(settings)
    with ExitStack() as held:
        if not (url and address):
            findings = list(guarded("programs", _examine_home(settings, services)))
            yield from findings
            # Servers are started only where that downloads and creates nothing.
            if all(each.status == "ok" for each in findings) and services.has_data():
                try:
                    held.enter_context(services)
                    url, address = services.database_url, services.temporal_address
                except TwogearError as error:
                    yield fault("services", error)
        names = [patient.name] if patient.name else []
        alive: dict[str, int] = {}
        if url:
            yield from guarded("postgres", _examine_postgres(url, settings, patient, names, alive))
        if address:
            dev = Home(settings.home).running_dev()
            # On the local stack, each command brings its own worker.
            expected = names if settings.temporal_address else [dev.agent] if dev else []
            yield from guarded("temporal", _examine_temporal(address, settings, expected, alive))


def _examine_home(settings: Settings, services: Services) -> Iterator[Finding]:
    programs = services.programs()
    folders = {"TWOGEAR_HOME": settings.home} | (
        {} if all(programs.values()) else {"TWOGEAR_CACHE": settings.cache}
    )
    for variable, folder in folders.items():
        if obstacle := _obstacle(folder.expanduser().absolute()):
            yield Finding(
                "home", "fault", f"{obstacle} is not a folder that this user may write to. Set {variable}."
            )
    for name, program in programs.items():
        if program:
            yield Finding("programs", "ok", f"The local {name} is {program}.")
        else:
            remedy = f"With no network, put it on PATH, or set {_SETTINGS[name]}."
            cause = f"There is no {name} yet. The first job downloads it from conda-forge."
            yield Finding("programs", "warning", f"{cause} {remedy}")


def _obstacle(folder: Path) -> Path | None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    return None if os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir() else nearest


def _examine_postgres(
    url: str, settings: Settings, patient: Patient, names: list[str], alive: dict[str, int]
) -> Iterator[Finding]:
    """With no agent file, the registered agents are added to `names`. Their live workers go in `alive`."""

    async def version() -> int:
        connection = await connect(url)
        await connection.close()
        return connection.get_server_version().major

    async def stored() -> list[Finding]:
        async with Database(url) as database:
            async with database.transaction(NO_TENANT, "snapshot") as connection:
                names[:] = names or await agents.names(connection)
                pins = [pin for name in names for pin in await agents.pinned_tools(connection, name)]
                applied = [await agents.applied_policy(connection, name) for name in names]
            found = await backlog.read(database)
        alive.update(dict.fromkeys(names, 0) | found.workers)
        findings = [*of_catalog(pins, patient), *of_halts(found.halts.total(), is_restored=found.is_restored)]
        findings += [Finding("policy", "warning", policy.notice) for policy in applied if policy]
        findings += [of_alert(*key, count) for key, count in found.alerts.items() if key[0] in names]
        for (agent, reason), count in found.held.items():
            findings += of_held(agent, reason, count) if agent in names else ()
        if not names:
            findings.append(NO_AGENT)
        return findings

    yield Finding("postgres", "ok", f"Postgres {asyncio.run(version())} answers.")
    try:
        asyncio.run(require_migrated(url))
    except TwogearError as error:
        # The local stack migrates its own database as it starts.
        yield Finding("schema", "fault" if settings.database_url else "warning", str(error))
        return
    yield Finding("schema", "ok", "The schema is up to date.")
    yield from asyncio.run(stored())


def _examine_temporal(
    address: str, settings: Settings, expected: list[str], alive: dict[str, int]
) -> Iterator[Finding]:
    async def workers() -> list[int]:
        client = await temporal.connect(settings, address)
        return [await temporal.count_workers(client, name) for name in expected]

    counts = asyncio.run(workers())
    yield Finding("temporal", "ok", f"Temporal at {address} has the namespace {settings.temporal_namespace}.")
    for name, count in zip(expected, counts, strict=True):
        yield of_workers(name, min(count, alive.get(name, count)))
