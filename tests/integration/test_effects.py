"""No write is repeated unless its tool says that repeating is safe."""

import asyncio
import threading

import pytest

import twogear
from tests.support.scripted_llm import calls
from tests.support.shortcuts import quick_recovery
from tests.support.world import CHECK, refund, until
from twogear.activities.driver import Driver
from twogear.engine.errors import Forbidden
from twogear.tools.outcome import Outcome
from twogear.tools.toolbox import Toolbox

UNGATED = {"approval": "none"}


def failing(times=1, error=None):
    left = [times]

    def hook():
        left[0] -= 1
        if left[0] >= 0:
            raise error or OSError("504 Gateway Timeout")

    return hook


def ledger(world):
    return [tuple(row) for row in world.sql("SELECT state, attempts FROM effects")]


def test_a_504_after_the_commit_pays_once_and_waits_for_a_person(world):
    world.bank.after = failing(times=9)
    client = world.start(refund(), refund={"approval": {"role": "finance"}})
    job = world.approve(client.run("Refund"))

    (item,) = job.pending
    assert (item.kind, item.idempotency_key) == ("unknown_outcome", world.bank.keys[0])
    assert (len(world.bank.payments), len(world.llm.requests), ledger(world)) == (1, 1, [("unknown", 1)])
    with pytest.raises(Forbidden, match="finance"):
        world.person("clerk").resolve(item.id, "retry")

    client.resolve(item.id, "done", result={"receipt": 7})
    assert '"receipt": 7' in client.wait(job.id).output
    assert (len(world.bank.payments), ledger(world)) == (1, [("done", 1)])


@pytest.mark.parametrize(
    ("outcome", "payments", "state"), [("retry", 1, ("done", 2)), ("failed", 0, ("not_done", 1))]
)
def test_a_person_who_finds_that_nothing_happened_chooses_what_follows(world, outcome, payments, state):
    world.bank.before = failing()
    client = world.start(refund())
    job = world.approve(client.run("Refund"))
    client.resolve(job.pending[0].id, outcome)

    assert client.wait(job.id).status == "completed"
    assert (len(world.bank.payments), ledger(world)) == (payments, [state])


def test_a_check_that_finds_the_write_settles_it_without_a_person(world):
    world.bank.after = failing()
    job = world.start(refund(), refund=UNGATED | {"check": CHECK}).run("Refund")

    assert (job.status, len(world.bank.payments), ledger(world)) == ("completed", 1, [("done", 1)])


def test_a_write_that_is_not_found_goes_to_a_person_while_its_check_goes_on(world):
    world.bank.before = failing(times=9)
    client = world.start(refund(), refund=UNGATED | {"check": CHECK})
    job = client.run("Refund")
    until(lambda: len(world.records(job, "checked")) >= 3)
    assert ([item.kind for item in client.inbox()], len(world.bank.keys)) == (["unknown_outcome"], 1)

    world.bank.payments.append(("A-1", 1900))  # The bank commits at last.
    assert client.wait(job, until="ended").status == "completed"
    assert (client.inbox(), len(world.bank.keys), ledger(world)) == ([], 1, [("done", 1)])


def test_only_resend_after_lets_a_machine_send_again_and_a_bounded_number_of_times(world):
    world.bank.before = failing(times=9)
    job = world.start(
        refund(), refund=UNGATED | {"check": CHECK | {"resend_after": "300ms"}, "retries": 1}
    ).run("Refund")
    doubted, resent = world.records(job, "result")[0], world.records(job, "claimed")[1]

    assert ("504" in job.output, len(world.bank.keys), ledger(world)) == (True, 2, [("not_done", 2)])
    assert (resent.at - doubted.at).total_seconds() >= 0.3


@pytest.mark.parametrize(
    ("meanwhile", "payments", "surprise"),
    [
        (None, 1, None),
        ("retry", 2, "repeated"),
        ("failed", 1, "thought_failed"),
        ("cancel", 1, None),
        ("erase", 1, None),
    ],
)
def test_a_write_that_answers_after_its_time_out_is_heard_whatever_has_happened_since(
    world, meanwhile, payments, surprise
):
    slow_bank = threading.Event()
    world.bank.before = lambda: len(world.bank.keys) > 1 or slow_bank.wait()
    client = world.start(refund(), refund=UNGATED | {"timeout": "500ms"})
    job = client.run("Refund")
    if meanwhile in ("retry", "failed"):
        client.resolve(job.pending[0].id, meanwhile)
    elif meanwhile:
        assert client.cancel(job.id).unresolved_step == 1
    records = (client.wait(job, until="ended") if meanwhile else job).records
    if meanwhile == "erase":
        client.audit_erase(job.id)
    slow_bank.set()
    until(lambda: client.show(job.id).records > records)

    assert (client.wait(job, until="ended").unresolved_step, len(world.bank.payments)) == (None, payments)
    assert [tuple(row) for row in world.sql("SELECT state, surprise FROM effects")] == [("done", surprise)]
    assert world.gauge("alerts", "kind") == ({f"write_{surprise}": 1} if surprise else {})
    assert client.audit_verify().ok


@pytest.mark.parametrize(
    "options",
    [
        {"refund": UNGATED | {"check": CHECK | {"done_if": "result.missing"}}},
        {
            "refund": UNGATED | {"check": CHECK},
            "policy": {"rules": [{"if": "tool == 'find_refund'", "then": "block"}]},
        },
    ],
    ids=["its condition fails", "policy blocks it"],
)
def test_a_check_that_cannot_tell_leaves_the_outcome_to_a_person(world, options):
    world.bank.after = failing()
    job = world.start(refund(), **options).run("Refund")

    assert (job.pending[0].kind, len(world.bank.payments)) == ("unknown_outcome", 1)


def test_an_idempotent_write_is_retried_with_one_key_for_each_step(world):
    world.bank.after = failing(times=2)
    job = world.start(refund(5), refund(6), refund=UNGATED | {"effect": "idempotent"}).run("Refund")

    first, second, third, other_step = world.bank.keys
    assert job.status == "completed"
    assert first == second == third != other_step


def test_an_idempotent_write_that_never_answers_is_unknown_not_failed(world):
    world.bank.after = failing(times=9)
    job = world.start(refund(), refund=UNGATED | {"effect": "idempotent", "retries": 1}).run("Refund")

    assert (job.pending[0].kind, len(world.bank.keys)) == ("unknown_outcome", 2)


@pytest.mark.parametrize("options", [{}, {"check": CHECK}])
def test_a_write_that_turns_out_never_to_have_been_sent_is_tried_again(world, monkeypatch, options):
    may_answer, call, stalled = threading.Event(), Toolbox.call, []

    async def unsent():
        await asyncio.to_thread(may_answer.wait, 60)
        return Outcome("unsent", error="The server was not ready")

    async def stall_once(self, tool, *rest):
        if tool.name != "refund" or stalled:
            return await call(self, tool, *rest)
        stalled.append(asyncio.ensure_future(unsent()))
        return Outcome("timeout", error="No answer", late=stalled[0])

    monkeypatch.setattr(Toolbox, "call", stall_once)
    client = world.start(refund(), refund=options)
    job = world.approve(client.run("Refund"))
    assert [item.kind for item in job.pending] == ["unknown_outcome"]
    may_answer.set()

    assert client.wait(job.id, until="ended").status == "completed"
    assert (world.bank.payments, ledger(world), client.inbox()) == ([("A-1", 1900)], [("done", 2)], [])
    assert client.replay(job=job.id).changed == [] and client.audit_verify().ok


def test_a_tool_that_says_nothing_happened_is_heard_once(world):
    world.bank.before = failing(times=9, error=twogear.ToolError("order not found"))
    job = world.start(refund(), refund=UNGATED).run("Refund")

    assert ("order not found" in job.output, len(world.bank.keys)) == (True, 1)


@pytest.mark.parametrize("outcome", ["failed", "done"])
def test_no_other_job_sends_a_call_whose_outcome_is_unknown(world, monkeypatch, outcome):
    monkeypatch.setattr("twogear.activities.execute._UNRESOLVED_SECONDS", 0.2)
    world.bank.before = failing()
    client = world.start(refund(), refund=UNGATED)
    first, second = client.run("Refund"), client.run("Refund again")
    assert (second.held, len(world.bank.keys)) == ("same_call_unresolved", 1)

    client.resolve(first.pending[0].id, outcome)
    second = until(lambda: (job := client.show(second.id)).held is None and job.status != "running" and job)
    expected = (["unresolved_twin"], 1) if outcome == "done" else ([], 2)
    assert ([item.reason for item in second.pending], len(world.bank.keys)) == expected


@pytest.mark.parametrize("effect", ["once", "idempotent"])
def test_a_planner_cannot_repeat_a_write_by_asking_for_it_again(world, effect):
    lookup = calls(("get_order", {"order_id": "A-1"}))
    job = world.start(
        refund(5), lookup, refund(5.0), refund(6), refund(5), refund=UNGATED | {"effect": effect}
    ).run("Refund")

    assert "already_done" in world.llm.requests[-1].results[2]
    assert (job.pending[0].reason, world.bank.payments) == ("repeated_write", [("A-1", 5), ("A-1", 6)])


@pytest.mark.parametrize("erased", [False, True])
def test_cancelling_a_job_in_doubt_does_not_free_its_call_for_others(world, erased):
    world.bank.after = failing()
    client = world.start(refund(), refund=UNGATED)
    assert client.cancel(client.run("Refund", id="first").id).unresolved_step == 1
    assert ledger(world) == [("unknown", 1)]
    if erased:
        client.audit_erase("first")
        assert [(row[0], len(row[1])) for row in world.sql("SELECT call, fingerprint FROM effects")] == [
            (None, 3)
        ]

    job = client.run("Refund again")
    assert (job.pending[0].reason, len(world.bank.payments)) == ("unresolved_twin", 1)
    assert world.approve(job).status == "completed"
    assert erased or client.run("And again").status == "completed"


def test_blocking_a_call_that_is_in_doubt_does_not_lose_the_doubt(world):
    (policy := world.folder / "policy.yaml").write_text("rules: [{if: 'true', then: block}]")

    def lose_the_answer():
        world.client.policy_apply(policy)
        raise OSError("504 Gateway Timeout")

    world.bank.after = lose_the_answer
    client = world.start(refund(), refund=UNGATED | {"effect": "idempotent"})
    job = client.run("Refund")
    assert (job.pending[0].kind, len(world.bank.keys)) == ("unknown_outcome", 1)

    client.resolve(job.pending[0].id, "done")
    assert (client.wait(job.id).status, ledger(world)) == ("completed", [("done", 1)])


def test_sending_a_four_eyes_call_again_takes_a_second_person_too(world):
    world.bank.after = failing()
    client = world.start(refund(), refund={"approval": {"four_eyes": True}})
    job = client.run("Refund")
    world.person("second").approve(job.pending[0].id)

    with pytest.raises(Forbidden, match="four eyes"):
        client.resolve(client.wait(job.id).pending[0].id, "retry")


@pytest.mark.parametrize("options", [{}, {"check": CHECK}], ids=["unchecked", "checked"])
def test_a_worker_that_only_seemed_dead_pays_once_and_is_still_heard(world, monkeypatch, options):
    # A retry that does not find the call in this process is what another worker's would be.
    drive = Driver.drive
    monkeypatch.setattr(Driver, "drive", lambda self, *job: drive(Driver(self._runtime, self._begin), *job))
    monkeypatch.setattr("temporalio.activity.heartbeat", lambda: None)
    quick_recovery(monkeypatch)
    call, frozen, thawed, answered = Toolbox.call, *(threading.Event() for _ in range(3))

    async def freeze_the_first_write(self, tool, *args, **how):
        """In a stopped process, the call's time-out does not fire either."""
        if tool.name != "refund" or frozen.is_set():
            return await call(self, tool, *args, **how)
        frozen.set()
        await asyncio.to_thread(thawed.wait, 60)
        outcome = await call(self, tool, *args, **how)
        answered.set()
        return outcome

    monkeypatch.setattr(Toolbox, "call", freeze_the_first_write)
    client = world.start(refund(), refund=UNGATED | options | {"timeout": "2s"})
    job = client.run("Refund")
    thawed.set()
    until(answered.is_set)

    assert ([item.reason for item in job.pending], len(world.bank.payments)) == (["interrupted"], 1)
    assert client.wait(job, until="ended").status == "completed"
    assert (client.inbox(), ledger(world), len(world.bank.keys)) == ([], [("done", 1)], 1)
