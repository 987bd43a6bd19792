"""The workspace's tools, in plain jobs."""

import asyncio
import json

import pytest

import twogear
from tests.support.scripted_llm import answer, calls
from twogear.engine.errors import ConfigError, InvalidRequest, NotFound, TooLarge
from twogear.engine.limits import MAX_FILE_BYTES, confined
from twogear.store.database import Database
from twogear.store.workspace import Workspaces


def write(path, content="Hello"):
    return calls(("write_file", {"path": path, "content": content}))


@pytest.mark.parametrize(
    "path",
    [
        "../a",
        "a/../../b",
        "a/..",
        "/etc/a",
        "~/a",
        "C:/a",
        "./C:a",
        "a\\b",
        ".. /a",
        "",
        ".",
        "a/",
        "a\0",
        "é" * 128,
    ],
)
def test_a_path_that_leaves_the_workspace_or_names_no_file_is_refused(path):
    with pytest.raises(InvalidRequest):
        confined(path)


def test_the_agent_file_has_the_last_word_on_the_workspaces_tools():
    def read_file(name: str) -> str:
        return name

    rules = twogear.Agent("a", workspace=True, tools={"write_file": {"risk": "high"}}).spec.tools

    assert {name: (each.risk, each.effect) for name, each in rules.items()} == {
        "write_file": ("high", "idempotent"),
        "read_file": ("low", "read"),
        "list_files": ("low", "read"),
    }
    with pytest.raises(ConfigError, match="set `workspace: true`"):
        twogear.Agent("a", tools={"write_file": {}})
    with pytest.raises(ConfigError, match="offered twice, by `workspace: true`"):
        twogear.Agent("a", workspace=True, tools=[read_file])


def test_a_jobs_files_are_its_own_outlive_its_worker_and_go_with_its_content(world, monkeypatch):
    options = {
        "workspace": True,
        "policy": {"rules": [{"if": "tool == 'read_file'", "then": "escalate_human"}]},
    }
    moves = (write("./notes//a.txt", "Héllo\0"), write("../b"), write("notes"), calls(("list_files", {})))
    job = world.start(*moves, calls(("read_file", {"path": "notes/a.txt"})), **options).run("Go")
    client = world.start(**options)

    assert world.approve(job).output == "Héllo\0"
    _, outside, clash, listed, _ = world.llm.requests[-1].results
    assert ("not inside the workspace" in outside, "clashes" in clash) == (True, True)
    assert json.loads(listed) == [{"path": "notes/a.txt", "bytes": 7}]
    world.llm.script = lambda seen: answer(seen.results[0]) if seen.results else calls(("list_files", {}))
    assert client.run("Another job").output == "[]"

    async def use_directly():
        async with Database(world.settings.database_url) as database:
            files, everything = Workspaces(database), bytes(range(256))
            await files.put("default", job.id, "b.bin", everything)
            assert await files.get("default", job.id, "b.bin") == everything
            with pytest.raises(NotFound):
                await files.get("other", job.id, "b.bin")
            with pytest.raises(TooLarge, match="5 MiB"):
                await files.put("default", job.id, "c", bytes(MAX_FILE_BYTES + 1))
            monkeypatch.setattr("twogear.engine.limits.MAX_WORKSPACE_BYTES", 300)
            await files.put("default", job.id, "b.bin", everything[::-1])
            with pytest.raises(TooLarge, match="full"):
                await files.put("default", job.id, "c", everything)

    asyncio.run(use_directly())
    client.audit_erase(job.id)
    assert (world.sql("SELECT * FROM workspace_files"), client.audit_verify().ok) == ([], True)
