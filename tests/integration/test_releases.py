"""What users stored with a release opens, whole, with this code. Workflow histories are in test_histories.py.

The folders in fixtures/releases are never rewritten. For a new release, copy the last one's `agent` into a new
folder, and fill it with `RECORD_RELEASE=VERSION pytest tests/integration/test_releases.py`. The agent's examples
are model-labelled.
"""

import json
import os
import shutil
from pathlib import Path

import openai
import pytest

import twogear
from tests.support import snapshots
from tests.support.commands import Shell
from tests.support.desk import ROWS, TOOLS
from tests.support.scripted_llm import answer, ask, calls
from tests.support.world import KEY, in_turn, refund, until
from twogear.launch.stack import LocalStack
from twogear.learning.train.bundles import train
from twogear.schemas.api import to_json
from twogear.settings import read_settings
from twogear.system1.bundle import Bundle
from twogear.system1.data import training_set
from twogear.system1.data.examples import Example
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import load_encoder

FOLDER = Path(__file__).parents[1] / "fixtures" / "releases"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/database.zip"))
CACHE = read_settings().cache
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

PLANS = {
    "approval": [refund(700, "A-7")],
    "question": [ask("Which order?")],
    "playbook": [calls(("refund_order", {"order_id": "A-8"}))],
    "unknown": [refund(5, "A-500")],
    "blocked": [refund(90_000)],
    "write": [calls(("write_file", {"path": "note.txt", "content": "Kept for later."}))],
    "read": [calls(("read_file", {"path": "note.txt"}))],
    "erased": [answer("Forget this.")],
}


def plan(seen):
    goal = [item["content"] for item in seen.items if item.get("role") == "user"][-1]
    return in_turn(*PLANS[goal.split()[0]])(seen)


def start(world, release, monkeypatch):
    monkeypatch.setenv("KEPT_LLM_URL", world.llm.url)
    monkeypatch.setenv("KEPT_LEDGER", str(world.folder / "ledger"))
    world.llm.script = plan
    world.own_namespace()
    world.stack = LocalStack(world.settings, KEY)
    world._running.callback(world.stack.close)
    world.stack.serve(agent=twogear.Agent.load(release / "agent"))
    world.client = world.client_with(KEY)
    return world.client, openai.OpenAI(base_url=f"{world.stack.url}/v1", api_key=KEY).responses


def shown(client):
    return json.loads(to_json({job.id: client.show(job.id) for job in client.jobs()}))


def holds(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.skipif(not os.environ.get("RECORD_RELEASE"), reason="only for a new release")
def test_record(world, monkeypatch):
    release = FOLDER / os.environ["RECORD_RELEASE"]
    client, responses = start(world, release, monkeypatch)
    plain = (f"not-a-secret-{number}" for number in range(9))
    monkeypatch.setattr("twogear.store.keys.new_key", lambda: next(plain))
    keys = {name: client.keys_create(name, roles=["finance"]) for name in ("treasurer", "starter", "revoked")}
    client.keys_revoke("revoked")
    starter, treasurer = (world.client_with(keys[name]) for name in ("starter", "treasurer"))
    assert starter.run("Where is order A-1042?", id="routed").completed_by == "code"
    for name in ("approval", "question", "playbook", "unknown", "blocked", "erased"):
        starter.run(name, id=name)
    treasurer.approve(client.show("unknown").pending[0].id)
    assert client.wait("unknown").pending[0].kind == "unknown_outcome"
    starter.run(playbook="book_all", inputs={"seats": ["1A", "1B", "1C"]}, id="family", detach=True)
    until(lambda: [job.held for job in client.jobs() if job.parent] == ["event"] * 3)
    client.send("family.1", "paid", {"cents": 1})
    client.wait("family.1", until="ended")
    assert starter.call("get_order", {"order_id": "A-1"}, id="outside", session="kept").status == "ok"
    admin = world.person("admin", "admin", "reviewer")
    admin.audit_erase("erased")
    admin.label("routed", "get_order")
    response = responses.with_raw_response.create(
        model="scripted", input="write", extra_headers={"Authorization": f"Bearer {keys['starter']}"}
    ).parse()
    with (release / "export.jsonl").open("wb") as out:
        admin.audit_export(out)
    expected = {"keys": keys, "jobs": shown(client), "response": response.id, "text": response.output_text}
    (release / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    world.stop()
    snapshots.save(world.settings.database_url, release / "database.zip")

    taught = training_set.TrainingSet(tools_from(TOOLS, "tools"), [Example(**row) for row in ROWS])
    train(taught, release / "bundle", CACHE)
    (world.folder / "q.json").write_text(json.dumps({"type": "noul", "instructions": "Is it about stock?"}))
    labelled = [{"text": row["text"], "label": row["tool"] == "check_stock"} for row in ROWS]
    (world.folder / "q.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    Shell(world.folder).run(
        "train", "--question", "q.json", "--examples", "q.jsonl", "--out", release / "question"
    )
    shutil.rmtree(release / "bundle" / "encoder")
    for name in ("model.onnx", "tokenizer.json"):
        (release / "question" / name).unlink()


def with_encoder(kept, scratch, place):
    """The default encoder is too large to keep among the fixtures."""
    folder, encoder = Path(shutil.copytree(kept, scratch / kept.name)), load_encoder(None, CACHE)
    (folder / place).mkdir(exist_ok=True)
    for file in (encoder.graph, encoder.tokenizer):
        shutil.copy(file, folder / place / file.name.replace("_quantized", ""))
    return folder


@each_release
def test_its_database_migrates_and_its_jobs_go_on(world, release, monkeypatch):
    expected = json.loads((release / "expected.json").read_text())
    released = snapshots.restore(release / "database.zip", world.settings.database_url)
    assert released.items() <= snapshots.migration_digests().items(), "a released migration was changed"
    client, responses = start(world, release, monkeypatch)

    assert holds(shown(client), expected["jobs"]) and client.audit_verify().ok
    replayed = client.replay()
    assert (replayed.changed, replayed.skipped, replayed.decisions > 10) == ([], {"erased_jobs": 1}, True)
    labels = client.labels()
    # The worker may by now have made labels of the planner's calls too.
    by_people = [row for row in labels.examples + labels.regression if not row.get("by_planner")]
    assert [row["tool"] for row in by_people] == ["get_order"]
    with pytest.raises(twogear.TwogearError, match="revoked"):
        world.client_with(expected["keys"]["revoked"]).jobs()

    treasurer = world.client_with(expected["keys"]["treasurer"])
    items = {item.job: item.id for item in client.inbox()}
    treasurer.approve(items["approval"])
    treasurer.approve(items["playbook"])
    treasurer.answer(items["question"], "A-1")
    (before,) = expected["jobs"]["unknown"]["pending"]
    treasurer.resolve(items["unknown"], "retry")
    (after,) = client.wait("unknown").pending
    assert (after.kind, after.idempotency_key) == ("unknown_outcome", before["idempotency_key"])
    treasurer.resolve(after.id, "done")
    assert {(job.status, job.error) for job in map(client.wait, items)} == {("completed", None)}
    for job in map(client.show, ("approval", "playbook", "unknown")):
        # What was shown or approved before the upgrade is what ran, and nobody was asked again.
        asked = [
            each.data["digest"] for each in world.records(job, "asked") if each.data["kind"] == "approval"
        ]
        assert asked == [world.records(job, "claimed")[-1].data["digest"]]
    assert sorted((world.folder / "ledger").read_text().splitlines()) == ["A-7 700", "A-8 1900"]

    assert responses.retrieve(expected["response"]).output_text == expected["text"]
    later = responses.create(model="scripted", input="read", previous_response_id=expected["response"])
    assert "Kept for later." in later.output_text and client.audit_verify().ok


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_its_children_wait_on_and_its_outside_calls_are_known(world, release, monkeypatch):
    snapshots.restore(release / "database.zip", world.settings.database_url)
    client, _ = start(world, release, monkeypatch)
    before = len(client.jobs())
    client.send("family.2", "paid", {"cents": 2})
    client.cancel("family.3")
    starter = world.client_with(json.loads((release / "expected.json").read_text())["keys"]["starter"])
    again = starter.call("get_order", {"order_id": "A-1"}, id="outside", session="kept")

    results = [each["result"] for each in client.wait("family", until="ended").result]
    assert results == [{"cents": 1}, {"cents": 2}, None]
    assert [each.tool for each in client.show("family.3").undone] == ["reserve"]
    assert (again.status, len(client.jobs()), client.audit_verify().ok) == ("ok", before, True)


@each_release
def test_its_export_verifies(release, tmp_path):
    verified = Shell(tmp_path).json("audit", "verify", "--file", release / "export.jsonl")
    jobs = json.loads((release / "expected.json").read_text())["jobs"]
    assert (verified["ok"], verified["jobs"]) == (True, len(jobs))


@each_release
@pytest.mark.parametrize("later_recipe", [False, True])
def test_its_bundle_routes_also_once_the_recipe_has_changed(release, tmp_path, monkeypatch, later_recipe):
    folder = with_encoder(release / "bundle", tmp_path, "encoder")
    if later_recipe:
        monkeypatch.setattr(training_set, "RECIPE", (*training_set.RECIPE, 1))

    bundle, decision = Bundle.load(folder), twogear.System1.load(folder).decide("Are you open on Wednesday?")
    assert (bundle.stale, decision.decision, decision.tool) == (None, "route", "opening_hours")
    assert decision.model_version == bundle.training_set.version(bundle.encoder)


@each_release
def test_its_trained_question_answers(release, tmp_path):
    rows = [
        {"text": "Any teapots left in stock?", "label": True},
        {"text": "Are you open late?", "label": False},
    ]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder = with_encoder(release / "question", tmp_path, ".")
    assert Shell(tmp_path).json("eval", "new.jsonl", "--model", folder)["accuracy"] == 1
