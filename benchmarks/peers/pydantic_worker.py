# mypy: disable-error-code="import-not-found"
"""A Temporal worker for the pydantic-ai agents."""

import asyncio
import os

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

# Passed through, so that the sandbox does not build the agents again for every job.
with workflow.unsafe.imports_passed_through():
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin

    from benchmarks.peers.pydantic_agents import AGENTS


@workflow.defn(name="job")
class Job:
    __pydantic_ai_agents__ = list(AGENTS.values())

    @workflow.run
    async def run(self, goal: str, agent: str) -> str:
        return str((await AGENTS[agent].run(goal)).output)


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[PydanticAIPlugin()])
    async with Worker(client, task_queue="pydantic_worker", workflows=[Job]):
        print("ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
