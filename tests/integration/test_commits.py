"""A quick decision shares a commit with the steps around it, and a slow one holds none up."""

import asyncio
import threading

import pytest

from tests.support.faults import disconnect, watch_commits
from tests.support.world import until, with_system1
from twogear.activities import decide
from twogear.serving.batcher import Batcher

REQUEST = "Where is order A-1042?"


@pytest.fixture
def commits(monkeypatch):
    """The kinds of the records in each commit."""
    seen = []
    watch_commits(monkeypatch.setattr, lambda side, kinds, *_: side == "after" and seen.append(kinds))
    return seen


def test_a_quick_decision_is_in_the_workers_first_commit(world, monkeypatch, commits):
    monkeypatch.setattr(decide, "_WAIT_SECONDS", 10)  # However busy the machine is.
    assert world.start(**with_system1()).run(REQUEST).completed_by == "code"

    assert {"pinned", "decision", "verdict"} <= set(commits[1])


def test_a_job_can_be_cancelled_while_its_decision_is_slow(world, monkeypatch):
    client, ask = world.start(**with_system1()), Batcher.ask
    asked, cancelled = threading.Event(), threading.Event()

    async def slowly(self, question):
        asked.set()
        await asyncio.to_thread(cancelled.wait, 60)
        return await ask(self, question)

    monkeypatch.setattr(Batcher, "ask", slowly)
    job = client.run(REQUEST, detach=True)
    until(asked.is_set)
    status = client.cancel(job.id).status
    cancelled.set()

    assert (status, world.bank.lookups) == ("cancelled", [])


def test_a_slow_decision_is_made_once_and_gets_a_commit_of_its_own(world, monkeypatch, commits):
    client, ask, questions = world.start(**with_system1()), Batcher.ask, []

    async def slowly(self, question):
        questions.append(question)
        while len(commits) < 2:
            await asyncio.sleep(0.01)
        return await ask(self, question)

    monkeypatch.setattr(Batcher, "ask", slowly)
    job = client.run(REQUEST)

    assert (job.completed_by, len(questions), world.bank.lookups) == ("code", 1, ["A-1042"])
    assert (commits[1], commits[2][0]) == (["pinned"], "decision")


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_connection_lost_beside_a_decisions_commit_leaves_one_decision(world, monkeypatch, when):
    client, lost = world.start(**with_system1()), []

    def at_point(side, kinds, edit, _):
        if side == when and "decision" in kinds and not lost:
            lost.append(kinds)
            disconnect(edit)

    watch_commits(monkeypatch.setattr, at_point)
    job = client.run(REQUEST)

    assert (len(lost), job.completed_by, world.bank.lookups) == (1, "code", ["A-1042"])
    assert len(world.records(job, "decision")) == 1
