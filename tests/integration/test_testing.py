"""`twogear.testing`, used as its page shows."""

import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import twogear
from tests.support.world import EXAMPLES
from twogear.cli.init import write_starter
from twogear.testing import Rehearsal, local_stack

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "testing.md"


def test_the_pages_tests_pass_on_the_starter_agent(tmp_path):
    write_starter(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (tmp_path / "test_agent.py").write_text(code)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert f"{code.count('def test_')} passed" in done.stdout, done.stdout
    assert not (tmp_path / ".twogear").exists()


def desk(folder, paid):
    def pay(cents: int) -> str:
        """Pay."""
        paid.append(cents)
        return "paid"

    def peek() -> str:
        """Look."""
        return "seen"

    def survey() -> str:
        """Look at everything."""
        return "seen"

    rules = {
        "pay": {"risk": "high", "approval": {"role": "finance"}},
        "peek": {"risk": "low", "effect": "read", "scope": "staff"},
        "survey": {"cost_usd": 9},
    }
    policy = {"rules": [{"if": "tenant.id == 'banned' || has(context.frozen)", "then": "block"}]}
    steps = [{"wait": "2h"}, {"id": "receipt", "wait": {"event": "receipt", "timeout": "3d"}}]
    slow = {"description": "Wait for a receipt.", "steps": steps, "result": {"receipt": "{{receipt}}"}}
    return twogear.Agent(
        "desk",
        tools=[pay, peek, survey, rules],
        playbooks={"slow": slow},
        policy=policy,
        system1={"mode": "off"},
        folder=folder,
    )


async def test_a_rehearsal_gives_the_gates_verdicts_and_calls_nothing(tmp_path):
    paid = []
    agent = Rehearsal(desk(tmp_path, paid))

    def said(*call, **options):
        verdict = agent.gate(*call, **options)
        return verdict.outcome, verdict.reason

    assert agent.gate("pay", {"cents": 5}).role == "finance"
    assert agent.gate("pay", {"cents": 5}, context={"frozen": True}).rule == 0
    assert said("pay", {"cents": 5}, tenant="banned") == ("block", "policy_rule")
    assert said("pay", {"cents": "five"}) == ("block", "invalid_arguments")
    assert said("steal") == ("block", "unknown_tool")
    assert said("survey") == ("block", "budget_cost")
    assert (said("peek"), said("peek", scope="staff")) == (
        ("block", "out_of_scope"),
        ("allow", "within_policy"),
    )
    assert said("peek", scope="staff", source="system1", confidence=0.5) == ("escalate", "low_confidence")
    assert agent.decide("Pay 5 cents").reason == "system1_off"
    with pytest.raises(twogear.TwogearError, match="Did you mean `untrusted`"):
        agent.gate("pay", {"cents": 5}, origin={"cents": "untrustd"})
    assert paid == []


def test_a_rehearsal_knows_an_mcp_servers_tools():
    agent = Rehearsal(EXAMPLES / "git")

    assert agent.gate("git_status", {"repo_path": "/srv/a"}, context={"repo": "/srv/a"}).outcome == "allow"
    assert agent.gate("git_status", {"repo_path": "/srv/b"}, context={"repo": "/srv/a"}).outcome == "block"


def test_a_local_stack_applies_roles_and_leaves_the_environments_services_alone(world, tmp_path, monkeypatch):
    world.unmigrate()
    monkeypatch.setenv("TWOGEAR_DATABASE_URL", world.settings.database_url)
    paid = []
    with local_stack(desk(tmp_path, paid)) as client:
        job = client.answer(client.run("Pay").pending[0].id, tool="pay", args={"cents": 5})
        with pytest.raises(twogear.TwogearError, match="finance"):
            client.person("intern").approve(job.pending[0].id)
        job = client.person("ann", roles=["finance"]).approve(job.pending[0].id)

        assert (paid, job.pending[0].kind) == ([5], "escalation")

        answered, ignored = client.run(playbook="slow"), client.run(playbook="slow")
        client.skip("1h")
        assert client.show(answered).held == "timer"
        client.skip(timedelta(days=2))  # The pause ends, and the time-out begins.
        assert client.send(answered, "receipt", {"cents": 7}).result == {"receipt": {"cents": 7}}
        assert client.show(ignored).held == "event"
        client.skip("2d")
        assert client.show(ignored).result == {"receipt": None}
        with pytest.raises(twogear.TwogearError, match="no length of time"):
            client.skip("soon")
    assert world.sql("SELECT to_regnamespace('twogear')")[0][0] is None


def test_a_rehearsal_judges_the_start_of_a_playbook_and_runs_no_step(tmp_path):
    def pay(cents: int) -> str:
        raise AssertionError

    rows = [{"text": f"{verb} my bill", "tool": "settle"} for verb in ("Settle", "Pay", "Clear", "Pay off")]
    settle = {"description": "Settle the bill", "steps": [{"tool": "pay", "args": {"cents": 5}}]}
    agent = twogear.Agent(
        "desk",
        tools=[pay, {"pay": {"risk": "high"}}],
        playbooks={"settle": settle},
        system1={"examples": rows},
        policy={"confidence_floor": {"low": 0.5}, "rules": [{"if": "has(context.frozen)", "then": "block"}]},
    )
    rehearsal = Rehearsal(agent)

    verdict = rehearsal.decide("Settle my bill")
    assert (verdict.outcome, verdict.tool) == ("allow", "settle")
    assert rehearsal.decide("Settle my bill", context={"frozen": True}).rule == 0
