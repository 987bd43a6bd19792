"""train, eval and decide, as a user runs them. The requests here are model-labelled."""

import json
from xml.etree import ElementTree

import pytest

from tests.support.commands import Shell
from tests.support.desk import write_desk, write_rows

STATE = {
    "session_id": "sess_01JABC",
    "step_id": "step_042",
    "objective": "find vendor pricing and update CRM",
    "state_summary": "User asked for vendor comparison. 2 tools already executed.",
    "recent_events": [
        {"type": "tool_call", "name": "search_web", "status": "ok"},
        {"type": "tool_result", "name": "search_web", "status": "ok"},
        {"type": "user_message", "text": "Now save the summary to CRM"},
    ],
    "tool_catalog": [
        {"name": "crm_update", "mcp_server": "crm", "risk": "medium", "cost_usd": 0.002},
        {"name": "delete_prod_record", "mcp_server": "db", "risk": "critical", "requires_confirmation": True},
    ],
    "policy": {"max_cost_usd": 0.05, "forbidden_tools": ["delete_prod_record"], "confidence_floor": 0.82},
    "budget": {"tokens_left": 12000, "latency_budget_ms": 70},
}
POLICY = {
    "policy_id": "prod-guardrails-v18",
    "rules": [
        {"if": "tool in ['delete_prod_record', 'drop_database']", "then": "escalate_human"},
        {"if": "estimated_cost_usd > 0.05", "then": "block"},
        {"if": "mcp_scope != tenant.scope", "then": "block"},
        {"if": "confidence < 0.82", "then": "escalate_system2"},
    ],
}


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("models"))
    tools, examples = write_desk(shell.folder)
    out, err = shell.run("train", "--tools", tools, "--examples", examples, "--out", "model", "--json")
    assert "uncertified" in json.loads(out)["summary"] and "Cross-validating" in err
    return shell


def decisions(shell, *words):
    return [json.loads(line) for line in shell.run("decide", *words)[0].splitlines()]


def test_decide_prints_a_decision_a_row_with_candidates_and_starts_nothing(shell):
    rows = write_rows(
        shell.folder / "ask.jsonl", [{"text": "Are you open on Wednesday?"}, {"text": "Sing to me"}]
    )
    routed, escalated = decisions(shell, "--model", "model", rows)
    assert (routed["decision"], routed["tool"]) == ("route", "opening_hours")
    assert (escalated["decision"], escalated["tool"], len(escalated["candidates"])) == ("escalate", None, 3)
    assert not shell.home.exists()


def test_eval_counts_mistakes_names_the_confusion_and_draws_both_plots(shell):
    labelled = {
        "Open on Wednesday?": "opening_hours",
        "Are the chairs in stock?": "check_stock",
        "Sing to me": None,
    }
    labelled["Are you open on Thursday?"] = "check_stock"
    rows = write_rows(
        shell.folder / "test.jsonl", [{"text": text, "tool": tool} for text, tool in labelled.items()]
    )
    figures = shell.json("eval", "--model", "model", rows)
    assert [figures[key] for key in ("accuracy", "coverage", "error")] == pytest.approx(
        [2 / 3, 3 / 4, 1 / 3], 1e-4
    )
    assert [figures["ece"], figures["brier"]] == pytest.approx([1 / 3, 1 / 3], abs=0.06)
    assert figures["confused"] == [{"tool": "check_stock", "taken_for": "opening_hours", "rows": 1}]
    assert [ElementTree.parse(shell.folder / plot).getroot().tag[-3:] for plot in figures["plots"]] == [
        "svg"
    ] * 2
    assert "Accuracy       66.7%" in shell.run("eval", "--model", "model", rows)[0]


def test_a_state_alone_is_decided_from_its_own_catalog_under_a_policy_file(shell):
    (shell.folder / "state.json").write_text(json.dumps(STATE, indent=2))
    (shell.folder / "policy.json").write_text(json.dumps(POLICY, indent=2))
    (output,) = decisions(shell, "state.json", "--policy", "policy.json")
    assert (output["decision"], output["reason_code"]) == ("escalate", "unfamiliar")
    assert [candidate["tool"] for candidate in output["candidates"]] == ["crm_update"]
    assert output["policy_version"].startswith("prod-guardrails-v18")
    (guess,) = decisions(shell, "state.json", "--max-error", "1")
    assert (guess["tool"], guess["assurance"]) == ("crm_update", "best_guess")


def test_an_agent_brings_its_arguments_and_its_approvals(shell):
    shell.run("init", "shop")
    rows = write_rows(
        shell.folder / "ask.jsonl", [{"text": "Where is order A-1042?"}, {"text": "Refund order A-1042"}]
    )
    read, refund = decisions(shell, "--agent", "shop", rows)
    assert (read["tool"], read["args_template"]) == ("get_order", {"order_id": "A-1042"})
    assert (refund["decision"], refund["fallback"], refund["reason_code"]) == (
        "escalate",
        "human",
        "needs_approval",
    )


def test_text_with_no_tools_to_choose_from_is_a_usage_error(shell):
    rows = write_rows(shell.folder / "ask.jsonl", [{"text": "Hello"}])
    assert "Give --model or --agent" in shell.run("decide", rows, code=2)[1]
