"""From the LLM or the API to the tool: an amount keeps every digit, and a credential is stored nowhere."""

import logging
from decimal import Decimal
from pathlib import Path

import pytest

import twogear
from tests.support.scripted_llm import calls
from twogear.engine.canonical import dumps, loads

AMOUNT, TOKEN = "100.000000000000000001", "tok-planted-4711"
DESK = str(Path(__file__).parents[1] / "support" / "mcp_desk.py")
TOOLS = """
from decimal import Decimal
import twogear

@twogear.tool
def pay(amount: Decimal):
    return {"paid": amount}

@twogear.tool(effect="read", retries=0)
def look(token: str):
    raise OSError(f"{len(token)} characters were refused by https://bank.example/a?key=url-{token[::-1]}: {token}")
"""


@pytest.fixture(scope="module")
def world(module_world):
    world = module_world
    agent = {
        "name": world.name,
        "system1": {"mode": "off"},
        "system2": {"model": "scripted", "base_url": world.llm.url},
        "python": ["tools.py"],
        "mcp": {"desk": {"command": ["python", DESK], "prefix": "desk_"}},
        "tools": {
            "pay": {"args": {"amount": loads(AMOUNT)}},
            "desk_transfer": {},
            "look": {"args": {"token": "${BANK_TOKEN}"}},
        },
        "playbooks": {
            "peek": {"description": "Look", "steps": [{"tool": "look", "args": {"token": "${BANK_TOKEN}"}}]},
            "fee": {
                "description": "Pay the fee",
                "steps": [{"tool": "pay", "args": {"amount": loads(AMOUNT)}}],
            },
        },
        "policy": {
            "rules": [
                {"if": "tool != 'look' && has(args.amount) && args.amount > 500", "then": "block"},
                {"if": "tool != 'look' && has(args.amount) && args.amount > 100", "then": "escalate_human"},
            ]
        },
    }
    (world.folder / "tools.py").write_text(TOOLS)
    (world.folder / "agent.yaml").write_text(dumps(agent))
    world.start(worker=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BANK_TOKEN", TOKEN)
        world.stack.work_for(twogear.Agent.load(world.folder))
    return world


def propose(world, tool, arguments):
    return world.new_tenant(calls((tool, arguments))).run("Pay")


@pytest.mark.parametrize("tool", ["pay", "desk_transfer"])
def test_every_digit_passes_the_rules_the_approver_and_the_audit_and_reaches_the_tool(world, tool):
    job = propose(world, tool, f'{{"amount": {AMOUNT}}}')
    assert repr(job.pending[0].args["amount"]) == AMOUNT
    job = world.approve(job)
    assert AMOUNT in job.output
    assert AMOUNT in repr([record.content for record in world.records(job, "decision")][:2])
    assert world.client.audit_verify().ok and not world.client.replay().changed


def test_an_approvers_edit_and_a_playbooks_constant_keep_their_digits(world):
    job = propose(world, "fee", "{}")
    assert repr(job.pending[0].args["amount"]) == AMOUNT
    assert (
        f'"args": {{"amount": {AMOUNT}}}'
        in world.sql("SELECT body FROM twogear.definitions")[0][0].partition("playbooks")[0]
    )
    edited = "99.999999999999999999"
    job = world.approve(job, args={"amount": loads(edited)})
    assert world.records(job, "result")[0].content["result"] == {"paid": edited}


@pytest.mark.parametrize(
    ("amount", "outcome"),
    [('"5.00"', "allow"), ('"500.01"', "block"), ('"5e3"', "block"), ("500.000000000000000001", "block")],
)
def test_a_rule_compares_an_amount_as_a_number(world, amount, outcome):
    job = propose(world, "pay", f'{{"amount": {amount}}}')
    verdict = world.records(job, "verdict")[0].data
    assert verdict["outcome"] == outcome and verdict["reason"] != "rule_error"


@pytest.mark.parametrize("args", [{"amount": Decimal(AMOUNT)}, f'{{"amount": {AMOUNT}}}'])
def test_an_outside_agents_decimal_or_json_text_keeps_its_digits(world, args):
    client = world.new_tenant()
    job = world.approve(client.show(client.call("pay", args).job))
    assert job.result == {"paid": AMOUNT}


def test_the_planner_is_not_asked_for_a_credential(world):
    job = propose(world, "look", "{}")
    assert f"{len(TOKEN)} characters were refused" in world.records(job, "result")[0].content["error"]
    offered = {tool["function"]["name"]: tool["function"] for tool in world.llm.requests[0].body["tools"]}
    assert offered["look"]["parameters"]["properties"] == {}


def test_a_credential_reaches_its_tool_and_no_table_log_or_prompt(world, caplog):
    caplog.set_level(logging.DEBUG, "twogear")
    job = propose(world, "peek", "{}")
    assert f"{len(TOKEN)} characters were refused" in world.records(job, "result")[0].content["error"]
    tables = world.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'")
    stored = repr([list(map(tuple, world.sql(f"SELECT * FROM twogear.{name}"))) for (name,) in tables])
    everything = stored + caplog.text + repr(world.llm.requests)
    assert "[secret:BANK_TOKEN]" in stored
    assert TOKEN not in everything and TOKEN[::-1] not in everything
