"""The schema that editors check agent.yaml with agrees with the loader."""

import json

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from tests.support.world import EXAMPLES
from twogear import Agent
from twogear.agentfile.schema import agent_schema
from twogear.cli.init import write_starter
from twogear.engine.errors import ConfigError

SCHEMA = agent_schema()
SERVER = "name: a\nmcp: {s: {command: [s, --port, 80], env: {DEBUG: true}}}\n"


def faults(text, schema=SCHEMA):
    return [
        error.message
        for error in Draft202012Validator(schema).iter_errors(YAML(typ="safe", pure=True).load(text))
    ]


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*/agent.yaml")), ids=lambda file: file.parent.name)
def test_the_example_agents_fit(file):
    assert faults(file.read_text()) == []


def test_init_points_editors_at_a_valid_schema_that_its_file_fits(tmp_path):
    write_starter(tmp_path)
    text = (tmp_path / "agent.yaml").read_text()
    named = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    schema = json.loads((tmp_path / named).read_text())

    Draft202012Validator.check_schema(schema)
    assert faults(text, schema) == []
    assert "escalates" in schema["$defs"]["System1Spec"]["properties"]["latency_budget_ms"]["description"]


@pytest.mark.parametrize(
    "lines",
    [
        "budget: {time: 1h 30m, steps: '5', cost_usd: 0}",
        "budget:\n  time: ${TIME}\n  steps: ${STEPS:-3}",
        "policy: rules.yaml",
        "policy:\nbudget:\npython:\ntools:",
        "tools:\n  one:\n  two: {approval: none, owner: 7, timeout: 500ms}",
        "tools:\n  one:\n    risk: ${RISK:-low}\n    approval: {expires: 48h}\n    args: {n: 1, id: {pattern: x}}",
        "system1: {mode: off}\nworkspace: ${ON:-false}",
    ],
)
def test_what_files_really_hold_fits(tmp_path, monkeypatch, lines):
    monkeypatch.setenv("TIME", "30s")
    (tmp_path / "rules.yaml").write_text("rules: []")
    (tmp_path / "agent.yaml").write_text(SERVER + lines)

    assert Agent.load(tmp_path).name == "a"
    assert faults(SERVER + lines) == []


@pytest.mark.parametrize(
    "lines",
    [
        "polcy: rules.yaml",
        "policy: {rules: [{when: 'true', then: block}]}",
        "policy: {rules: [{if: 'true', then: deny}]}",
        "tools: {one: {rsik: low}}",
        "tools: {one: {risk: lowest}}",
        "tools: {one: {approval: {rol: finance}}}",
        "tools: {one: {timeout: soon}}",
        "tools: {one: {timeout: 0}}",
        "tools: [one]",
        "budget: {steps: many}",
        "system1: {max_error: 5}",
        "system2: {base_url: 'http://llm'}",
        "playbooks: {p: {description: d, steps: [{tol: one}]}}",
    ],
)
def test_a_mistake_is_refused_by_both(tmp_path, lines):
    (tmp_path / "agent.yaml").write_text(SERVER + lines)

    with pytest.raises(ConfigError):
        Agent.load(tmp_path)
    assert faults(SERVER + lines)
