"""Starts Twogear and its peers on one Temporal and one Postgres, and runs a job on any of them."""

import asyncio
import json
import os
import subprocess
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
from twogear.engine.job.commands import JobRef

# The process that serves each contender, and what it is asked to run.
CONTENDERS = {
    "twogear_write": ("playbooks", counting_agents.WRITE_GOAL),
    "twogear_read": ("playbooks", counting_agents.READ_GOAL),
    "twogear_llm": ("planner", ""),
    "pydantic_ai_instant": ("pydantic_worker", "instant"),
    "pydantic_ai_llm": ("pydantic_worker", "llm"),
    "langgraph_agent": ("langgraph_server", "agent"),
    "langgraph_one_node": ("langgraph_server", "one_node"),
    "bare_temporal": ("bare_worker", ""),
}


@dataclass(frozen=True)
class Contender:
    name: str
    pids: dict[str, int]
    """The processes that work for it. A service that it does not use is not among them."""
    run: Callable[[str, int], Awaitable[str | None]]
    """Runs a job of this name and so many steps to its end. Returns its workflow's id, if it has one."""
    check: Callable[[str, int], Awaitable[None]]
    """Raises unless the contender's own records show that the job ran as it was meant to."""


@dataclass(frozen=True)
class Field:
    contenders: dict[str, Contender]
    temporal: Client


@asynccontextmanager
async def started(folder: Path, names: Collection[str]) -> AsyncIterator[Field]:
    python = python_with("steps", peers.REQUIREMENTS)

    def plan(seen: Seen) -> Move:
        llm.requests.clear()
        return raw(_completion(*read_goal(seen.goal), len(seen.results)))

    async with AsyncExitStack() as stack:
        llm = stack.enter_context(ScriptedLLM(plan))
        cluster = stack.enter_context(Cluster(folder, counting_agents.with_playbooks(folder)))
        agents = {"playbooks": folder / "agent.yaml", "planner": folder / "planner.yaml"}
        agents["planner"].write_text(
            json.dumps(counting_agents.with_planner(folder, llm.url)), encoding="utf-8"
        )
        address, database_url = cluster.services.temporal_address or "", cluster.services.database_url
        environment = {
            "PATH": os.environ.get("PATH", ""),  # Little else, so that no tracing or proxy is switched on.
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "TEMPORAL_ADDRESS": address,
            "DATABASE_URL": database_url,
            "LLM_URL": llm.url,
        }
        processes: dict[str, subprocess.Popen[bytes]] = {
            server: cluster.start_worker("--agent", str(agents[server]))
            if server in agents
            else cluster.start_other([str(python), "-m", f"benchmarks.peers.{server}"], environment)
            for server in {CONTENDERS[name][0] for name in names}
        }
        greetings = {server: cluster.greeting(process) for server, process in processes.items()}
        temporal = await Client.connect(address)
        database = await stack.enter_async_context(asyncpg.create_pool(database_url, min_size=1, max_size=2))
        services = cluster.services.pids()

        def contender(name: str) -> Contender:
            server, variant = CONTENDERS[name]
            pids = {"python": processes[server].pid}
            if server in agents:
                jobs = _Twogear(
                    stack.enter_context(cluster.client(agents[server])), temporal, database, variant
                )
                return Contender(name, pids | {"api": cluster.api.pid} | services, jobs.run, jobs.check)
            if server == "langgraph_server":
                run = partial(_run_graph, int(greetings[server]), variant)
                pids |= {"postgres": services["postgres"]}
                return Contender(name, pids, run, partial(_check_checkpoints, database))
            pids |= {"temporal": services["temporal"]}
            start = partial(_run_workflow, temporal, server, variant)
            return Contender(name, pids, start, partial(_check_activities, temporal))

        yield Field({name: contender(name) for name in names}, temporal)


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
    client: twogear.Client
    temporal: Client
    database: "asyncpg.Pool[asyncpg.Record]"
    goal: str
    """For System 1 to route. Empty: the planner gets the goal that the peers get."""

    async def run(self, job: str, steps: int) -> str:
        goal = self.goal or goal_of(job, steps)
        context = {"job": job, "numbers": list(range(steps))} if self.goal else {}
        await asyncio.to_thread(self.client.run, goal, id=job, context=context, detach=True)
        # The end is awaited as the peers' is, with one long poll on Temporal. The client would poll the API.
        uid = await self.database.fetchval(
            "SELECT uid::text FROM twogear.jobs WHERE tenant = 'default' AND id = $1", job
        )
        workflow_id = JobRef("default", uid).workflow_id
        await self.temporal.get_workflow_handle(workflow_id).result()
        return workflow_id

    async def check(self, job: str, steps: int) -> None:
        ended = self.client.show(job)
        require((ended.status, ended.output) == ("completed", "Done."), f"a job ended as {ended}")
        by = ended.usage.decided_by
        expected = (1, 0) if self.goal else (0, steps + 1)
        require((by["system1"], by["system2"]) == expected, f"{job} was decided by {by}")
        kinds = [record.kind for record in self.client.audit_show(job, full=False)]
        require(kinds.count("result") == steps, f"{job} has {kinds.count('result')} results on record")
        require(self.client.audit_verify(job).ok, f"the audit of {job} does not verify")
        writes = await self.database.fetchval(
            """SELECT count(*) FROM twogear.effects JOIN twogear.jobs ON jobs.uid = job
               WHERE jobs.tenant = 'default' AND id = $1 AND effect = 'once' AND state = 'done'""",
            job,
        )
        require(
            writes == (0 if self.goal == counting_agents.READ_GOAL else steps), f"{job} made {writes} writes"
        )


async def _run_workflow(temporal: Client, queue: str, variant: str, job: str, steps: int) -> str:
    args = [goal_of(job, steps), *filter(None, [variant])]
    output = await temporal.execute_workflow("job", args=args, id=job, task_queue=queue)
    require(output == "Done.", f"{job} answered {output!r}")
    return job


async def _check_activities(temporal: Client, job: str, steps: int) -> None:
    history = await temporal.get_workflow_handle(job).fetch_history()
    done = sum(event.HasField("activity_task_completed_event_attributes") for event in history.events)
    require(done >= steps, f"{job} ran only {done} activities, so it was not durable")


async def _run_graph(port: int, graph: str, job: str, steps: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(json.dumps([graph, goal_of(job, steps)]).encode() + b"\n")
    output = await reader.read()
    writer.close()
    require(output == b"Done.", f"{job} answered {output!r}")


async def _check_checkpoints(database: "asyncpg.Pool[asyncpg.Record]", job: str, steps: int) -> None:
    stored = await database.fetchval("SELECT count(*) FROM checkpoints WHERE thread_id = $1", job)
    require(stored >= steps, f"{job} stored only {stored} checkpoints, so it was not durable")
