"""Named fault points: either side of each commit that adds to a job's chain.

A commit is named for its records, and numbered if the name comes again: `claimed#2`. The points are
patched in from here, so the product holds no switch for tests.
"""

import asyncio
import os
from collections import Counter
from pathlib import Path

import openai  # noqa: F401  Loaded once, by the fork server.

import twogear
from twogear import temporal
from twogear.store.database import Database
from twogear.store.journal import Journal
from twogear.worker.jobs import job_worker

CRASHED = 77


def watch_commits(patch, at_point):
    """Call `at_point("before claimed")` and so on. `patch` is like `setattr`."""
    write, commit, names, seen = Journal.write, Database.commit, {}, Counter()

    async def naming(self, edit, **options):
        if name := "+".join(record.KIND for record in edit.job.new_records):
            seen[name] += 1
            names[id(edit.connection)] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        await write(self, edit, **options)

    async def committing(self, connection):
        if name := names.pop(id(connection), None):
            at_point(f"before {name}", connection)
        await commit(self, connection)
        if name:
            at_point(f"after {name}", connection)

    patch(Journal, "write", naming)
    patch(Database, "commit", committing)


def disconnect(connection):
    connection.terminate()
    raise ConnectionResetError


def bank_agent(name, ledger: Path, llm_url):
    @twogear.tool(risk="low", effect="read")
    def find_refund(order_id: str) -> dict:
        return {"found": ledger.exists()}

    check = {"tool": "find_refund", "args": {"order_id": "{{args.order_id}}"}, "done_if": "result.found"}

    @twogear.tool(risk="high", check=check, timeout="3s")
    def refund(order_id: str, cents: int) -> None:
        with ledger.open("a") as payments:
            print(cents, file=payments)
        raise OSError("504 Gateway Timeout")

    system2 = {"model": "scripted", "base_url": llm_url}
    return twogear.Agent(name, tools=[find_refund, refund], system1={"mode": "off"}, system2=system2)


def work(settings, name, folder: Path, llm_url, point, fault):
    """A worker process that notes each point that it passes, and meets `fault` at `point`."""

    def at_point(reached, connection):
        with (folder / f"{name}.points").open("a") as points:
            print(reached, file=points)
        if reached == point:
            os._exit(CRASHED) if fault == "crash" else disconnect(connection)

    async def run():
        agent = bank_agent(name, folder / f"{name}.ledger", llm_url)
        client = await temporal.connect(settings, settings.temporal_address)
        async with Database(settings.database_url) as database, job_worker(agent, settings, database, client):
            (folder / f"{name}.ready").touch()
            await asyncio.Event().wait()

    watch_commits(setattr, at_point)
    asyncio.run(run())
