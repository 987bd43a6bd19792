"""Every decision can be made again from Postgres alone, under the recorded versions or another agent."""

import sys
from pathlib import Path

import pytest

from tests.integration.test_playbooks import LOOK, PAY, PICK, options
from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls
from tests.support.world import KEY, World, in_turn, refund
from twogear.engine.errors import ConfigError, Forbidden, NotFound

WHY = {"damaged": "The goods arrived broken or damaged", "late": "The delivery came too late"}
LIMIT = {"rules": [{"if": "tool == 'refund' && args.cents > 5000", "then": "block"}]}


def bank(world, *, pay=PAY, why=WHY, **changes):
    book = options(world, LOOK, pay)
    book["playbooks"]["by_name"] = {
        "description": "Sort out a complaint about a product",
        "steps": [{"id": "why", "ask": {"options": why}}, *PICK],
    }
    return book | {"policy": LIMIT} | changes


@pytest.fixture(scope="module")
def past(services, tmp_path_factory):
    """Jobs of every kind, and then an API with no worker and no Temporal."""
    with World(services, tmp_path_factory.mktemp("replay")) as world:
        client = world.start(**bank(world))
        assert world.approve(client.run("Refund order A-1042", id="routed")).status == "completed"
        world.llm.script = in_turn(calls(("by_name", {})))
        assert "A-2" in client.run("My kettle arrived smashed to pieces", id="picked").output
        world.llm.script = in_turn(refund(9000), calls(("absent", {})), refund(100))
        world.approve(client.run("Do you ship to Canada?", id="planned"), args={"cents": 50})
        world.llm.script = lambda seen: answer("No.")
        client.audit_erase(client.run("Are you hiring?", id="erased").id)
        world.person("rita", tenant="rival").run("Are you hiring?", id="theirs")
        client.wait(client.run("Refund order A-7", id="waiting").id)

        world.settings = world.settings.model_copy(update={"temporal_address": None})
        world.start(worker=False)
        yield world


def changes(past, **changed):
    result = past.client.replay(past.agent(**bank(past, **changed)))
    return [(c.job, c.kind, c.recorded["outcome"], c.replayed["outcome"]) for c in result.changed]


def test_the_recorded_versions_reproduce_every_decision_and_verdict_with_no_tool_and_no_llm(past):
    before, progress = (list(past.bank.lookups), list(past.bank.payments), len(past.llm.requests)), []
    result = past.client.replay(on_progress=lambda *told: progress.append(told))

    ((expected,),) = past.sql(
        """SELECT count(*) FROM audit JOIN jobs ON uid = chain WHERE id NOT IN ('erased', 'theirs') AND (
               kind IN ('verdict', 'value_needed', 'playbook_ended') OR data ->> 'source' IN ('system1', 'code'))"""
    )
    assert (result.decisions, result.changed, result.skipped) == (expected, [], {"erased_jobs": 1})
    assert progress[-1] == (expected, 5, 5)
    assert (past.bank.lookups, past.bank.payments, len(past.llm.requests)) == before
    assert past.client.replay(past.agent(**bank(past))) == result


def test_a_job_that_spans_batches_replays_the_same(past, monkeypatch):
    whole = past.client.replay()
    monkeypatch.setattr("twogear.store.history._BATCH_RECORDS", 1)
    monkeypatch.setattr("twogear.store.history._JOBS_AT_ONCE", 2)
    monkeypatch.setattr("twogear.store.links._BATCH_RECORDS", 7)
    assert past.client.replay() == whole


def test_another_policy_lists_the_verdicts_that_would_change(past):
    stricter = {"rules": [{"if": "tool == 'refund' && args.cents > 1000", "then": "block"}]}
    assert changes(past, policy=stricter) == [
        ("routed", "verdict", "approval", "block"),
        ("routed", "verdict", "allow", "block"),
        ("waiting", "verdict", "approval", "block"),
    ]
    assert changes(past, policy={}) == [("planned", "verdict", "block", "approval")]
    assert ("planned", "verdict", "approval", "stop") in changes(past, budget={"steps": 2})


def test_a_rule_that_changes_nothing_does_not_void_past_approvals(past):
    functions = options(past, LOOK, refund={"owner": "finance"})["functions"]
    assert changes(past, functions=functions) == []


def test_another_system1_or_playbook_lists_the_routes_answers_and_steps_that_would_change(past):
    assert changes(past, system1={"mode": "off"}) == [
        ("routed", "decision", "call", "escalate"),
        ("picked", "choice", "value", "escalate"),
        ("picked", "choice", "value", "escalate"),
        ("waiting", "decision", "call", "escalate"),
    ]
    assert changes(past, pay=PAY | {"if": "order.status == 'lost'"}) == [
        ("routed", "step", "call", "skip"),
        ("waiting", "step", "call", "skip"),
    ]
    swapped = dict(zip(WHY, reversed(WHY.values()), strict=True))
    (change,) = past.client.replay(past.agent(**bank(past, why=swapped))).changed
    assert (change.recorded["value"], change.replayed["value"]) == ("damaged", "late")


def test_a_promoted_model_stands_unless_the_other_file_would_retire_it(past):
    past.sql("INSERT INTO trainings SELECT 'default', agent, version, basis, '{}' FROM file_models")
    try:
        kept = past.client.replay(past.agent(**bank(past, system1={})))
        retired = changes(past, system1={"max_error": 0.01})
    finally:
        past.sql("DELETE FROM trainings")

    assert kept.changed == [] and kept.skipped["decisions_of_promoted_models"] > 0
    assert ("routed", "decision", "call", "escalate") in retired


def test_a_tenant_replays_its_own_jobs_only_and_reads_no_definition(past):
    rita = past.person("auditor", tenant="rival")
    for result in (rita.replay(), rita.replay(past.agent(**bank(past)))):
        assert (result.jobs, result.decisions, result.changed) == (1, 1, [])
    with pytest.raises(NotFound):
        rita.replay(job="routed")
    remote = past.agent(mcp={"desk": {"command": ["absent"]}}, functions={"echo": {}})
    with pytest.raises(Forbidden, match="operator"):
        rita.replay(remote)
    with pytest.raises(ConfigError, match="No worker has described the tool 'echo'"):
        past.client.replay(remote)


def test_a_record_that_no_longer_follows_or_has_lost_its_model_is_named(past):
    verdict = "kind = 'verdict' AND data ->> 'reason' = $1"
    past.sql(f"""UPDATE audit SET data = data || '{{"reason": "x"}}' WHERE {verdict}""", "policy_rule")
    past.sql("UPDATE models SET tenant = 'rival'")
    try:
        result = past.client.replay(job="planned")
    finally:
        past.sql(f"""UPDATE audit SET data = data || '{{"reason": "policy_rule"}}' WHERE {verdict}""", "x")
        past.sql("UPDATE models SET tenant = ''")

    assert [(c.recorded["reason"], c.replayed["reason"]) for c in result.changed] == [("x", "policy_rule")]
    assert result.skipped == {"decisions_without_model": 2}


def test_the_command_can_fail_a_build_and_starts_no_mcp_server(world):
    desk = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_desk.py")]
    say = {"say": {"risk": "low", "effect": "read"}}
    client = world.start(calls(("say", {"text": "hi"})), functions=say, mcp={"desk": {"command": desk}})
    assert client.run("Say hi").output == "hi"
    shell = Shell(world.folder, TWOGEAR_URL=world.stack.url, TWOGEAR_API_KEY=KEY)
    (world.folder / "next.yaml").write_text(
        f"name: {world.name}\nsystem1: {{mode: 'off'}}\nmcp: {{desk: {{command: [absent]}}}}\n"
        "tools: {say: {risk: high, effect: read}}\n"
    )

    assert shell.json("replay", "--check") == {"decisions": 1, "changed": [], "jobs": 1, "skipped": {}}
    out, err = shell.run("replay", "--agent", "next.yaml", "--check", code=1)
    assert 'allow say(text="hi")' in out and "approval [needs_approval]" in out and "1 of 1 jobs" in err
