"""Starts Twogear and its peers on one Temporal and one Postgres, and runs a job on any of them."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import asyncpg
from temporalio.client import Client

import twogear
from benchmarks import counting_agents, peers
from benchmarks.cluster import Cluster
from benchmarks.environments import python_with
from benchmarks.peers.ledger import goal_of, read_goal
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, raw

# The process that serves each contender, and what it is asked to run.
CONTENDERS = {
    "twogear_write": ("system1", "record_all"),
    "twogear_read": ("system1", "look_at_all"),
    "twogear_decided_write": ("system1", "sort_and_record"),
    "twogear_one_read": ("system1", "look"),
    "twogear_one_read_remote": ("remote", "look"),
    "twogear_llm": ("planner", ""),
    "pydantic_ai_instant": ("pydantic_worker", "instant"),
    "pydantic_ai_llm": ("pydantic_worker", "llm"),
    "langgraph_agent": ("langgraph_server", ""),
    "dbos": ("dbos_server", ""),
    "bare_temporal": ("bare_worker", ""),
    "bare_temporal_with_local": ("bare_worker", "with_local"),
}
_STORED_STEPS = {
    "langgraph_server": "SELECT count(*) FROM checkpoints WHERE thread_id = $1",
    "dbos_server": "SELECT count(*) FROM dbos.operation_outputs WHERE workflow_uuid = $1",
}


@dataclass(frozen=True)
class Contender:
    name: str
    pids: dict[str, int]
    """The processes that work for it. A service that it does not use is not among them."""
    run: Callable[[str, int], Awaitable[None]]
    """Runs a job of this name and so many steps to its end."""
    check: Callable[[str, int], Awaitable[None]]
    """Raises unless the contender's own records show that the job ran as it was meant to."""


def _python_for(server: str) -> str:
    if server == "bare_worker":
        return sys.executable
    if server == "dbos_server":
        return str(python_with("dbos", peers.DBOS_REQUIREMENTS))
    return str(python_with("steps", peers.REQUIREMENTS))


@asynccontextmanager
async def started(folder: Path, names: Collection[str]) -> AsyncIterator[dict[str, Contender]]:
    def plan(seen: Seen) -> Move:
        llm.requests.clear()
        return raw(_completion(*read_goal(seen.goal), len(seen.results)))

    async with AsyncExitStack() as stack:
        llm = stack.enter_context(ScriptedLLM(plan))
        specs = {name: counting_agents.with_system1(name, folder) for name in ("system1", "remote")}
        specs["planner"] = counting_agents.with_planner(folder, llm.url)
        agents = {name: folder / f"{name}.yaml" for name in specs}
        for name, spec in specs.items():
            agents[name].write_text(json.dumps(spec), encoding="utf-8")
        cluster = await asyncio.to_thread(stack.enter_context, Cluster(folder, specs["system1"]))
        address, database_url = cluster.services.temporal_address or "", cluster.services.database_url
        environment = {
            "PATH": os.environ.get("PATH", ""),  # Little else, so that no tracing or proxy is switched on.
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "TEMPORAL_ADDRESS": address,
            "DATABASE_URL": database_url,
            "LLM_URL": llm.url,
        }
        servers, helpers = {CONTENDERS[name][0] for name in names}, {}
        if "remote" in servers:  # First, so that its job worker finds it at once.
            decisions = cluster.start_worker(
                "--decisions", "--device", "cpu", "--agent", str(agents["remote"])
            )
            helpers["remote"] = {"decision_worker": cluster.ready(decisions).pid}
        processes: dict[str, subprocess.Popen[bytes]] = {
            server: cluster.start_worker("--device", "cpu", "--agent", str(agents[server]))
            if server in agents
            else cluster.start_other([_python_for(server), "-m", f"benchmarks.peers.{server}"], environment)
            for server in servers
        }
        greetings = {server: cluster.greeting(process) for server, process in processes.items()}
        temporal = await Client.connect(address)
        database = await stack.enter_async_context(asyncpg.create_pool(database_url, min_size=1, max_size=2))
        services = cluster.services.pids()

        async def contender(name: str) -> Contender:
            server, variant = CONTENDERS[name]
            pids = {"python": processes[server].pid} | helpers.get(server, {})
            if server in agents:
                client = twogear.AsyncClient(cluster.url, cluster.key, agent=agents[server])
                jobs = _Twogear(await stack.enter_async_context(client), database, variant)
                return Contender(name, pids | {"api": cluster.api.pid} | services, jobs.run, jobs.check)
            if server in _STORED_STEPS:
                run = partial(_run_in_library, int(greetings[server]), variant)
                check = partial(_check_stored, database, _STORED_STEPS[server])
                return Contender(name, pids | {"postgres": services["postgres"]}, run, check)
            pids |= {"temporal": services["temporal"]}
            start = partial(_run_workflow, temporal, server, variant)
            return Contender(name, pids, start, partial(_check_activities, temporal))

        yield {name: await contender(name) for name in names}


def _completion(job: str, steps: int, done: int) -> dict[str, Any]:
    """Written out whole, because pydantic-ai insists on fields that the scripted replies leave out."""
    function = {"name": "record", "arguments": json.dumps({"job": job, "number": done})}
    call = {"id": f"call_{job}_{done}", "type": "function", "function": function}
    said, reason = ({"tool_calls": [call]}, "tool_calls") if done < steps else ({"content": "Done."}, "stop")
    return {
        "id": f"chatcmpl-{job}-{done}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": "scripted",
        "choices": [{"index": 0, "message": {"role": "assistant", **said}, "finish_reason": reason}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
    }


def require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(f"The measurement is void: {problem}")


@dataclass(frozen=True)
class _Twogear:
    client: twogear.AsyncClient
    database: "asyncpg.Pool[asyncpg.Record]"
    route: str
    """What System 1 is to choose. Empty: the planner gets the goal that the peers get."""

    async def run(self, job: str, steps: int) -> None:
        goal = counting_agents.GOALS[self.route] if self.route else goal_of(job, steps)
        context = {"job": job, "numbers": list(range(steps))} if self.route else {}
        ended = await self.client.run(goal, id=job, context=context)
        require((ended.status, ended.output) == ("completed", "Done."), f"a job ended as {ended}")

    async def check(self, job: str, steps: int) -> None:
        by = (await self.client.show(job)).usage.decided_by
        expected = {"": (0, steps + 1), "sort_and_record": (steps + 1, 0)}.get(self.route, (1, 0))
        require((by["system1"], by["system2"]) == expected, f"{job} was decided by {by}")
        kinds = [record.kind async for record in self.client.audit_show(job, full=False)]
        require(kinds.count("result") == steps, f"{job} has {kinds.count('result')} results on record")
        require((await self.client.audit_verify(job)).ok, f"the audit of {job} does not verify")
        writes = await self.database.fetchval(
            """SELECT count(*) FROM twogear.effects JOIN twogear.jobs ON jobs.uid = job
               WHERE jobs.tenant = 'default' AND id = $1 AND effect = 'once' AND state = 'done'""",
            job,
        )
        require(writes == (0 if self.route.startswith("look") else steps), f"{job} made {writes} writes")


async def _run_workflow(temporal: Client, queue: str, variant: str, job: str, steps: int) -> None:
    output = await temporal.execute_workflow(
        "job", args=[goal_of(job, steps), variant], id=job, task_queue=queue
    )
    require(output == "Done.", f"{job} answered {output!r}")


async def _check_activities(temporal: Client, job: str, steps: int) -> None:
    history = await temporal.get_workflow_handle(job).fetch_history()
    done = sum(event.HasField("activity_task_completed_event_attributes") for event in history.events)
    require(done >= steps, f"{job} ran only {done} activities, so it was not durable")


async def _run_in_library(port: int, variant: str, job: str, steps: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(json.dumps([variant, goal_of(job, steps)]).encode() + b"\n")
    output = await reader.read()
    writer.close()
    require(output == b"Done.", f"{job} answered {output!r}")


async def _check_stored(database: "asyncpg.Pool[asyncpg.Record]", query: str, job: str, steps: int) -> None:
    stored = await database.fetchval(query, job)
    require(stored >= steps, f"{job} stored only {stored} steps, so it was not durable")
