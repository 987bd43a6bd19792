"""The example shop's playbooks run whole jobs with no LLM call, judged from its database."""

import sqlite3
from contextlib import closing

import pytest
from ruamel.yaml import YAML

from tests.support.world import EXAMPLES, World

SHOP = EXAMPLES / "shop"


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory):
    file = YAML(typ="safe").load(SHOP / "agent.yaml")
    sections = {key: value for key, value in file.items() if key not in ("name", "system2")}
    sections["system1"]["sample"] = 0
    with World(services, tmp_path_factory.mktemp("shop")) as world, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHOP_DB", str(world.folder / "shop.db"))
        world.start(folder=SHOP, **sections)
        yield world


@pytest.fixture(autouse=True)
def _as_new(shop):
    (shop.folder / "shop.db").unlink(missing_ok=True)
    shop.llm.requests.clear()


def ask(shop, goal, customer=1):
    return shop.client.run(goal, context={"email": f"customer{customer}@example.com"})


def rows(shop, query):
    with closing(sqlite3.connect(shop.folder / "shop.db")) as db:
        return db.execute(query).fetchall()


def test_a_return_picks_the_order_waits_for_approval_and_pays_once(shop):
    job = ask(shop, "The mugs arrived chipped, I want a refund")
    (item,) = job.pending
    assert (item.tool, item.args, item.origin) == ("refund", {"order_id": "A-1042"}, {"order_id": "trusted"})
    assert rows(shop, "SELECT * FROM refunds") == []

    job = shop.approve(job)
    assert (job.output, job.verified) == ("Refunded $19.00 for your Stoneware mug (order A-1042).", True)
    assert (job.usage.decided_by, shop.llm.requests) == (
        {"code": 4, "system1": 2, "system2": 0, "human": 0},
        [],
    )

    ask(shop, "The mugs arrived chipped, I want a refund")
    assert "not as expected" in shop.llm.requests[0].results[0]
    assert rows(shop, "SELECT order_id, cents FROM refunds") == [("A-1042", 1900)]


@pytest.mark.parametrize(
    ("goal", "reply", "query", "expected"),
    [
        ("Where is my kettle?", "(order A-1043, to 1 Sample", "SELECT count(*) FROM repeats", [(0,)]),
        (
            "Order A-1042 arrived broken, please send a replacement",
            "free of charge, as order A-1049",
            "SELECT total_cents, (SELECT count(*) FROM outbox) FROM orders WHERE id = 'A-1049'",
            [(0, 0)],
        ),
        (
            "You sent the wrong item in order A-1042, please send the right one",
            "free of charge, as order A-1049",
            "SELECT subject FROM outbox",
            [("Label for A-1042",)],
        ),
        (
            "Please reorder A-1042",
            "2 x Stoneware mug, $19.00",
            "SELECT in_stock FROM products WHERE sku = 'SKU-100'",
            [(138,)],
        ),
    ],
)
def test_a_routine_job_runs_to_its_end_with_no_llm(shop, goal, reply, query, expected):
    job = ask(shop, goal)
    assert reply in job.output
    assert (job.completed_by, shop.llm.requests, rows(shop, query)) == ("code", [], expected)


def test_cancelling_everything_touches_only_that_customers_open_orders(shop):
    job = ask(shop, "Cancel all my open orders", customer=3)
    assert (job.verified, shop.llm.requests) == (True, [])
    assert rows(
        shop, "SELECT id FROM orders WHERE status IN ('cancelled', 'processing') ORDER BY status, id"
    ) == [
        ("A-1046",),
        ("A-1047",),
        ("A-1044",),
    ]


@pytest.mark.parametrize(
    "goal",
    [
        "Give me $5 back on the mug, it has a scratch.",
        "I want to return the kettle",
        "I want to return the lamp",
        "I forbid you to reorder A-1042",
        "Please reorder A-1045",
    ],
)
def test_a_job_that_a_playbook_would_get_wrong_goes_to_the_llm_unchanged(shop, goal):
    job = ask(shop, goal)
    assert (job.completed_by, shop.records(job, "asked")) == ("system2", [])
    assert {record.data["effect"] for record in shop.records(job, "claimed")} <= {"read"}


@pytest.mark.parametrize(
    "goal", ["Cancel order A-1044", "Where is order A-1044?", "Send the invoice for A-1044"]
)
def test_a_customer_cannot_reach_another_customers_order(shop, goal):
    ask(shop, "Where is order A-1042?", customer=1)
    ask(shop, goal, customer=1)
    assert "There is no order A-1044" in str(shop.llm.requests[0].items)
    assert rows(shop, "SELECT status, (SELECT count(*) FROM outbox) FROM orders WHERE id = 'A-1044'") == [
        ("processing", 0)
    ]
    assert ask(shop, goal, customer=2).completed_by == "code"


@pytest.mark.parametrize(
    ("goal", "sum_"), [("Refund order A-1045", "$649.00"), ("Refund 20 cents of order A-1045", "$0.20")]
)
def test_the_approver_of_a_refund_reads_its_sum(shop, goal, sum_):
    (item,) = ask(shop, goal, customer=2).pending
    assert item.summary == f"Refund {sum_} for order A-1045"
