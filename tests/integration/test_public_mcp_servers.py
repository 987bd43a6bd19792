"""Jobs on the protocol's own filesystem, memory and everything servers. npm installs them on the first run."""

import os
import subprocess
from base64 import b64decode
from pathlib import Path

import httpx2
import pytest
from typer.testing import CliRunner

from tests.support.gateway import Mcp, calls_key
from tests.support.scripted_llm import calls
from twogear import Agent
from twogear.cli.main import app

VERSION = "2026.8.31"
READ = {"risk": "low", "effect": "read"}


@pytest.fixture(scope="module")
def commands():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "twogear-tests" / f"mcp-servers-{VERSION}"
    names = ("filesystem", "memory", "everything")
    if not (folder / "installed").exists():
        packages = [f"@modelcontextprotocol/server-{name}@{VERSION}" for name in names]
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *options, *packages], check=True)
        (folder / "installed").touch()
    return {name: str(folder / "node_modules" / ".bin" / f"mcp-server-{name}") for name in names}


@pytest.fixture(scope="module")
def desk(module_world, commands):
    world, files = module_world, module_world.folder / "files"
    files.mkdir()
    servers = {
        "files": {"command": [commands["filesystem"], str(files)], "prefix": "fs_"},
        "memory": {"command": [commands["memory"]], "env": {"MEMORY_FILE_PATH": str(files / "graph.jsonl")}},
        "everything": {"command": [commands["everything"]]},
    }
    tools = {
        "fs_write_file": {"effect": "idempotent"},
        "fs_edit_file": {"harmless_errors": ["^Could not find exact match"]},
        "fs_move_file": {},
        "fs_read_text_file": READ,
        "fs_read_media_file": READ,
        "create_entities": {},
        "open_nodes": READ | {"trusted": ["entities.*.name"]},
        "get-tiny-image": READ,
        "get-structured-content": READ,
        "trigger-long-running-operation": READ | {"timeout": 4},
    }
    world.start(mcp=servers, functions=tools, workspace=True)
    return world


def run(world, *steps):
    job = world.new_tenant(*(calls(step) for step in steps)).run("Work")
    return job, [record.content.get("result") or record.content for record in world.records(job, "result")]


def test_files_are_written_edited_and_read_and_only_a_listed_error_is_harmless(desk):
    path = str(desk.folder / "files" / "note.txt")
    job, results = run(
        desk,
        ("fs_write_file", {"path": path, "content": "Größe 1"}),
        ("fs_edit_file", {"path": path, "edits": [{"oldText": "absent", "newText": "x"}]}),
        ("fs_edit_file", {"path": path, "edits": [{"oldText": "1", "newText": "2"}]}),
        ("fs_read_text_file", {"path": path}),
        ("fs_move_file", {"source": f"{path}.absent", "destination": f"{path}.moved"}),
    )
    assert "exact match" in results[1]["error"]
    assert results[3] == {"content": "Größe 2"}
    assert [item.kind for item in job.pending] == ["unknown_outcome"]


def test_an_image_is_stored_and_named_and_the_planner_reads_no_base64(desk):
    picture = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    (path := desk.folder / "files" / "chart.png").write_bytes(picture)
    job, (tiny, media) = run(desk, ("get-tiny-image", {}), ("fs_read_media_file", {"path": str(path)}))
    before, image, after = tiny
    key = {"Authorization": f"Bearer {desk.client.keys_create('reader', only='read')}"}

    def stored(file):
        return httpx2.get(
            f"{desk.stack.url}/api/jobs/{job.id}/files/{file['path']}", headers=key, timeout=60
        ).content

    assert isinstance(before, str) and isinstance(after, str)
    assert stored(image).startswith(b"\x89PNG")
    assert list(media) == ["content"] and stored(media["content"][0]) == picture
    assert media["content"][0]["path"] in job.output and "iVBOR" not in job.output


def test_an_outside_agent_gets_a_tools_image_and_the_error_of_its_write(desk):
    picture = b"\x89PNG\r\n\x1a\n" + bytes(range(200))
    (path := desk.folder / "files" / "shot.png").write_bytes(picture)
    mcp = Mcp(f"{desk.stack.url}/mcp/{desk.name}", calls_key(desk))
    read = mcp.post("tools/call", {"name": "fs_read_media_file", "arguments": {"path": str(path)}})
    _, image = read.json()["result"]["content"]
    moved = mcp.call("fs_move_file", {"source": f"{path}.absent", "destination": f"{path}.moved"})

    assert (image["type"], image["mimeType"], b64decode(image["data"])) == ("image", "image/png", picture)
    assert (moved.status, "ENOENT" in moved.value["message"]) == ("waiting", True)


def test_a_graph_is_kept_and_a_wildcard_trusts_its_names(desk):
    entity = {"name": "Zoë", "entityType": "person", "observations": ["Likes tea"]}
    job, (_, opened) = run(
        desk, ("create_entities", {"entities": [entity]}), ("open_nodes", {"names": ["Zoë"]})
    )
    assert opened == {"entities": [entity], "relations": []}
    assert desk.records(job, "result")[1].content["trusted"] == {"entities.*.name": ["Zoë"]}


def test_a_call_that_reports_progress_outlasts_its_time_out(desk):
    _, (weather, long) = run(
        desk,
        ("get-structured-content", {"location": "Chicago"}),
        ("trigger-long-running-operation", {"duration": 5, "steps": 25}),
    )
    assert set(weather) == {"temperature", "conditions", "humidity"}
    assert "completed" in long


def test_init_takes_the_servers_word_on_reads_only_when_told_to(commands, tmp_path):
    words = [
        "init",
        str(tmp_path / "gate"),
        "--mcp",
        f"{commands['filesystem']} {tmp_path}",
        "--trust-read-only",
    ]
    CliRunner().invoke(app, words, catch_exceptions=False)
    tools = Agent.load(tmp_path / "gate").spec.tools
    assert (tools["read_text_file"].effect, tools["read_text_file"].needs_approval) == ("read", False)
    assert tools["edit_file"].needs_approval and tools["create_directory"].needs_approval
    assert ".env" in (tmp_path / "gate" / ".gitignore").read_text().split()
