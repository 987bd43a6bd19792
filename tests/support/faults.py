"""Fault points: either side of each commit that adds to a job's chain.

The points are patched in from here, so the product holds no switch for tests.
"""

import asyncio
import os

import pytest

import twogear
from tests.support.shortcuts import quick_recovery
from twogear import temporal
from twogear.store.database import Database
from twogear.store.journal import Journal
from twogear.worker.jobs import job_worker

CRASHED = 77


def watch_commits(patch, at_point):
    """Call `at_point(side, kinds, edit, by_workflow)`, where `side` is before or after. `patch` is like `setattr`."""
    write, commit, pending = Journal.write, Database.commit, {}

    async def noting(self, edit, *, by_workflow):
        if kinds := [record.KIND for record in edit.job.new_records]:
            pending.setdefault(id(edit.connection), (kinds, edit, by_workflow))
        await write(self, edit, by_workflow=by_workflow)

    async def committing(self, connection):
        if point := pending.pop(id(connection), None):
            at_point("before", *point)
        await commit(self, connection)
        if point:
            at_point("after", *point)

    patch(Journal, "write", noting)
    patch(Database, "commit", committing)


def disconnect(edit):
    edit.connection.terminate()
    raise ConnectionResetError


class Forgotten(BaseException):
    """Nothing catches this, so all that the activity held in memory is lost, as in a crash."""


def forget(edit):
    raise Forgotten


def work(settings, agent):
    """Run a worker in this process until it is killed."""

    async def run():
        client = await temporal.connect(settings, settings.temporal_address)
        async with Database(settings.database_url) as database, job_worker(agent, settings, database, client):
            await asyncio.Event().wait()

    quick_recovery(pytest.MonkeyPatch())
    asyncio.run(run())


def pay_and_crash(settings, name, ledger, point):
    """A worker process that really dies at `point`, such as ("after", "claimed")."""

    @twogear.tool()
    def pay() -> None:
        with ledger.open("a") as payments:
            print("paid", file=payments)

    watch_commits(
        setattr,
        lambda side, kinds, *_: point and side == point[0] and point[1] in kinds and os._exit(CRASHED),
    )
    work(
        settings,
        twogear.Agent(
            name, tools=[pay], system1={"mode": "off"}, playbooks={"run": {"steps": [{"tool": "pay"}]}}
        ),
    )
