# mypy: disable-error-code="import-not-found, untyped-decorator"
"""DBOS, which keeps a workflow's steps in Postgres from within the process. It decides and audits nothing."""

import asyncio
import os

from dbos import DBOS, SetWorkflowID

from benchmarks.peers.ledger import read_goal, record, serve

DBOS(config={"name": "peer", "system_database_url": os.environ["DATABASE_URL"], "run_admin_server": False})
call = DBOS.step()(record)


@DBOS.workflow()
async def work(job: str, steps: int) -> None:
    for number in range(steps):
        await call(job, number)


async def run(_: str, goal: str) -> None:
    job, steps = read_goal(goal)
    with SetWorkflowID(job):
        await work(job, steps)


if __name__ == "__main__":
    DBOS.launch()
    asyncio.run(serve(run))
