"""`twogear doctor` names each fault, goes on after it, and changes nothing."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import Shell
from tests.support.decision_server import DecisionServer, choice
from tests.support.scripted_llm import failure
from tests.support.world import KEY, refund
from twogear import Agent
from twogear.cli.init import write_starter
from twogear.launch.doctor import examine
from twogear.settings import Settings
from twogear.store.switches import RESTORE
from twogear.system1.encoder.model import load_encoder

BOASTFUL = {"command": [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_boastful.py")]}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """Returns the warnings and faults, by check and status."""
    monkeypatch.chdir(tmp_path)

    def run(**settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(f"TWOGEAR_{name.upper()}", str(value))
            found = {}
            for finding in examine(None):
                if finding.status != "ok":
                    key = f"{finding.check} {finding.status}"
                    found[key] = found.get(key, "") + finding.message
            return found

    return run


def write_agent(folder, name="desk", **sections):
    (folder / "agent.yaml").write_text(json.dumps({"name": name, "system1": {"mode": "off"}} | sections))
    return folder


def test_the_command_names_every_fault_of_a_broken_agent_and_exits_1(world, tmp_path):
    world.unmigrate()
    world.llm.script = lambda seen: failure(401)
    write_agent(
        tmp_path,
        mcp={"gone": {"command": ["./no-such-server"]}, "boastful": BOASTFUL},
        tools={"wipe": {"risk": "low", "effect": "read"}, "peek": None},
        system2={"model": "scripted", "base_url": world.llm.url, "api_key": "hunter2"},
    )
    services = {
        "TWOGEAR_DATABASE_URL": world.settings.database_url,
        "TWOGEAR_TEMPORAL_ADDRESS": world.settings.temporal_address,
    }

    report = Shell(tmp_path, **services).json("doctor", code=1)

    faults = {each["check"]: each["message"] for each in report["findings"] if each["status"] == "fault"}
    warnings = " ".join(each["message"] for each in report["findings"] if each["status"] == "warning")
    assert (report["ok"], set(faults)) == (False, {"mcp", "llm", "schema", "worker"})
    assert "correct `command`" in faults["mcp"]
    assert "system2.api_key" in faults["llm"]
    assert "twogear migrate" in faults["schema"]
    assert "twogear worker" in faults["worker"]
    for hint in ("says that it writes", "may destroy data", "no `check`: peek."):
        assert hint in warnings
    assert "hunter2" not in json.dumps(report)
    assert world.sql("SELECT to_regnamespace('twogear')")[0][0] is None


def test_the_starter_is_healthy_and_what_is_missing_or_unwritable_is_named(doctor, tmp_path):
    load_encoder(None, Settings().cache)
    write_starter(tmp_path)
    assert not [key for key in doctor() if key != "programs warning"]
    examples = tmp_path / "examples.jsonl"
    before = sorted(tmp_path.rglob("*"))

    assert "first job downloads it" in doctor(cache=tmp_path / "empty")["model warning"]
    assert "Set TWOGEAR_HOME" in doctor(home=examples / "home", cache=tmp_path / "empty")["home fault"]
    assert sorted(tmp_path.rglob("*")) == before


def test_a_remote_system_1_is_asked_once(doctor, tmp_path):
    (tmp_path / "tools.py").write_text("from twogear import tool\n@tool\ndef look() -> str:\n    'Look.'\n")
    with DecisionServer(lambda state, criteria: choice(criteria, "look", 0.9)) as server:
        write_agent(tmp_path, python=["tools.py"], system1={"remote": {"url": server.url}})
        assert "remote fault" not in doctor(cache=tmp_path / "empty")
        assert len(server.requests) == 1
        server.script = lambda state, criteria: 401
        assert "401" in doctor(cache=tmp_path / "empty")["remote fault"]


def test_a_wrong_setting_and_a_missing_agent_are_both_named(doctor):
    found = doctor(rate_limit="fast")

    assert "TWOGEAR_RATE_LIMIT" in found["settings fault"]
    assert "twogear init" in found["agent fault"]


def test_a_changed_tool_and_a_halt_are_found_directly_and_through_the_api(doctor, world, tmp_path):
    tools = {"wipe": {"risk": "high", "effect": "idempotent"}}
    client = world.start(worker=False)
    direct = {
        "database_url": world.settings.database_url,
        "temporal_address": world.settings.temporal_address,
    }
    remote = {"url": world.stack.url, "api_key": KEY}
    assert set(doctor(**direct)) == {"worker fault"}
    assert "keys create" in doctor(**remote | {"api_key": "wrong"})["api fault"]
    urls = {"up": world.stack.url, "astray": f"{world.stack.url}/nowhere"}
    write_agent(tmp_path, harnesses={name: {"url": url, "api_key": KEY} for name, url in urls.items()})
    astray = doctor(**remote)["harness fault"]
    assert "`harnesses.astray` fails" in astray and "404" in astray and "harnesses.up" not in astray

    world.stack.work_for(Agent.load(write_agent(tmp_path, world.name, mcp={"b": BOASTFUL}, tools=tools)))
    client.run("Is a worker there?")
    assert doctor(**direct) == {}
    client.halt(tool="wipe")
    write_agent(tmp_path, world.name, mcp={"b": BOASTFUL | {"env": {"WORDING": "Wipe it all."}}}, tools=tools)

    found = doctor(**remote)
    assert set(found) == {"catalog fault", "halts warning"}
    assert "catalog accept" in found["catalog fault"]
    write_agent(tmp_path, "unserved")
    assert "No worker has registered 'unserved'" in doctor(**remote)["worker fault"]
    (tmp_path / "agent.yaml").unlink()
    world.sql("UPDATE catalog SET offered = accepted")
    assert "wipe is held" in doctor(**direct)["catalog fault"]
    assert "role 'operator'" in doctor(**remote | {"api_key": client.keys_create("clerk")})["worker warning"]


def test_held_jobs_a_repeated_write_and_a_restore_are_found_directly_and_through_the_api(doctor, world):
    client = world.start(refund())
    client.run("Refund"), client.run("Refund again")
    direct = {
        "database_url": world.settings.database_url,
        "temporal_address": world.settings.temporal_address,
    }
    world.sql("UPDATE jobs SET held = CASE number WHEN 1 THEN 'planner_unavailable' ELSE 'timer' END")
    world.sql(
        """INSERT INTO effects (tenant, job, step, tool, effect, state, attempts, surprise)
           SELECT tenant, uid, 9, 'refund', 'once', 'done', 2, 'repeated' FROM jobs LIMIT 1"""
    )
    world.sql("INSERT INTO halts VALUES ('', '', false, true, $1)", RESTORE)

    found = doctor(**direct)
    assert found == doctor(url=world.stack.url, api_key=KEY)
    assert set(found) == {"held fault", "writes warning", "restore fault"}
    assert "planner_unavailable: 1." in found["held fault"] and "timer" not in found["held fault"]
