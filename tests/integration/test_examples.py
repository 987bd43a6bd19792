"""examples/payables and examples/rules do what their READMEs say."""

import runpy
import sqlite3
from contextlib import closing

import twogear
from tests.support.commands import Shell
from tests.support.scripted_llm import calls
from tests.support.world import EXAMPLES, in_turn, until


def test_a_payment_run_pays_each_invoice_once_across_a_kill(world):
    demo, tools = (runpy.run_path(EXAMPLES / "payables" / name) for name in ("demo.py", "tools.py"))
    books, client = world.folder / "payables.db", world.start(worker=False)
    shell = Shell(
        world.folder,
        TWOGEAR_DATABASE_URL=world.settings.database_url,
        TWOGEAR_TEMPORAL_ADDRESS=world.settings.temporal_address,
        PAYABLES_DB=str(books),
        PAYABLES_CRON=demo["EVERY_TWO_SECONDS"],
    )
    # Under a name of its own, since other tests share this Temporal.
    text = (EXAMPLES / "payables" / "agent.yaml").read_text().replace("name: payables", f"name: {world.name}")
    (world.folder / "agent.yaml").write_text(
        text.replace("tools.py", str(EXAMPLES / "payables" / "tools.py"))
    )

    def rows(query):
        with closing(sqlite3.connect(books, timeout=30)) as db:
            return db.execute(query).fetchall()

    with shell.background("worker") as (worker, _):
        run = demo["first_run"](client)
        demo["deliver"](client, run.children[:25])
        until(lambda: len(rows("SELECT * FROM payments")) >= 5)
        worker.kill()
    demo["deliver"](client, run.children[25:])  # While no worker is up.
    approvers = {name: world.person(name, "finance") for name in ("treasurer", "controller")}

    def settle_what_the_kill_cut_off():
        for item in client.inbox():
            # The check has looked and found nothing, and the worker that might have paid is dead.
            if item.kind == "unknown_outcome":
                approvers["treasurer"].resolve(item.id, "retry")
        return len(rows("SELECT * FROM payments")) >= 47

    shell.environment["PAYABLES_CRON"] = "0 2 1 1 *"
    with shell.background("worker"):
        until(settle_what_the_kill_cut_off, seconds=120, pause=0.5)
        assert not {invoice for invoice, _ in rows("SELECT * FROM payments")} & tools["LARGE"].keys()
        until(
            lambda: settle_what_the_kill_cut_off() and client.show(run.children[12]).ended_at,
            seconds=120,
            pause=0.5,
        )
        run = demo["see_through"](client, run.id, approvers)

    owed = {
        invoice: cents for invoice, cents in tools["INVOICES"].items() if invoice != tools["CLOSED_ACCOUNT"]
    }
    assert sorted(rows("SELECT * FROM payments")) == sorted(owed.items())
    assert rows("SELECT invoice FROM reservations WHERE state = 'released'") == [(tools["CLOSED_ACCOUNT"],)]
    assert (run.status, run.result) == ("completed", {"paid": sum(owed.values())})
    approvals = [each.data["by"] for each in world.records(client.show(run.children[6]), "answered")]
    assert (sorted(approvals), client.audit_verify().ok) == (["controller", "treasurer"], True)


def test_a_planner_breaks_none_of_the_business_rules(world, monkeypatch):
    for name, value in {
        "LLM_MODEL": "scripted",
        "LLM_URL": world.llm.url,
        "LLM_KEY": "none",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(world, "agent", lambda: twogear.Agent.load(EXAMPLES / "rules"))
    client = world.start()

    def told(*moves):
        world.llm.script = in_turn(*(calls(move) for move in moves))
        client.run("Help", context={"customer": "ann"})
        return world.llm.requests[-1].results[-1]

    def looked_up(order):
        return "get_order", {"order": order}

    assert "Only this customer's orders may be listed" in told(("list_orders", {"customer": "bob"}))
    assert "Look the order up first" in told(looked_up("A-1"), looked_up("B-1"), ("cancel", {"order": "B-1"}))
    assert "Only pending orders" in told(looked_up("A-1"), looked_up("A-2"), ("cancel", {"order": "A-2"}))
    assert "the card that paid" in told(looked_up("A-2"), ("refund", {"order": "A-2", "card": "amex-0005"}))
    assert "A-1 is cancelled" in told(looked_up("A-1"), ("cancel", {"order": "A-1"}))
    assert "A-2 is refunded" in told(looked_up("A-2"), ("refund", {"order": "A-2", "card": "visa-4242"}))
    assert client.replay().changed == []
