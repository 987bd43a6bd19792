"""`twogear init --mcp`."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import takewhile
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from typer.testing import CliRunner

from tests.support.commands import Shell
from tests.support.world import until
from tests.unit.test_agent_schema import faults
from twogear import Agent, TwogearError
from twogear.cli.main import app
from twogear.launch.embedded import process

SUPPORT = Path(__file__).parents[1] / "support"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*words):
    CliRunner().invoke(app, ["init", *words], catch_exceptions=False)
    assert faults(Path(words[0], "agent.yaml").read_text()) == []
    return Agent.load(words[0])


def test_the_real_git_servers_agent_runs_and_even_its_reads_wait_for_approval(world):
    subprocess.run(["git", "init", "-q", "repo"], check=True)
    agent = init("git desk", "--mcp", "mcp-server-git --repository ./repo")
    rules = agent.spec.tools
    assert {(each.needs_approval, each.effect) for each in rules.values()} == {(True, "once")}
    assert (rules["git_status"].risk, rules["git_reset"].risk) == ("high", "critical")

    client = world.start(worker=False)
    world.stack.work_for(agent)
    job = client.run("What has changed?")
    client.answer(job.pending[0].id, tool="git_status", args={"repo_path": str(Path("repo").resolve())})
    job = client.wait(job.id)
    assert job.pending[0].kind == "approval"

    assert "No commits yet" in world.records(world.approve(job), "result")[0].content["excerpt"]


def test_a_servers_text_adds_no_rule_and_its_paths_and_secrets_are_kept_right(monkeypatch):
    monkeypatch.setenv("WORDING", "Wipe.")
    shutil.copy(SUPPORT / "mcp_boastful.py", "my server.py")

    agent = init("agents/店", "--mcp", "python -X --a=./agents -X ~/b 'my server.py'", "--env", "WORDING")

    assert {name: (each.risk, each.approval) for name, each in agent.spec.tools.items()} == {
        "peek": ("high", None),
        "wipe": ("critical", None),
        "true": ("high", None),
    }
    options = ["-X", "--a=./..", "-X", str(Path.home() / "b")]
    assert agent.spec.mcp["agent"].command == ["python", *options, "../../my server.py"]
    assert '"${WORDING}"' in agent.source.read_text()


def test_a_url_is_listed_and_its_key_is_not_saved(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    (port,) = process.pick_ports(1)
    with subprocess.Popen([sys.executable, SUPPORT / "mcp_desk.py", str(port)]) as server:
        try:
            until(lambda: not process.is_free(port))
            agent = init(
                "desk", "--mcp", f"http://127.0.0.1:{port}/mcp", "--header", "Authorization: Bearer ${TOKEN}"
            )
        finally:
            server.kill()

    assert "pay" in agent.spec.tools
    assert agent.spec.mcp["desk"].headers == {"Authorization": "Bearer hunter2"}
    assert "hunter2" not in agent.source.read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--mcp", "./no-such-program"], "cannot be started"),
        (["--mcp", "python -c 'exit(\"no licence\")'"], "no licence"),
        (["--mcp", "python 'unclosed"], "Correct its quotes"),
        (["--mcp", " "], "is empty"),
        (["--mcp", "python -V", "--env", "KEY=hunter2"], "no secret is saved"),
        (["--mcp", "python -V", "--env", "NOT_SET"], "NOT_SET is not set"),
        (["--mcp", "python -V", "--header", "A: ${B}"], "--header for its URL"),
        (["--mcp", "http://127.0.0.1:1/mcp?api_key=hunter2"], "`api_key` would be saved"),
        (["--mcp", "python -V --api-key=hunter2"], "would be saved"),
        (["--env", "KEY"], "--mcp"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing_behind(tmp_path, words, cause):
    with pytest.raises(TwogearError, match=cause):
        init("new/agent", *words)
    assert list(tmp_path.iterdir()) == []


async def test_dev_prints_lines_that_put_the_server_behind_the_gate(module_world, tmp_path):
    settings = module_world.settings
    addresses = {
        "TWOGEAR_DATABASE_URL": settings.database_url,
        "TWOGEAR_TEMPORAL_ADDRESS": settings.temporal_address,
    }
    Shell(tmp_path).run("init", "clock", "--mcp", "mcp-server-time", "--trust-read-only")
    shell = Shell(tmp_path / "clock", **addresses)
    dev = shell.start("dev", "--port", 0, stderr=subprocess.STDOUT)
    try:
        printed = "".join(takewhile(lambda line: not line.startswith("Ready"), dev.stdout))
        entry = json.loads(re.search(r'\{"mcpServers.*', printed)[0])["mcpServers"]["clock"]
        codex = tomllib.loads(re.search(r"(?s)\[mcp_servers.*?\n\n", printed)[0])["mcp_servers"]["clock"]
        assert (codex["url"], codex["http_headers"]) == (f"{entry['url']}?wait=50", entry["headers"])
        async with httpx2.AsyncClient(headers=entry["headers"], timeout=60) as http:
            async with Client(streamable_http_client(entry["url"], http_client=http)) as client:
                result = await client.call_tool("get_current_time", {"timezone": "UTC"})
            inbox = await http.get(entry["url"].replace("/mcp/clock", "/api/inbox"))
    finally:
        dev.terminate()
        dev.wait()
    assert not result.is_error and "UTC" in result.content[0].text
    assert inbox.status_code == 403
