"""What a deploy, a bug and a newer release do to jobs that are open."""

import os
import threading

import pytest

import twogear
from tests.support import faults
from tests.support.forks import PROCESSES
from tests.support.scripted_llm import ask, calls
from tests.support.shortcuts import quick_recovery
from tests.support.world import KEY, refund, until
from twogear.engine.errors import Forbidden
from twogear.engine.job import machine
from twogear.engine.job.encoding import _KINDS


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    quick_recovery(monkeypatch)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"risk": "medium"}, {"risk": "critical"}),
        ({"risk": "critical"}, {"risk": "low"}),
        ({"approval": "none"}, {}),
    ],
)
def test_an_open_job_needs_approval_if_its_own_entry_or_the_deployed_one_does(world, before, after):
    job = world.start(ask("Which order?"), refund(), refund=before).run("Refund")
    client = world.start(refund=after)
    client.answer(job.pending[0].id, "A-1")

    assert ([item.kind for item in client.wait(job).pending], world.bank.payments) == (["approval"], [])
    assert (client.audit_verify().ok, client.replay().changed) == (True, [])


def test_an_approval_under_the_old_terms_does_not_meet_stricter_ones(world):
    job = world.start(refund()).run("Refund")
    client = world.start(refund={"approval": {"role": "finance"}})
    world.person("clerk").approve(job.pending[0].id)
    job = client.wait(job)
    assert (job.pending[0].role, world.bank.payments) == ("finance", [])

    world.person("treasurer", "finance").approve(job.pending[0].id)
    assert (client.wait(job).status, len(world.bank.payments)) == ("completed", 1)


def test_a_write_that_is_no_longer_idempotent_is_not_retried_in_an_open_job(world):
    def lose_the_answer():
        raise OSError("504 Gateway Timeout")

    world.bank.after = lose_the_answer
    job = world.start(ask("Which order?"), refund(), refund={"risk": "medium", "effect": "idempotent"}).run(
        "Refund"
    )
    client = world.start(refund={"risk": "medium", "effect": "once"})
    client.answer(job.pending[0].id, "A-1")

    assert (client.wait(job).pending[0].kind, len(world.bank.payments)) == ("unknown_outcome", 1)


def test_a_bug_holds_a_job_and_loses_no_answer(world, monkeypatch):
    monkeypatch.setattr(machine, "HOLD_SECONDS", 0.2)
    broken, due = threading.Event(), machine.due
    world.bank.after = broken.set
    monkeypatch.setattr(machine, "due", lambda *args: 1 / 0 if broken.is_set() else due(*args))
    client = world.start(refund(), refund={"approval": "none"})
    job = client.run("Refund")
    assert (job.status, job.held, len(world.records(job, "result"))) == ("waiting", "internal_error", 1)
    assert world.gauge("jobs_held", "reason") == {"internal_error": 1}

    broken.clear()
    assert (client.wait(job, until="ended").status, len(world.bank.payments)) == ("completed", 1)


def test_a_record_from_a_newer_release_holds_a_job_until_a_worker_knows_it(world, monkeypatch):
    monkeypatch.setattr(machine, "HOLD_SECONDS", 0.2)
    client = world.start(ask("Which order?"), refund(), refund={"approval": "none"})
    job = client.run("Refund")
    client.send(job, "news")
    with monkeypatch.context() as older:
        older.delitem(_KINDS, "event")
        client = world.start(refund={"approval": "none"})
        world.workflow(job, lambda handle: handle.signal("wake"))
        until(lambda: client.show(job).held == "internal_error")
        assert world.gauge("jobs_held", "reason") == {"internal_error": 1}
    until(lambda: client.show(job).held is None)
    client.answer(job.pending[0].id, "A-1")

    assert (client.wait(job, until="ended").status, client.audit_verify().ok) == ("completed", True)


def work_until_the_read(settings, name, llm_url):
    @twogear.tool(risk="low", effect="read")
    def look() -> None:
        os._exit(faults.CRASHED)

    system2 = {"model": "scripted", "base_url": llm_url}
    faults.work(settings, twogear.Agent(name, tools=[look], system1={"mode": "off"}, system2=system2))


def test_a_read_that_kills_its_worker_holds_its_job_after_two(world):
    client, workers = world.start(calls(("look", {})), worker=False), []

    def held():
        if not workers or workers[-1].exitcode == faults.CRASHED:
            workers.append(
                PROCESSES.Process(
                    target=work_until_the_read, args=(world.settings, world.name, world.llm.url)
                )
            )
            workers[-1].start()
        if not client.jobs() and world.sql("SELECT name FROM agents"):
            twogear.Client(world.stack.url, KEY).run("Look", detach=True)
        return any(job.held == "internal_error" for job in client.jobs())

    try:
        until(held, pause=0.3)
    finally:
        workers[-1].kill()
    assert len(workers) == 3


@pytest.mark.parametrize("requester", [False, True])
def test_whoever_starts_a_job_approves_it_only_if_its_tool_says_so(world, requester):
    world.start(refund(), refund={"approval": {"requester": requester}})
    starter = world.person("starter")
    (item,) = (job := starter.run("Refund")).pending
    if not requester:
        with pytest.raises(Forbidden, match="started or steered"):
            starter.approve(item.id, args={"cents": 99_000})
    (starter if requester else world.person("other")).approve(item.id)

    assert (item.not_by, starter.wait(job).status) == ([] if requester else ["starter"], "completed")
    assert world.bank.payments == [("A-1", 1900)]


def test_a_person_who_repeats_a_write_is_told_that_it_was_made(world):
    client, call = world.start(planner=False), {"tool": "refund", "args": {"order_id": "A-1", "cents": 5}}
    job = client.run("Refund")
    client.answer(job.pending[0].id, **call)
    client.answer(world.approve(client.wait(job)).pending[0].id, **call)
    (item,) = client.wait(job).pending

    assert (item.reason, "has already run" in item.message, len(world.bank.payments)) == (
        "repeated_write",
        True,
        1,
    )
