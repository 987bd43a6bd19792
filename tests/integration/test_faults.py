"""One payment and a whole audit, wherever a job is interrupted."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import twogear
from tests.support import faults
from tests.support.scripted_llm import calls
from tests.support.world import KEY, refund, until
from twogear.engine.errors import Conflict, Unavailable

# The job reads, asks for a refund, waits for approval, pays, gets a 504, checks, and answers.
WORKER_COMMITS = [
    "pinned+decision",
    "llm_reserved",
    "decision+verdict",
    "claimed",
    "result",
    "decision",
    "llm_reserved#2",
    "decision+verdict+asked",
    "verdict",
    "claimed#2",
    "result#2",
    "checking",
    "checked+result",
    "decision#2",
    "llm_reserved#3",
    "decision+ended",
]
POINTS = [f"{side} {commit}" for commit in WORKER_COMMITS for side in ("before", "after")]

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.support.faults"])


def run_interrupted(world, number, point, fault):
    """The job's ending, the bank's payments, how often a person was asked, and the points passed."""
    name = f"{world.name}-{number}"

    def start(at):
        arguments = (world.settings, name, world.folder, world.llm.url, at, fault)
        workers.append(PROCESSES.Process(target=faults.work, args=arguments))
        workers[-1].start()

    def advance():
        if workers[-1].exitcode == faults.CRASHED:
            start(None)
        job = client.show(name)
        for item in job.pending:
            asked.append(item.kind)
            client.approve(item.id)
        return job.ended_at and job

    workers, asked = [], []
    start(point)
    try:
        until((world.folder / f"{name}.ready").exists)
        with twogear.Client(world.stack.url, KEY, agent=name) as client:
            client.run("Refund", id=name, detach=True)
            job = until(advance, seconds=120, pause=0.3)
            assert (
                world.workflow(job, lambda handle: finished(handle, advance))["chain_head"] == job.chain_head
            )
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    payments, passed = (
        (world.folder / f"{name}.{kind}").read_text().splitlines() for kind in ("ledger", "points")
    )
    return job.status, payments, asked, passed


async def finished(handle, advance):
    # A crash after the last commit leaves the workflow to be finished by the next worker.
    while (await handle.describe()).close_time is None:
        advance()
        await asyncio.sleep(0.3)
    return await handle.result()


@pytest.fixture
def api(world):
    return world.start(calls(("find_refund", {"order_id": "A-1"})), refund())


def test_the_named_points_are_all_of_a_workers_commits(world, api):
    assert run_interrupted(world, 0, None, None) == ("completed", ["1900"], ["approval"], POINTS)


@pytest.mark.parametrize("fault", ["crash", "lost connection"])
def test_a_worker_interrupted_on_either_side_of_any_commit_pays_once(world, api, fault):
    with ThreadPoolExecutor(11) as pool:
        runs = pool.map(lambda case: run_interrupted(world, *case, fault), enumerate(POINTS))
        for point, (*outcome, passed) in zip(POINTS, runs, strict=True):
            assert point in passed
            assert outcome == ["completed", ["1900"], ["approval"]], point

    verification = api.audit_verify()
    assert (verification.ok, verification.jobs) == (True, len(POINTS))


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", ["started", "answered", "cancel_requested+ended"])
def test_a_request_interrupted_on_either_side_of_its_commit_can_be_sent_again(
    world, monkeypatch, side, commit
):
    client, met = world.start(refund()), []

    def at_point(reached, connection):
        if reached == f"{side} {commit}":
            met.append(reached)
            faults.disconnect(connection)

    def twice(request, *args, **options):
        with suppress(Unavailable):
            return request(*args, **options)
        with suppress(Conflict):
            return request(*args, **options)

    faults.watch_commits(monkeypatch.setattr, at_point)
    twice(client.approve, twice(client.run, "Refund", id="paid").pending[0].id)
    cancelled = twice(client.cancel, client.run("Refund").id)

    assert (len(met), client.wait("paid").status, len(world.bank.payments)) == (1, "completed", 1)
    assert world.workflow(cancelled, lambda handle: handle.result())["status"] == "cancelled"
    assert client.audit_verify().ok
