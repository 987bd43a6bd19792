"""The decision worker: System 1 alone, on a task queue of its own. It starts no tool and calls no LLM."""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from importlib.metadata import version

from temporalio.client import Client
from temporalio.worker import Worker

from twogear.activities.boundary import DecisionActivities
from twogear.activities.decide import Decider
from twogear.activities.runtime import Runtime
from twogear.agent import Agent
from twogear.engine.errors import ConfigError, Unavailable
from twogear.engine.job.commands import decision_queue
from twogear.engine.spec.catalog import Definition
from twogear.faults import log
from twogear.serving.loading import close_system1, load_system1
from twogear.serving.model_sets import REFRESH_SECONDS, ModelSets
from twogear.settings import Settings
from twogear.store import agents, decision_workers
from twogear.store.database import NO_TENANT, Database
from twogear.store.journal import Journal
from twogear.temporal import Running, running
from twogear.tools.toolbox import Offer
from twogear.worker.reconciler import every

# Longer than a job worker goes on believing that this one is here.
_PARTING_SECONDS = 1.0


async def _definition(agent: Agent, database: Database) -> Definition:
    """MCP tools are described as a job worker has pinned them, so their servers need not be reachable from here."""
    offers = [Offer(function.descriptor) for function in agent.functions]
    remote = (
        agent.spec.tools.keys() - {offer.descriptor.name for offer in offers} - agent.spec.harnesses.keys()
    )
    for attempt in itertools.count():
        async with database.transaction(NO_TENANT) as connection:
            registered = await agents.registered(connection, agent.name)
        tools = registered.tools if registered else {}
        known = [
            Offer(tool.descriptor, tool.server)
            for name, tool in tools.items()
            if name in remote and tool.server in agent.spec.mcp
        ]
        if len(known) == len(remote):
            break
        if attempt == 0:
            log.warning("Waiting for a job worker of %s to list its MCP tools.", agent.name)
        await asyncio.sleep(1)
    return agent.define(offers + known)


@asynccontextmanager
async def decision_worker(
    agent: Agent, settings: Settings, database: Database, temporal: Client
) -> AsyncIterator[Running]:
    definition = await _definition(agent, database)
    router, shadow, explanation = await asyncio.to_thread(load_system1, agent, definition, settings)
    if router is None:
        raise ConfigError(
            f"{agent.name} has `system1.mode: off`, so there is nothing to decide. Remove that line."
        )
    lineups = await ModelSets.open(database, definition, router, shadow=shadow, mode=agent.spec.system1.mode)
    runtime = Runtime(agent.spec, definition, definition.version, Journal(database))
    activities = DecisionActivities(runtime, Decider(runtime, lineups.of, dedicated=True))
    worker = Worker(
        temporal,
        task_queue=decision_queue(agent.name),
        activities=[activities.decide],
        build_id=version("twogear"),
        max_concurrent_activities=256,
        graceful_shutdown_timeout=timedelta(seconds=10),
    )
    identity = str(uuid.uuid4())

    async def report() -> None:
        async with database.transaction(NO_TENANT) as connection:
            await decision_workers.report(connection, identity, agent.name)

    async def keep_reporting() -> None:
        try:
            while True:
                await asyncio.sleep(decision_workers.SIGN_OF_LIFE_SECONDS)
                with suppress(Unavailable):
                    await report()
        finally:
            with suppress(Unavailable):
                async with database.transaction(NO_TENANT) as connection:
                    await decision_workers.withdraw(connection, identity)
            await asyncio.sleep(_PARTING_SECONDS)

    async def chores() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(keep_reporting())
            group.create_task(every(REFRESH_SECONDS, lineups.refresh))

    try:
        async with running(worker, chores(), explanation) as state:
            await report()
            yield state
    finally:
        await close_system1(router)
