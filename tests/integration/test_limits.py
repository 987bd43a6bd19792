"""Long jobs, large results, and what is refused."""

import asyncio
import itertools
from collections import Counter

import httpx2
import pytest

import twogear
from tests.support.scripted_llm import answer, calls
from tests.support.shortcuts import set_constants
from tests.support.world import KEY, refund
from twogear.engine.errors import RateLimited
from twogear.engine.limits import MAX_REQUEST_BYTES, MAX_RESULT_BYTES
from twogear.engine.policy import origins
from twogear.workflows import job as job_workflow


def test_history_rolls_over_with_budget_and_approvals_intact(world, monkeypatch):
    # An activity for each step, as for slow tools.
    monkeypatch.setattr("twogear.activities.driver.SHARED_SECONDS", 0)
    set_constants(monkeypatch, job_workflow, _HISTORY_EVENTS=60)
    numbers = itertools.count()

    def script(seen):
        if len(world.llm.requests) in (1, 6):
            return refund(len(world.llm.requests))
        return calls(*(("get_order", {"order_id": f"A-{next(numbers)}"}) for _ in range(8)))

    world.llm.script = script
    job = world.approve(world.start(budget={"steps": 40}).run("Go"))
    assert (
        world.workflow(job, lambda handle: handle.fetch_history())
        .events[0]
        .workflow_execution_started_event_attributes.continued_execution_run_id
    )
    world.start()
    job = world.approve(job)

    assert (job.stop_reason, job.usage.steps, len(world.bank.payments)) == ("budget_steps", 40, 2)
    assert world.bank.lookups == [f"A-{number}" for number in range(38)]
    assert world.client.audit_verify().ok


def test_a_20_mb_result_is_kept_whole_and_the_planner_gets_a_marked_excerpt(world):
    world.bank.note = "0123456789" * 2_000_000
    job = world.start(calls(("get_order", {"order_id": "A-1"})), answer("Done.")).run("Go")

    (told,) = world.llm.requests[-1].results
    assert ("excerpt of 20,000," in told, len(told) < 20_000, world.bank.lookups) == (True, True, ["A-1"])
    assert world.records(job, "result")[0].content["result"]["note"] == world.bank.note
    assert sum(event.ByteSize() for event in world.history(job).events) < 20_000
    assert world.client.audit_verify().ok


def test_a_large_context_is_indexed_off_the_event_loops_of_the_worker_and_the_api(world, monkeypatch):
    key, read = origins._key, Counter()

    def counting(*args):
        read["on a loop" if asyncio._get_running_loop() else "in a thread"] += 1
        return key(*args)

    monkeypatch.setattr(origins, "_key", counting)
    rows = list(range(20_000))
    for _ in range(58):
        rows = {"in": rows}
    job = world.start(refund(19_999)).run("Refund", context={"rows": rows})
    assert job.pending[0].origin["cents"] == "context"
    world.approve(job, args={"order_id": "A-1", "cents": 5})

    assert world.bank.payments == [("A-1", 5)]
    assert read["on a loop"] < 100 and read["in a thread"] > 20_000


def test_a_result_past_the_limits_is_dropped_and_its_write_is_not_repeated(world):
    made = []

    @twogear.tool()
    def dump() -> str:
        made.append(1)
        return "x" * MAX_RESULT_BYTES

    job = world.start(calls(("dump", {})), functions=[dump]).run("Go")

    assert ("succeeded" in job.output, len(made)) == (True, 1)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" " * (MAX_REQUEST_BYTES + 1), 413, "8 MiB"),
        (b'{"goal": "x", "context": {"a": ' + b"[" * 100 + b"]" * 100 + b"}}", 422, "nested"),
        (b"[" * 100_000, 422, "nested"),
        (b'{"goal": "x", "context": {"a": NaN}}', 422, "finite"),
        (b'{"goal": "x", "context": {"a": 1e999}}', 422, "finite"),
        (b'{"goal": " "}', 422, "empty"),
        (b'{"goal": "x", "id": "a/b"}', 422, "id is wrong"),
        (b'{"goal": "x", "id": "\\u0000"}', 422, "id is wrong"),
        (b'{"goal": "x", "agent": "nobody"}', 404, "nobody"),
        (b"\xff", 422, "not JSON"),
    ],
    ids=range(10),
)
def test_a_bad_request_gets_a_clear_refusal_and_stores_nothing(world, body, status, cause):
    client = world.start()
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    response = httpx2.post(f"{world.stack.url}/api/jobs", content=body, headers=headers, timeout=60)

    assert (response.status_code, client.jobs()) == (status, [])
    assert cause in response.json()["error"]["message"]


def test_one_keys_flood_is_refused_and_other_keys_go_on(world):
    world.settings = world.settings.model_copy(update={"rate_limit": 2})
    client = world.start(worker=False)
    flooder = world.person("flooder")
    with pytest.raises(RateLimited, match="TWOGEAR_RATE_LIMIT"):
        for _ in range(100):
            flooder.jobs()

    assert client.jobs() == []
