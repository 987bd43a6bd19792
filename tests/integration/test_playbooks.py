"""Whole jobs with no LLM call, and what happens when a playbook cannot go on."""

import pytest

import twogear
from tests.support.scripted_llm import answer, calls
from tests.support.world import refund, with_system1
from twogear.engine.errors import ConfigError
from twogear.tools.toolbox import Offer

ORDERS = [
    {"id": "A-1", "product": "Stoneware mug", "status": "delivered"},
    {"id": "A-2", "product": "Gooseneck kettle", "status": "delivered"},
    {"id": "A-3", "product": "Desk lamp", "status": "shipped"},
]
BY_ID = {"order_id": {"pattern": r"A-\d+"}}
LOOK = {"id": "order", "tool": "get_order", "args": {"order_id": "{{inputs.order_id}}"}}
PAY = {"id": "paid", "tool": "refund", "args": {"order_id": "{{order.id}}", "cents": "{{order.total_cents}}"}}
PICK = [
    {"id": "mine", "tool": "list_orders"},
    {"id": "order", "tool": "get_order", "args": {"order_id": {"pick": "{{mine.orders}}"}}},
]
UNGATED = {"approval": "none"}


def options(world, *steps, inputs=BY_ID, refund=None, **playbook):
    """An agent on which System 1 routes requests for a refund to the playbook `settle`."""

    @twogear.tool(risk="low", effect="read", trusted=["orders.id"])
    def list_orders() -> dict:
        """List the customer's orders."""
        return {"orders": ORDERS}

    @twogear.tool(risk="low", effect="idempotent")
    def note(text: str) -> str:
        """Write a note on the customer's file."""
        return text

    system1 = with_system1()["system1"]
    system1["examples"] = [
        row | {"tool": "settle"} if row["tool"] == "refund" else row for row in system1["examples"]
    ]
    rules = {
        "get_order": {"risk": "low", "effect": "read", "trusted": ["id", "total_cents"]},
        "refund": {"risk": "high"} | (refund or {}),
        "find_refund": {"risk": "low", "effect": "read"},
    }
    settle = {"description": "Refund an order in full", "inputs": inputs, "steps": list(steps), **playbook}
    return {
        "functions": [*world.bank.functions(), list_orders, note, rules],
        "system1": system1,
        "playbooks": {"settle": settle},
    }


def test_a_playbook_runs_through_the_gate_to_a_verified_end_with_no_llm(world):
    book = options(
        world,
        LOOK,
        PAY | {"if": "order.status == 'delivered'"},
        verify="paid.paid == 1900",
        reply="{{order.id}} is settled.",
    )
    job = world.start(**book).run("Refund order A-1042")
    (item,) = job.pending
    assert (item.args, item.origin) == (
        {"order_id": "A-1042", "cents": 1900},
        {"order_id": "trusted", "cents": "trusted"},
    )
    assert job.usage.decided_by == {"code": 1, "system1": 1, "system2": 0, "human": 0}

    world.start(**options(world, LOOK))
    job = world.approve(job)
    assert (job.output, job.completed_by, job.verified) == ("A-1042 is settled.", "code", True)
    assert (world.bank.payments, world.llm.requests) == ([("A-1042", 1900)], [])


def test_conditions_skip_steps_and_loops_are_bounded(world):
    loop = {
        "id": "seen",
        "tool": "get_order",
        "for_each": "{{mine.orders}}",
        "args": {"order_id": "{{item.id}}"},
    }
    steps = [
        PICK[0],
        loop | {"if": "item.status == 'delivered'"},
        {"tool": "note", "for_each": "seen.filter(each, each.id == 'none')", "args": {"text": "{{item}}"}},
        {"tool": "note", "if": "size(seen) > 2", "args": {"text": "never"}},
    ]
    job = world.start(**options(world, *steps, reply="{{seen.1.id}}")).run("Refund order A-1042")
    assert (job.output, job.verified, job.usage.steps, world.bank.lookups) == (
        "A-2",
        False,
        3,
        ["A-1", "A-2"],
    )

    job = world.start(planner=False, **options(world, PICK[0], loop | {"max_items": 2})).run(
        "Refund order A-1042"
    )
    assert job.pending[0].reason == "playbook_too_many_items"
    job = world.start(budget={"steps": 2}, **options(world, *steps)).run("Refund order A-1042")
    assert (job.stop_reason, job.usage.steps) == ("budget_steps", 2)


def test_a_long_run_of_skipped_steps_is_committed_in_slices(world):
    skip = {
        "tool": "note",
        "for_each": "{{context.rows}}",
        "if": "item.n < 0",
        "max_items": 5000,
        "args": {"text": "x"},
    }
    job = world.start(**options(world, skip)).run(
        "Refund order A-1042", context={"rows": [{"n": n} for n in range(5000)]}
    )

    assert (job.status, len(world.records(job, "step_skipped"))) == ("completed", 5000)


def test_system1_picks_the_order_that_is_meant_or_hands_over(world):
    world.llm.script = lambda seen: answer(seen.results[0]) if seen.results else calls(("settle", {}))
    book = options(world, *PICK, PAY, inputs={}, refund=UNGATED | {"risk": "medium"})
    client = world.start(**book | {"system1": {"mode": "active"}})

    job = client.run("The kettle leaks, I want my money back")
    assert (job.pending[0].args["order_id"], job.pending[0].reason) == ("A-2", "uncertified_choice")
    assert world.approve(job).status == "completed"
    for unclear in ("I want my money back", "Refund the mug and the kettle", "Refund it, not the kettle"):
        assert "unsure_choice" in client.run(unclear).output
    assert world.bank.payments == [("A-2", 1900)]


def test_a_step_branches_on_a_typed_question(world):
    choices = {"damaged": "The goods arrived broken or damaged", "late": "The delivery came too late"}
    steps = [
        {"id": "why", "ask": {"options": choices}},
        {"tool": "note", "if": "why == 'damaged'", "args": {"text": "{{why}}"}},
    ]
    world.llm.script = lambda seen: answer(seen.results[0]) if seen.results else calls(("settle", {}))
    client = world.start(
        **options(world, *steps, inputs={}, reply="{{why}}") | {"system1": {"mode": "active"}}
    )

    assert 'note({"text": "damaged"})' in client.run("My parcel arrived smashed to pieces").output
    late = client.run("It was delivered two weeks late").output
    assert "is done: late" in late and "note(" not in late
    assert "stopped early" in client.run("What is the capital of France?").output


def test_system2_writes_one_field_and_it_is_marked_generated(world):
    write = {"id": "noted", "tool": "note", "args": {"text": {"generate": "Summarize order {{order.id}}."}}}
    job = world.start(answer("A summary."), **options(world, LOOK, write, reply="{{noted}}")).run(
        "Refund order A-1042"
    )

    (request,) = world.llm.requests
    assert "Summarize order A-1042." in request.goal and "refund" not in request.tools
    assert (job.output, world.records(job, "verdict")[-1].content["origin"]) == (
        "A summary.",
        {"text": "generated"},
    )


@pytest.mark.parametrize(
    ("steps", "more", "reason"),
    [
        ([LOOK | {"expect": "result.status == 'shipped'"}, PAY], {}, "unexpected_result"),
        ([LOOK | {"args": {"order_id": "A-404"}}, PAY], {}, "call_failed"),
        ([LOOK, PAY | {"if": "order.absent"}], {}, "condition_error"),
        ([LOOK, PAY | {"args": {"order_id": "{{order.absent}}", "cents": 1}}], {}, "missing_value"),
        ([LOOK, PAY | {"args": {"order_id": "{{order.note}}", "cents": 1}}], {}, "call_refused"),
        (
            [LOOK, PAY | {"args": {"order_id": "A-1", "cents": {"pattern": r"(\d+) cents"}}}],
            {},
            "missing_argument",
        ),
        ([LOOK, {"tool": "note", "args": {"text": {"generate": "Write"}}}], {}, "needs_writing"),
        ([LOOK], {"verify": "order.status == 'refunded'"}, "postcondition_failed"),
    ],
)
def test_a_surprise_hands_the_job_over_with_what_was_done(world, steps, more, reason):
    policy = {"rules": [{"if": "origin.exists(name, origin[name] == 'untrusted')", "then": "block"}]}
    job = world.start(planner=False, policy=policy, **options(world, *steps, **more)).run(
        "Refund order A-1042"
    )

    (item,) = job.pending
    assert (item.kind, item.reason, world.bank.payments) == ("escalation", f"playbook_{reason}", [])
    assert 'get_order({"order_id": "A-' in item.message


def test_no_effect_is_repeated_after_a_hand_over(world):
    moves = [refund(order_id="A-1042"), calls(("settle", {"order_id": "A-1042"})), answer("Done.")]
    world.llm.script = lambda seen: moves.pop(0)
    steps = [LOOK, PAY, {"tool": "note", "args": {"text": "paid"}}]
    book = options(world, *steps, refund=UNGATED | {"risk": "low"}, verify="false")
    job = world.start(**book).run("Refund order A-1042")

    handed_over, again, replayed = world.llm.requests[-1].results
    assert '{"paid": 1900}' in handed_over and "already_done" in again and "already_done" in replayed
    assert (job.status, len(world.bank.payments)) == ("completed", 1)


def test_a_planner_cannot_launder_a_value_or_choose_a_context_input(world):
    policy = {"rules": [{"if": "tool == 'get_order' && origin.order_id == 'generated'", "then": "block"}]}
    book = options(world, LOOK, inputs=BY_ID | {"customer": "{{context.customer}}"}) | {
        "system1": {"mode": "off"}
    }
    moves = (
        calls(("settle", {"order_id": "A-9", "customer": "other"})),
        calls(("settle", {"order_id": "A-9"})),
    )
    world.start(*moves, policy=policy, **book).run("Go", context={"customer": "me"})

    chosen, laundered = world.llm.requests[-1].results
    assert ("invalid_arguments" in chosen, "policy_rule" in laundered, world.bank.lookups) == (True, True, [])


def test_routing_needs_the_floor_of_the_riskiest_step_that_nobody_approves(world):
    def risk(refund):
        agent = world.agent(**options(world, LOOK, PAY, refund=refund))
        return (
            agent.define([Offer(function.descriptor) for function in agent.functions])
            .tools["settle"]
            .rules.risk
        )

    assert (risk({}), risk(UNGATED)) == ("low", "high")


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([LOOK | {"tool": "get_ordr"}], "get_order"),
        ([LOOK | {"args": {}}], "requires the argument 'order_id'"),
        ([LOOK | {"args": {"order_id": "A", "id": 1}}], "no parameter 'id'"),
        ([LOOK | {"args": {"order_id": 7}}], "does not fit get_order"),
        ([LOOK | {"args": {"order_id": "{{inputs.order}}"}}], "no input 'order'"),
        ([LOOK | {"args": {"order_id": {"pick": "{{inputs.order_id}}", "vlue": "id"}}}], "vlue"),
        ([PAY, LOOK], "order.id"),
        ([LOOK, LOOK], "is taken"),
        ([LOOK | {"if": "ordr.status"}], "not valid CEL"),
        ([LOOK | {"for_each": "1 + 1"}], "not a list"),
        ([{"id": "nothing"}], "exactly one"),
    ],
)
def test_a_playbook_is_checked_against_the_schemas_when_it_loads(world, steps, cause):
    with pytest.raises(ConfigError, match=r"playbooks\.settle\.steps") as refusal:
        world.agent(**options(world, *steps))

    assert cause in str(refusal.value)
