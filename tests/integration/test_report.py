"""The report adds up what the records say, and says how it estimates what was saved."""

from datetime import UTC, datetime

import pytest

from tests.integration.test_playbooks import LOOK, PAY, options
from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls
from tests.support.world import KEY, in_turn

LLM_CALL_USD = (100 * 10 + 20 * 50) / 1e6


def test_the_report_counts_steps_cost_overrides_and_avoided_spend_for_one_tenant(world):
    client = world.start(planner={"price": {"input": 10, "output": 50}}, **options(world, LOOK, PAY))
    empty = client.report()
    assert (empty.jobs, empty.cost_per_successful_job_usd, empty.overrides.rate) == ({}, None, None)

    world.approve(client.run("Refund order A-1"))
    assert (client.report().avoided.llm_calls, client.report().avoided.cost_usd) == (3, None)
    world.approve(client.run("Refund order A-2"), args={"cents": 5})
    client.run("Refund order A-3")
    halfway = datetime.now(UTC)
    world.llm.script = in_turn(calls(("find_refund", {"order_id": "A-1"})), answer("Yes."))
    client.audit_erase(client.run("Do you ship to Canada?").id)
    rival = world.person("rita", tenant="rival")
    rival.run("Do you ship to Canada?")

    report = client.report()
    assert (report.jobs, report.jobs_without_llm) == ({"completed": 3, "waiting": 1}, 2)
    assert report.steps == {"code": 3, "system1": 3, "system2": 2, "human": 0}
    assert (report.llm_calls, report.tokens, report.cost_usd) == (2, 240, 2 * LLM_CALL_USD)
    assert report.cost_per_successful_job_usd == pytest.approx(2 * LLM_CALL_USD / 3, abs=1e-9)
    assert (report.overrides.answered, report.overrides.overridden, report.overrides.rate) == (2, 1, 0.5)
    assert (report.avoided.llm_calls, report.avoided.cost_usd) == (8, 8 * LLM_CALL_USD)
    counts = {part: latency.count for part, latency in report.latency.items()}
    assert counts == {"system1": 5, "system2": 2, "tool": 6, "job": 1}
    assert client.report(since=halfway).jobs == rival.report().jobs == {"completed": 1}

    shell = Shell(world.folder, TWOGEAR_URL=world.stack.url, TWOGEAR_API_KEY=KEY)
    out, _ = shell.run("report", "--since", "1h")
    assert "Override rate: 50.0%" in out and report.avoided.method in out
    assert "Write it like 7d" in shell.run("report", "--since", "soon", code=2)[1]
