"""The floor: one Temporal activity a step, perhaps after a local one. It decides and audits nothing."""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from benchmarks.peers.ledger import read_goal, record


@activity.defn
async def call(job: str, number: int) -> int:
    return await record(job, number)


@activity.defn
async def think() -> None:
    pass


@workflow.defn(name="job")
class Job:
    @workflow.run
    async def run(self, goal: str, variant: str) -> str:
        job, steps = read_goal(goal)
        for number in range(steps):
            if variant == "with_local":
                await workflow.execute_local_activity(think, start_to_close_timeout=timedelta(minutes=1))
            await workflow.execute_activity(
                call, args=[job, number], start_to_close_timeout=timedelta(minutes=1)
            )
        return "Done."


async def main() -> None:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    async with Worker(client, task_queue="bare_worker", workflows=[Job], activities=[call, think]):
        print("ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
