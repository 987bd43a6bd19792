"""From history to playbook: a draft explains its values, changes nothing, and runs once it is accepted."""

import json
import re

from ruamel.yaml import YAML

import twogear
from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls
from tests.support.world import KEY, with_system1

REQUESTS = [row["text"] for row in with_system1()["system1"]["examples"] if row["tool"] == "refund"][:8]


def look_then_pay(seen):
    order = re.search(r"A-\d+", seen.goal)[0]
    if not seen.results:
        return calls(("get_order", {"order_id": order}))
    if len(seen.results) == 1:
        return calls(("refund", {"order_id": order, "cents": json.loads(seen.results[0])["total_cents"]}))
    return answer(f"We have paid back 1900 cents for {order}.")


def test_an_accepted_draft_runs_the_next_job_with_no_llm(world):
    world.llm.script = look_then_pay
    client = world.start()
    for goal in REQUESTS:
        world.approve(client.run(goal))
    corrected = world.approve(client.run("Refund order A-5"), args={"cents": 5})
    client.audit_erase(world.approve(client.run("Refund order A-6")).id)

    (draft,) = client.playbook_propose()
    look, pay = draft.playbook["steps"]
    assert draft.playbook["inputs"] == {"order_id": {"pattern": r"A-\d+"}}
    assert (look["args"], look["expect"]) == (
        {"order_id": "{{inputs.order_id}}"},
        "result.status == 'delivered'",
    )
    assert pay["args"] == {"order_id": "{{get_order.id}}", "cents": "{{get_order.total_cents}}"}
    assert (draft.evidence.jobs, draft.evidence.llm_calls) == (8, 24)
    assert corrected.id not in draft.evidence.job_ids
    assert (
        client.playbook_propose(min_jobs=9) == world.person("rita", tenant="rival").playbook_propose() == []
    )
    assert world.sql("SELECT count(*) FROM definitions")[0][0] == 1

    out, _ = Shell(world.folder, TWOGEAR_URL=world.stack.url, TWOGEAR_API_KEY=KEY).run("playbook", "propose")
    printed, _, rows = out.partition("# Rows for `system1.examples`:")
    others = [row for row in with_system1()["system1"]["examples"] if row["tool"] != "refund"]
    examples = [*others, *map(json.loads, rows.strip().splitlines())]
    client = world.start(system1={"examples": examples, "sample": 0}, **YAML(typ="safe").load(printed))
    world.llm.requests.clear()

    job = world.approve(client.run("Please refund order A-77"))
    assert (job.output, job.completed_by) == ("We have paid back 1900 cents for A-77.", "code")
    assert (world.bank.payments[-1], world.llm.requests) == (("A-77", 1900), [])


def test_values_become_context_picks_and_written_fields_and_unexplained_ones_give_no_draft(world):
    @twogear.tool(risk="low", effect="read")
    def list_orders(customer: str) -> dict:
        """List a customer's orders."""
        return {"orders": [{"id": f"B-{customer[-1]}", "product": "kettle"}]}

    @twogear.tool(risk="low", effect="idempotent")
    def ticket(order_id: str, summary: str, urgent: bool = False, queue: str = "") -> str:
        """Open a ticket."""
        return "opened"

    def script(seen):
        kind, number = seen.goal.split()[0], seen.goal[-1]
        more = {
            "Help": {"urgent": True},
            "Odd": {"queue": f"q{int(number) * 7}"},
            "Trap": {"queue": "${HOME}", "urgent": False},
        }
        args = {"order_id": f"B-{number}", "summary": f"The customer has problem {number}"} | more[kind]
        moves = [
            calls(("list_orders", {"customer": f"c{number}"})),
            calls(("ticket", args)),
            answer("${HOME}"),
        ]
        return moves[len(seen.results)]

    world.llm.script = script
    client = world.start(functions=[list_orders, ticket])
    for number in range(3):
        client.run(f"Help with kettle {number}", context={"customer": f"c{number}"})
    for kind in ("Odd", "Trap"):
        for number in range(3):
            client.run(f"{kind} kettle {number}", context={"customer": f"c{number}"})

    (draft,) = client.playbook_propose()
    assert [step["args"] for step in draft.playbook["steps"]] == [
        {"customer": "{{context.customer}}"},
        {
            "order_id": {"pick": "{{list_orders.orders}}", "value": "id"},
            "summary": {"generate": "Write the `summary` for a call to ticket."},
            "urgent": True,
        },
    ]
    assert "reply" not in draft.playbook
    world.agent(functions=[list_orders, ticket], playbooks={draft.name: draft.playbook})
