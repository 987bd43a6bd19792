"""Starting a playbook, sending events and retrying, from Python and from the command line."""

import json

import pytest

from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls
from twogear.engine.errors import Conflict, InvalidRequest

PLAYBOOKS = {
    "pay": {
        "description": "Pay an invoice once its goods have come.",
        "inputs": {"invoice": {"type": "string"}, "most": {"type": "integer"}},
        "steps": [
            {"id": "receipt", "wait": {"event": "receipt", "timeout": "3d"}},
            {
                "tool": "refund",
                "if": "receipt != null",
                "args": {"order_id": "{{inputs.invoice}}", "cents": "{{receipt.cents}}"},
            },
        ],
        "result": {"invoice": "{{inputs.invoice}}", "most": "{{inputs.most}}"},
    },
    "look": {
        "description": "Look one order up.",
        "inputs": {"order": {"type": "string"}},
        "steps": [{"tool": "get_order", "args": {"order_id": "{{inputs.order}}"}}],
    },
    "look_at_all": {
        "description": "Look orders up.",
        "inputs": {"orders": {"type": "array"}},
        "steps": [{"playbook": "look", "for_each": "{{inputs.orders}}", "inputs": {"order": "{{item}}"}}],
    },
    "pay_all": {
        "description": "Pay invoices.",
        "inputs": {"invoices": {"type": "array"}},
        "steps": [
            {
                "playbook": "pay",
                "for_each": "{{inputs.invoices}}",
                "parallel": 5,
                "inputs": {"invoice": "{{item}}", "most": 1},
            }
        ],
    },
}
INVOICE = {"invoice": "17", "most": 500}


@pytest.fixture(scope="module")
def up(module_world):
    module_world.start(playbooks=PLAYBOOKS, refund={"approval": "none"}, budget={"steps": 8})
    return module_world


def shell_of(up, folder):
    return Shell(folder, TWOGEAR_URL=up.stack.url, TWOGEAR_API_KEY=up.client.keys_create("shell"))


def test_a_playbook_is_started_and_sent_its_event_from_the_command_line(up, tmp_path):
    client, shell = up.new_tenant(), shell_of(up, tmp_path)
    job = shell.json("run", "--playbook", "pay", "--input", "invoice=17", "--input", "most=500", code=3)
    assert job["held"] == "event"

    send = ("send", job["id"], "receipt", "--data", '{"cents": 300}', "--id", "r-1")
    shell.run(*send)
    assert client.wait(job["id"], until="ended").result == INVOICE
    assert (shell.json(*send)["status"], up.bank.payments) == ("completed", [("17", 300)])
    assert "takes no events" in shell.run("send", job["id"], "receipt", code=1)[1]

    for words, cause in (
        (("run", "--playbook", "pay", "--input", "invoice=17", "--input", "most=lots"), "most"),
        (("run", "--playbook", "pay", "--input", "most=1", "--input", "most=2"), "twice"),
        (("run", "Go", "--playbook", "pay"), "a goal or a playbook"),
        (("run",), "--playbook"),
        (("send", job["id"], "receipt", "--data", "{"), "--data is not JSON"),
        (("send", job["id"]), "name"),
    ):
        assert cause in shell.run(*words, code=2)[1]
    assert len(client.jobs()) == 1


def test_a_playbook_or_inputs_that_do_not_fit_are_refused_with_the_cause(up):
    client = up.new_tenant()
    for options, cause in (
        ({"playbook": "pey"}, "Use one of: pay"),
        ({"playbook": "pay", "inputs": {"invoice": "17"}}, "most"),
        ({"playbook": "pay", "inputs": INVOICE | {"most": "500"}}, "integer"),
        ({"goal": "Go", "inputs": {}}, "a goal or a playbook"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            client.run(**options)
    assert client.jobs() == []

    job = client.run(playbook="pay", inputs=INVOICE, id="once")
    assert client.run(playbook="pay", inputs=INVOICE, id="once") == job
    for options, other in (
        ({"playbook": "pay", "inputs": INVOICE | {"most": 1}}, "other inputs"),
        ({"playbook": "look", "inputs": {"order": "1"}}, "another playbook"),
        ({"goal": "Pay"}, "another goal"),
    ):
        with pytest.raises(Conflict, match=other):
            client.run(id="once", **options)


def test_run_follows_a_parent_for_as_long_as_a_child_can_go_on(up):
    client = up.new_tenant()
    assert client.run(playbook="look_at_all", inputs={"orders": ["A-1", "A-2", "A-3"]}).status == "completed"

    parent = client.run(playbook="pay_all", inputs={"invoices": ["1", "2"]})
    assert (parent.held, [client.show(child).held for child in parent.children]) == (
        "children",
        ["event"] * 2,
    )
    for child in parent.children:
        client.send(child, "receipt", {"cents": 5})
    assert client.wait(parent).status == "completed"


def test_a_message_reaches_the_planner_and_withdraws_nothing(up):
    client = up.new_tenant(calls(("pay", INVOICE)), answer("Done."))
    job = client.run("Pay invoice 17")

    assert client.send(job, text="Answer in Dutch.").held == "event"
    client.send(job, "receipt", {"cents": 5})
    assert client.wait(job, until="ended").status == "completed"
    assert "Answer in Dutch." in json.dumps(up.llm.requests[-1].body)


def test_a_stopped_job_goes_on_with_more_budget_and_repeats_no_write(up, tmp_path):
    moves = [calls(("refund", {"order_id": f"A-{number}", "cents": 1})) for number in range(9)]
    client, shell = up.new_tenant(*moves), shell_of(up, tmp_path)
    job = client.run("Refund them all")
    assert job.stop_reason == "budget_steps"

    assert "--budget steps=" in shell.run("retry", job.id, code=2)[1]
    assert "stesp" in shell.run("retry", job.id, "--budget", "stesp=20", code=2)[1]
    assert shell.json("retry", job.id, "--budget", "steps=20", "--budget", "time=1h")["status"] == "completed"
    assert (len(up.bank.payments), len(set(up.bank.payments)), client.audit_verify().ok) == (9, 9, True)
    with pytest.raises(Conflict, match="completed"):
        client.retry(job)
