"""The job worker for one agent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from twogear.activities import plan
from twogear.activities.boundary import JobActivities
from twogear.activities.decide import Decider
from twogear.activities.driver import Driver
from twogear.activities.execute import Executor
from twogear.activities.runtime import Runtime
from twogear.agent import Agent
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import JobRef, task_queue
from twogear.engine.policy.roles import Principal
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition, Descriptor
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.serving.loading import close_system1, load_system1
from twogear.serving.model_sets import ModelSets
from twogear.settings import Settings
from twogear.store import agents
from twogear.store.database import NO_TENANT, Database
from twogear.store.journal import Journal
from twogear.store.operations import endings
from twogear.store.workspace import Workspaces
from twogear.system2.planner import Planner
from twogear.temporal import Running, deployment, running, wake
from twogear.tools import workspace
from twogear.tools.outcome import PROGRESS_FACTOR
from twogear.tools.toolbox import Toolbox
from twogear.worker import chores
from twogear.worker.announcing import Announcer, file_model
from twogear.worker.fairness import TEMPORAL_SLOTS, FairTurns
from twogear.worker.learning import LearningActivities
from twogear.worker.offloading import offloading
from twogear.worker.schedules import Scheduler
from twogear.worker.upkeep import Upkeep
from twogear.workflows.job import JobWorkflow
from twogear.workflows.learning import LearningWorkflow
from twogear.workflows.schedule import TickWorkflow

_AGENT_FILE = Principal(DEFAULT_TENANT, "agent file")


async def _register(database: Database, agent: Agent, definition: Definition) -> Definition:
    """Store the definition, with each MCP tool as it was pinned: no model reads an unreviewed change."""
    await agents.publish(
        database, _AGENT_FILE, agent.name, Policy(agent.spec.policy), from_agent_file=True, at_start_up=True
    )
    async with database.transaction(NO_TENANT) as connection:
        for name, tool in sorted(definition.tools.items()):
            if tool.server:
                signed_by = agent.spec.mcp[tool.server].signed_by
                pinned = await agents.pinned(connection, agent.name, tool.descriptor, signed_by)
                if pinned != tool.descriptor:
                    definition = definition.describing(pinned or Descriptor(name=name))
        await agents.announce(connection, definition)
        await endings.set_wanted(connection, agent.name, wanted=agent.spec.webhook is not None)
    return definition


async def _signal(client: Client, agent: str, ref: JobRef, about: str, ended: bool) -> None:
    with suppress(Unavailable):  # The change is stored with a note, so the reconciler resends a lost signal.
        await wake(client, agent, ref, about, ended=ended)


@asynccontextmanager
async def job_worker(
    agent: Agent, settings: Settings, database: Database, temporal: Client
) -> AsyncIterator[Running]:
    async with AsyncExitStack() as stack:
        functions = workspace.connected(agent.functions, Workspaces(database))
        toolbox = await stack.enter_async_context(
            Toolbox(
                functions, agent.spec.mcp, agent.folder, secrets=agent.secrets, files=Workspaces(database)
            )
        )
        definition = await _register(database, agent, agent.define(toolbox.offered()))
        router, shadow, explanation = await asyncio.to_thread(load_system1, agent, definition, settings)
        stack.push_async_callback(close_system1, router)
        await stack.enter_async_context(offloading(agent, router, database))
        system1, models = agent.spec.system1, None
        if router:
            models = await ModelSets.open(database, definition, router, shadow=shadow, mode=system1.mode)
        own = await file_model(database, system1, definition, router, shadow=shadow)
        announcer = Announcer(database, agent.name, own)
        learning = LearningActivities(agent, database, models, own) if models else None
        if learning:
            stack.push_async_callback(learning.vetting.close)
        if shadow and system1.mode is None:
            explanation += " It acts for a tenant once a model is promoted there (`twogear learning`)."
        planner = Planner(agent.spec.system2) if agent.spec.system2 else None
        if planner:
            stack.push_async_callback(planner.close)
        journal = Journal(database, partial(_signal, temporal))
        runtime = Runtime(agent.spec, definition, definition.version, journal)
        decider = Decider(runtime, learning.vetting.models_of if learning else None)
        executor = Executor(runtime, toolbox)
        driver = Driver(
            runtime,
            {
                "decide": decider.begin,
                "plan": partial(plan.begin, runtime, planner),
                "execute": executor.begin,
            },
        )
        activities = JobActivities(runtime, driver)
        longest_call = max((tool.timeout for tool in definition.tools.values()), default=0.0)
        scheduler = Scheduler(agent.spec, journal, temporal, is_local=settings.temporal_address is None)
        upkeep = Upkeep(database, temporal, agent.name, announcer, scheduler)
        stack.push_async_callback(upkeep.check_out)
        # Now, so that a worker which starts once this one is ready has the last word.
        for chore in (upkeep.check_in, scheduler.follow_file):
            with suppress(RPCError):  # A part of Temporal may be down by itself. The chore tries again.
                await chore()
        worker = Worker(
            temporal,
            task_queue=task_queue(agent.name),
            workflows=[JobWorkflow, TickWorkflow, *([LearningWorkflow] if learning else [])],
            activities=[*activities.all(), scheduler.tick, *(learning.all() if learning else [])],
            interceptors=[FairTurns()],
            # The sandbox imports the workflow anew for each job. The replay tests run it in one instead.
            workflow_runner=UnsandboxedWorkflowRunner(),
            deployment_config=deployment(agent.name),
            max_cached_workflows=300,
            # Enough to keep a worker busy, and few enough that none times out while it queues.
            max_concurrent_workflow_tasks=32,
            max_concurrent_activities=TEMPORAL_SLOTS,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
            # A write that is cut off has an unknown outcome, so calls in flight get their whole time.
            graceful_shutdown_timeout=timedelta(seconds=longest_call * PROGRESS_FACTOR + 5),
        )
        async with running(
            worker, chores.run(runtime, temporal, upkeep, scheduler, learning), explanation
        ) as state:
            yield state
