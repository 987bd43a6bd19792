"""A job's ordinary life, through the API, Temporal and Postgres."""

import json
import threading
from functools import partial

import pytest

import twogear
from tests.support.scripted_llm import answer, ask, calls, failure
from tests.support.world import refund, until, with_system1
from twogear.engine.errors import Conflict, InvalidRequest, NotFound

LOOKUP = calls(("get_order", {"order_id": "A-1"}))
DECISION_FIELDS = {"id", "model_version", "catalog_version", "policy_version", "input_hash", "output"}
DECISION_FIELDS |= {"confidence", "latency_ms", "cost_usd", "escalation_reason"}


def test_system1_finishes_a_routine_job_with_no_llm_call(world):
    job = world.start(**with_system1()).run("Where is order A-1042?")

    assert (job.status, job.output, job.completed_by) == ("completed", "It is delivered.", "code")
    assert job.usage.decided_by == {"code": 0, "system1": 1, "system2": 0, "human": 0}
    assert world.bank.lookups == ["A-1042"]
    assert not world.llm.requests
    (decision,) = world.records(job, "decision")
    assert decision.data.keys() >= DECISION_FIELDS
    assert twogear.DecisionOutput(**decision.content["decision_output"]).audit_id == decision.data["id"]


def test_the_planner_hears_system1s_candidates_and_why_it_escalated(world):
    job = world.start(answer("Which order?"), **with_system1()).run("Where is my order?")

    first, second = world.records(job, "decision")
    assert (job.output, job.completed_by) == ("Which order?", "system2")
    assert first.data["escalation_reason"] == second.data["escalation_reason"] == "missing_argument"
    assert "missing_argument" in world.llm.requests[0].system
    assert "get_order" in world.llm.requests[0].system
    assert second.data.keys() >= DECISION_FIELDS


def test_a_shadowing_system1_records_its_choice_and_runs_nothing(world):
    job = world.start(answer("Done."), **with_system1("shadow")).run("Where is order A-1042?")

    shadow = world.records(job, "decision")[0].data
    assert (shadow["tool"], shadow["escalation_reason"]) == ("get_order", "shadow_mode")
    assert not world.bank.lookups


def test_a_guess_under_the_policys_floor_goes_to_the_planner_and_is_no_step(world):
    client = world.start(answer("Done."), policy={"confidence_floor": {"low": 1.0}}, **with_system1())
    job = client.run("Where is order A-1042?")

    assert world.records(job, "verdict")[0].data["reason"] == "low_confidence"
    assert (job.usage.steps, world.bank.lookups, world.llm.requests[0].results) == (1, [], [])


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_every_call_of_a_turn_gets_its_own_result(world, api):
    turn = calls(
        ("get_order", {"order_id": "A-1"}),
        ("refund", {"order_id": "A-1", "cents": 5}),
        ("drop_database", {}),
        ("get_order", {"order_id": 7}),
        ("get_order", {"order_id": "A-404"}),
    )
    client = world.start(planner={"api": api, "price": {"input": 2.5, "output": 10}})
    world.llm.script = lambda seen: answer("Done.") if seen.results else turn
    job = world.approve(client.run("Sort it out"))

    found, paid, unknown, invalid, missing = world.llm.requests[-1].results
    assert (json.loads(found)["status"], json.loads(paid)) == ("delivered", {"paid": 5})
    assert "unknown_tool" in unknown and "invalid_arguments" in invalid and "not found" in missing
    assert world.bank.lookups == ["A-1", "A-404"]
    assert (job.status, job.usage.steps, job.usage.tokens, job.usage.cost_usd) == (
        "completed",
        6,
        240,
        0.0009,
    )


def test_a_question_waits_for_its_answer(world):
    client = world.start(ask("Which order?"))
    job = client.run("Refund it")
    assert (job.status, job.pending[0].kind, job.pending[0].message) == (
        "waiting",
        "question",
        "Which order?",
    )

    client.answer(job.pending[0].id, "A-7")
    assert client.wait(job.id).output == "A-7"


def test_with_no_llm_a_person_takes_the_escalation(world):
    client = world.start(planner=False)
    job = client.run("Something odd")
    item = job.pending[0]
    assert (item.kind, item.goal) == ("escalation", "Something odd")

    for wrong in (
        {},
        {"tool": "nothing"},
        {"tool": "get_order", "args": {}},
        {"text": "a", "tool": "get_order"},
    ):
        with pytest.raises(InvalidRequest):
            client.answer(item.id, **wrong)
    with pytest.raises(InvalidRequest, match="answer"):
        client.approve(item.id)
    client.answer(item.id, tool="refund", args={"order_id": "A-1", "cents": 5})
    job = client.wait(job.id)
    assert (job.pending[0].kind, world.bank.payments) == ("approval", [])

    job = client.answer(world.approve(job).pending[0].id, "Refunded.")
    assert (job.status, job.output, job.completed_by) == ("completed", "Refunded.", "human")
    assert (world.bank.payments, job.usage.decided_by["human"]) == ([("A-1", 5)], 2)


def test_the_same_id_is_the_same_job(world):
    client = world.start(LOOKUP)
    starts = [
        threading.Thread(target=client.run, args=("Look",), kwargs={"id": "ticket 1?"}) for _ in range(6)
    ]
    for start in starts:
        start.start()
    for start in starts:
        start.join()

    with pytest.raises(twogear.TwogearError, match="another goal"):
        client.run("Another goal", id="ticket 1?")
    assert (len(client.jobs()), world.bank.lookups) == (1, ["A-1"])


def endless(seen):
    return calls(("get_order", {"order_id": f"A-{len(seen.results)}"}))


def test_each_budget_ends_a_job_with_its_own_reason(world):
    world.llm.script = endless
    job = world.start(budget={"steps": 3}).run("Go")
    assert (job.status, job.stop_reason, len(world.bank.lookups)) == ("stopped", "budget_steps", 3)
    assert len(world.llm.requests) == 3

    job = world.start(budget={"tokens": 1500}).run("Go")
    assert job.stop_reason == "budget_tokens"
    assert 0 < job.usage.tokens <= 1500

    job = world.start(budget={"cost_usd": 0.02}, planner={"price": {"input": 10, "output": 50}}).run("Go")
    assert job.stop_reason == "budget_cost"
    assert 0 < job.usage.cost_usd <= 0.02

    job = world.start(
        budget={"cost_usd": 0.25}, rules={"get_order": {"effect": "read", "cost_usd": 0.1}}
    ).run("Go")
    assert (job.stop_reason, job.usage.cost_usd) == ("budget_cost", 0.2)

    assert world.start(budget={"time": "300ms", "steps": 9999}).run("Go").stop_reason == "budget_time"


@pytest.mark.parametrize(
    ("move", "reason", "lookups"),
    [
        (LOOKUP, "repeated_call", 3),
        (calls(("drop_database", {})), "repeated_refusals", 0),
        (calls(("get_order", "{not json")), "malformed_replies", 0),
    ],
)
def test_a_planner_that_goes_round_in_circles_is_stopped(world, move, reason, lookups):
    world.llm.script = lambda seen: move
    job = world.start().run("Go")

    assert (job.status, job.stop_reason) == ("stopped", reason)
    assert (len(world.llm.requests), len(world.bank.lookups)) == (4, lookups)


def test_a_400_is_not_retried(world):
    job = world.start(failure(400, message="no such model")).run("Go")

    assert (job.status, job.stop_reason, len(world.llm.requests)) == ("failed", "planner_error", 1)
    assert "no such model" in job.error


def test_a_read_is_retried_a_bounded_number_of_times(world):
    attempts = []

    @twogear.tool(risk="low", effect="read", retries=1)
    async def flaky() -> str:
        attempts.append(1)
        raise OSError("connection reset")

    job = world.start(calls(("flaky", {})), functions=[flaky]).run("Go")

    assert len(attempts) == 2
    assert "connection reset" in job.output


def test_unusual_text_is_stored_shown_and_passed_on_unchanged(world):
    text = "nul\0 crlf\r\n {{args.x}} [red] \u202e 🎁 é \\u0000 '; --"
    seen_by_tool = []

    @twogear.tool(risk="high", trusted=["text"])
    def echo(text: str, big: int) -> dict:
        seen_by_tool.append((text, big))
        return {"text": text, "big": big}

    args = {"text": text, "big": 2**70}
    client = world.start(calls(("echo", args)), answer(text), functions=[echo])
    job = client.run(text, context={text: text})
    assert (job.goal, job.pending[0].args) == (text, args)

    job = world.approve(job, reason=text)
    assert (job.output, seen_by_tool) == (text, [(text, 2**70)])
    assert world.records(job, "result")[0].content["result"] == args
    assert client.audit_verify().ok


def test_half_a_surrogate_pair_wedges_nothing(world):
    world.bank.note = broken = "cut \ud83d"
    job = world.start(LOOKUP, ask(broken), **with_system1()).run(broken)
    world.client.answer(job.pending[0].id, broken)

    assert world.client.wait(job.id).output == "cut ?"  # Providers refuse it, so the planner gets a stand-in.
    assert world.client.audit_verify().ok


def test_cancel_ends_a_job_in_any_phase_with_a_final_record(world):
    def is_cancelled(job):
        return world.workflow(job, lambda handle: handle.describe()).status.name == "CANCELED"

    client = world.start(refund())
    waiting = client.run("Refund")
    assert client.cancel(waiting.id).status == "cancelled"
    with pytest.raises(Conflict, match="already decided"):
        client.approve(waiting.pending[0].id)
    assert not client.inbox()

    release = threading.Event()
    world.bank.before = release.wait
    paying = client.run("Refund")
    client.approve(paying.pending[0].id)
    until(lambda: world.bank.keys)
    assert client.cancel(paying.id).status == "running"
    release.set()
    assert client.wait(paying.id).status == "cancelled"
    assert world.records(paying, "result")[0].data["outcome"] == "ok"

    release.clear()
    world.llm.script = lambda seen: release.wait() and refund()
    planning = client.run("Refund", detach=True)
    until(lambda: world.records(planning, "llm_reserved"))
    assert client.cancel(planning.id).usage.tokens > 0
    until(lambda: is_cancelled(planning))  # The request is dropped.
    release.set()

    racing = [client.run("Refund", detach=True) for _ in range(3)]
    for job in racing:
        client.cancel(job.id)
    for job in (waiting, paying, planning, *racing):
        until(partial(is_cancelled, job))
        assert list(client.audit_show(job.id))[-1].kind == "ended"
    assert (len(world.bank.payments), client.audit_verify().ok) == (1, True)


def test_cancelling_an_ended_job_changes_nothing(world):
    client = world.start()
    job = client.run("Go")

    assert client.cancel(job.id) == job
    with pytest.raises(NotFound, match="twogear jobs"):
        client.cancel("no such job")


def test_the_workflows_result_holds_the_chains_head(world):
    job = world.start(LOOKUP).run("Go")

    result = world.workflow(job, lambda handle: handle.result())
    assert (result["records"], result["chain_head"]) == (job.records, job.chain_head)


def test_a_job_keeps_the_agent_that_it_started_with(world):
    job = world.start(refund(), instructions="The old instructions").run("Refund")
    world.start(instructions="New ones", budget={"steps": 1})

    assert world.approve(job).status == "completed"
    assert "The old instructions" in world.llm.requests[-1].system


def test_jobs_are_listed_newest_first_in_pages(world):
    client = world.start()
    for number in range(3):
        client.run("Go", id=f"j{number}")

    assert [job.id for job in client.jobs(limit=2)] == ["j2", "j1"]
    assert [job.id for job in client.jobs(before="j1", status="completed")] == ["j0"]
    assert client.jobs(status="waiting") == []
