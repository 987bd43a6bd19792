"""The commands, as processes, with the services that they start themselves."""

import json
import os
import pty
import socket
import sqlite3
import stat
import subprocess
import sys

import pytest

from tests.support.commands import Shell
from tests.support.world import EXAMPLES, sql
from twogear.launch.embedded import Services
from twogear.settings import Settings

SHOP = ("--agent", EXAMPLES / "shop")


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    left = shell.servers()
    if left:
        Services(Settings(home=shell.home)).start().stop()  # The last one out stops them.
    assert not left


def refunds(shell):
    with sqlite3.connect(shell.folder / "shop.db") as shop:
        return shop.execute("SELECT count(*) FROM refunds WHERE order_id = 'A-1042'").fetchone()[0]


def test_a_refund_waits_through_a_full_stop_and_is_paid_once(shell):
    out, err = shell.run("run", "Where is order A-1042?", *SHOP)
    assert out == "Order A-1042 is delivered.\n"
    assert "System 1" in err and "% sure" in err and "0 LLM tokens" in err

    job = shell.json("run", "Refund order A-1042", "--id", "ticket-881", *SHOP, code=3)
    (item,) = job["pending"]
    assert (item["kind"], item["tool"], item["args"]) == ("approval", "refund", {"order_id": "A-1042"})
    assert (shell.servers(), refunds(shell)) == ([], 0)

    assert shell.json("approve", item["id"])["status"] == "completed"
    assert "already decided" in shell.run("approve", item["id"], code=1)[1]
    assert refunds(shell) == 1
    assert "Refunded" in shell.run("show", "ticket-881")[0]
    assert "2 jobs" in shell.run("audit", "verify")[0]

    with Services(Settings(home=shell.home), temporal=False) as services:
        altered = """UPDATE audit SET data = data || '{"by": "someone else"}' WHERE kind = 'answered' RETURNING seq"""
        ((seq,),) = sql(services.database_url, altered)
    assert f"job ticket-881, record {seq}" in shell.run("audit", "verify", code=1)[0]


def test_dev_comes_back_after_a_kill_and_leaves_nothing_behind(shell):
    with shell.background("dev", "--port", 0, *SHOP) as (dev, ready):
        connection = shell.home / "connection.json"
        assert stat.S_IMODE(connection.stat().st_mode) == 0o600
        assert json.loads(connection.read_text())["url"] == ready["url"]
        assert "already running" in shell.run("dev", "--port", 0, *SHOP, code=2)[1]
        job = shell.json("run", "Refund order A-1042", code=3)
        dev.kill()
        dev.wait()
        assert shell.servers()

    with shell.background("dev", "--port", 0, *SHOP):
        assert [item["job"] for item in shell.json("inbox")] == [job["id"]]
        assert shell.json("approve", job["pending"][0]["id"])["pending"] == []
        shell.wait_for(job["id"], "completed")
        odd = shell.json("run", "Write me a poem\x1b[2J", code=3)
        assert "\x1b" not in shell.run("inbox")[0] + shell.run("jobs")[0] + shell.run("show", odd["id"])[0]
        assert shell.json("answer", odd["pending"][0]["id"], "No.")["output"] == "No."
    assert (refunds(shell), connection.exists()) == (1, False)


def test_with_no_stack_up_resume_sees_the_released_job_through(shell):
    shell.run("init", ".")
    shell.run("halt")
    job = shell.json("run", "Where is order A-1042?", code=3)
    shell.run("resume")

    assert (job["held"], shell.json("show", job["id"])["status"]) == ("halted", "completed")
    assert "shell variable" in shell.run("show", "", code=2)[1]


def test_two_commands_started_together_share_one_stack(shell):
    shell.run("init", ".")
    runs = [shell.start("run", "Where is order A-1042?", "--json") for _ in range(2)]

    jobs = [json.loads(run.communicate()[0]) for run in runs]
    assert [job["status"] for job in jobs] == ["completed"] * 2
    assert {job["id"] for job in shell.json("jobs")} == {job["id"] for job in jobs}


def test_on_a_terminal_run_asks_instead_of_waiting(shell):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    run = shell.start("run", "Refund order A-1042", *SHOP, stdin=terminal, stderr=terminal)

    assert "Refunded" in run.communicate()[0]
    assert (run.returncode, refunds(shell)) == (0, 1)


def test_the_git_example_reads_on_the_fast_path_and_commits_after_approval(shell):
    repository = shell.folder / "a repository"

    def git(*words):
        return subprocess.check_output(["git", "-C", repository, *words], text=True)

    repository.mkdir()
    git("init", "-q")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.com")
    git("commit", "-q", "--allow-empty", "-m", "The first commit")
    (repository / "notes.txt").write_text("notes")
    git("add", ".")
    context = ("--context", f"repo={repository}")

    with shell.background("dev", "--port", 0, "--agent", EXAMPLES / "git"):
        log = shell.json("run", "Show the recent commits", *context)
        assert "The first commit" in log["output"]
        assert log["usage"]["decided_by"]["system1"] == log["usage"]["steps"] == 1
        assert "Asia/Tokyo" in shell.json("run", "What time is it in Asia/Tokyo?")["output"]

        job = shell.json("run", 'Commit the staged changes with message "Add notes"', *context, code=3)
        assert "Add notes" not in git("log")
        shell.run("approve", job["pending"][0]["id"])
        shell.wait_for(job["id"], "completed")
    assert git("log", "--format=%s").splitlines() == ["Add notes", "The first commit"]


def test_the_same_code_runs_in_parts_on_existing_services(world, tmp_path):
    world.unmigrate()
    settings = world.settings
    owner = Shell(
        tmp_path,
        TWOGEAR_DATABASE_URL=settings.database_url,
        TWOGEAR_TEMPORAL_ADDRESS=settings.temporal_address,
    )
    assert "twogear migrate" in owner.run("serve", "--port", 0, code=2)[1]
    assert owner.json("migrate")["applied"]
    assert owner.json("migrate")["applied"] == []
    world.sql(f"CREATE ROLE {world.name} LOGIN PASSWORD 'secret' IN ROLE twogear_app")
    as_member = f"postgresql://{world.name}:secret@{settings.database_url.rpartition('@')[2]}"
    servers = Shell(tmp_path, **owner.environment | {"TWOGEAR_DATABASE_URL": as_member})
    key = servers.json("keys", "create", "ci")["api_key"]

    with servers.background("serve", "--port", 0) as (_, api), servers.background("worker", *SHOP):
        user = Shell(tmp_path, TWOGEAR_URL=api["url"], TWOGEAR_API_KEY=key)
        assert user.json("run", "Where is order A-1042?")["status"] == "completed"
        stranger = Shell(tmp_path, TWOGEAR_URL=api["url"], TWOGEAR_API_KEY="wrong")
        assert "unknown or revoked" in stranger.run("jobs", code=2)[1]

    missing = Shell(tmp_path, **owner.environment | {"TWOGEAR_TEMPORAL_NAMESPACE": "elsewhere"})
    assert "no namespace 'elsewhere'" in missing.run("serve", "--port", 0, code=2)[1]


def test_a_wrong_agent_file_gets_one_message_before_anything_starts(shell):
    (shell.folder / "agent.yaml").write_text("name: shop\nbudget:\n  stesp: 3\n")
    out, err = shell.run("run", "Go", "--json", code=2)

    assert (out, len(err.splitlines())) == ("", 1)
    assert "agent.yaml:3" in err and "steps" in err
    assert not shell.home.exists()


def test_an_unreachable_service_or_a_missing_model_gets_one_message(world, tmp_path):
    (tmp_path / "agent.yaml").write_text(f"name: {world.name}\n")
    working = {
        "TWOGEAR_DATABASE_URL": world.settings.database_url,
        "TWOGEAR_TEMPORAL_ADDRESS": world.settings.temporal_address,
    }
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        for name, value in {
            "TWOGEAR_URL": f"http://{nowhere}",
            "TWOGEAR_DATABASE_URL": f"postgresql://me:hunter2@{nowhere}/db",
            "TWOGEAR_TEMPORAL_ADDRESS": nowhere,
        }.items():
            (message,) = Shell(tmp_path, **working | {name: value}).run("run", "Go", code=2)[1].splitlines()
            assert name in message and nowhere in message and "hunter2" not in message

    (tmp_path / "empty").mkdir()
    (tmp_path / "agent.yaml").write_text(f"name: {world.name}\nsystem1: {{encoder: ./empty}}\n")
    (message,) = Shell(tmp_path, **working).run("run", "Go", code=2)[1].splitlines()
    assert "empty" in message


def test_help_loads_no_heavy_library():
    probe = "import sys, twogear.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())

    assert "typer" in loaded
    assert not loaded & {"pydantic", "temporalio", "fastapi", "numpy", "httpx2", "asyncpg"}
