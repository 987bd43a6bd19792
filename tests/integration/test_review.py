"""Feedback, review and labels."""

import json
import os
import pty
import termios

import httpx2
import pytest

from tests.support.card_desk import KITCHEN, REQUESTS, TRUTH, Desk, examples
from tests.support.commands import Shell
from tests.support.scripted_llm import answer, calls
from tests.support.world import KEY, refund, until, with_system1
from twogear.engine.errors import Conflict, Forbidden, InvalidRequest, NotFound
from twogear.system1.data.examples import read_examples


@pytest.fixture
def desk(world):
    return Desk(world)


def shell_for(world):
    return Shell(world.folder, TWOGEAR_URL=world.stack.url, TWOGEAR_API_KEY=KEY)


def test_feedback_comes_from_the_audit_and_an_approval_is_no_label(world):
    rules = [{"if": "tool == 'refund' && args.cents > 5000", "then": "block"}]
    moves = (
        calls(("get_order", {"order_id": "A-404"})),
        refund("lots"),
        refund(9000),
        refund(100),
        refund(200),
    )
    client = world.start(*moves, answer("Done."), system1={}, policy={"rules": rules})
    job = world.approve(client.run("Sort my order out"), args={"cents": 50})
    client.reject(job.pending[0].id)
    client.wait(job.id)

    found = client.learning()
    signals = ("tool_failure", "schema_violation", "policy_block", "correction", "override")
    assert found.feedback == dict.fromkeys(signals, 1) | {"latency_overshoot": 0}
    assert found.labels == 0


def test_a_missed_latency_budget_is_feedback(world):
    options = with_system1()
    options["system1"]["latency_budget_ms"] = 0.001
    client = world.start(**options)
    client.run("Where is order A-1042?")
    assert client.learning().feedback["latency_overshoot"] == 1


def test_review_offers_checks_then_unsure_decisions_and_two_reviewers_different_ones(world, desk):
    client = desk.start(examples=examples(REQUESTS[:60]), sample=0)
    rita = world.person("rita", "reviewer")
    desk.run([*REQUESTS[:9], KITCHEN[0], KITCHEN[0].upper()])

    offered = client.review(sample=2)
    assert [item.why for item in offered] == ["sample", "sample", "unsure"]
    assert (offered[2].suggested, offered[2].suggested_by) == (None, "system2")
    assert client.review(sample=2) == offered
    hers = rita.review(sample=2)
    assert len(hers) == 2 and not {item.id for item in hers} & {item.id for item in offered}

    client.label(offered[0].id, offered[0].suggested)
    until(lambda: client.learning().champion.live_error)
    assert client.learning().champion.live_error.model_dump() == {"labelled": 1, "wrong": 0, "at_most": 0.95}
    with pytest.raises(Conflict, match=f"already labelled this decision as {offered[0].suggested}"):
        rita.label(offered[0].id, None)
    assert rita.label(offered[0].id, None, replace=True).labelled_by == "rita"
    with pytest.raises(httpx2.HTTPStatusError, match="409"):
        desk.post("/labels", id=offered[0].id, tool="card_arrival", replace=True, was=offered[0].suggested)


def test_with_no_planner_the_sample_goes_to_review_and_an_alert_follows_its_labels(world, desk):
    client = desk.start(examples=examples(REQUESTS[:60]), sample=1, has_planner=False)
    stranger, (card, rate) = world.person("sam", tenant="other"), REQUESTS[:2]
    assert {job.completed_by for job in desk.run([card] * 3)} == {"code"}
    items = client.review(useful=0)
    assert [client.label(item.id, None).held_out for item in items] == [True] * 3

    until(lambda: client.learning().champion.shadowed_tools == ["card_arrival"])
    assert [alert.kind for alert in client.learning().alerts] == ["error_bound"]
    until(lambda: client.run(card).pending)
    assert (client.run(rate).completed_by, stranger.run(card).completed_by) == ("code", "code")

    listed = httpx2.get(
        f"{world.stack.url}/api/labels/list?limit=2", headers={"authorization": f"Bearer {KEY}"}, timeout=60
    ).json()
    assert [(label["goal"], label["tool"]) for label in listed["labels"]] == [(card, None)] * 2 and listed[
        "next"
    ]
    client.label(listed["labels"][0]["id"], "card_arrival")
    assert (client.learning().alerts, client.run(card).completed_by) == ([], "code")


def test_a_call_of_system1s_that_a_person_rejects_is_disputed(world):
    options = with_system1()
    options["rules"]["get_order"]["approval"] = {}
    client = world.start(**options)
    client.reject(client.run("Where is order A-1042?").pending[0].id)
    (item,) = client.review(sample=0)
    assert (item.why, item.signals, item.suggested) == ("disputed", ["override"], "get_order")


def test_labels_need_the_role_stay_in_their_tenant_and_go_with_their_jobs_content(world, desk):
    client = desk.start(examples=examples(REQUESTS[:60]), sample=0)
    rita, nobody = world.person("rita", "reviewer"), world.person("ned")
    stranger = world.person("sam", "admin", tenant="other")
    job = client.run(REQUESTS[0], id="t:1")
    (item,) = rita.review()

    for refused in (nobody.review, nobody.labels, lambda: nobody.label(item.id, None)):
        with pytest.raises(Forbidden, match="reviewer"):
            refused()
    for refused in (rita.retrain, rita.promote, rita.rollback, lambda: rita.learning(check=True)):
        with pytest.raises(Forbidden, match="admin"):
            refused()
    with pytest.raises(InvalidRequest, match="one of: card_arrival"):
        rita.label(item.id, "card_arival")
    with pytest.raises(InvalidRequest, match="do not fit"):
        rita.label(item.id, "card_arrival", args={"colour": "red"})
    with pytest.raises(NotFound, match="chose no tool"):
        rita.label("t:1:0", None)
    with pytest.raises(Conflict, match="no challenger"):
        client.promote()

    assert rita.label(job.id, "card_arrival").id == item.id
    (entry,) = desk.register("labelled")
    assert (entry["by"], entry["job"], entry["tool"]) == ("rita", "t:1", "card_arrival")
    with pytest.raises(NotFound):
        stranger.label(item.id, None)
    theirs, exported = stranger.learning(), stranger.labels()
    assert (stranger.review(), theirs.labels, theirs.champion.live_error) == ([], 0, None)
    assert exported.examples + exported.regression == []

    client.audit_erase(job.id)
    assert (
        world.sql("SELECT job FROM labels UNION SELECT job FROM samples UNION SELECT NULL FROM predictions")
        == []
    )
    assert rita.review() == []
    with pytest.raises(Conflict, match="erased"):
        rita.label(item.id, None)
    assert client.audit_verify().ok


def test_labels_are_given_by_keyboard_or_flags_and_export_for_train_and_eval(world, desk):
    client = desk.start(sample=0)
    shell = shell_for(world)
    jobs = desk.run(REQUESTS[:12])
    offered = client.review(useful=3)

    keyboard, terminal = pty.openpty()
    process = shell.start("review", "--useful", 3, stdin=terminal, stderr=terminal)
    os.close(terminal)
    for place, key in ((1, b"s"), (2, b"n"), (3, b"b"), (2, b"\r"), (3, b"2")):
        screen = b""
        while f"{place} of 3".encode() not in screen or b"(suggested by" not in screen:
            screen += os.read(keyboard, 4096)
        press(keyboard, key)
    assert "Labelled 2 of 3" in process.communicate()[0]
    os.close(keyboard)
    given = [entry["tool"] for entry in desk.register("labelled")]
    assert given == [None, offered[1].suggested, offered[2].candidates[1].tool]

    flags = [f"--label={job.id}={TRUTH[job.goal]}" for job in jobs]
    shell.json("review", *flags)
    later_step = client.review(useful=1)[0]
    client.label(later_step.id, None)
    shell.json("review", "--export", "out")
    out = world.folder / "out"
    rows = [
        row
        for name in ("labels", "regression")
        for row in read_examples(out / f"{name}.jsonl", TRUTH.values())
    ]
    assert {(row.text, row.tool) for row in rows} >= {*list(TRUTH.items())[:12], (later_step.goal, None)}

    shell.run("train", "--tools", "out/tools.json", "--examples", "out/labels.jsonl", "--out", "model")
    figures = json.loads(shell.run("eval", "--model", "model", "out/labels.jsonl", "--json")[0])
    assert figures["accuracy"] == 1
    assert "Labels      13 from people" in shell.run("learning")[0]


def press(keyboard, key):
    """Once the command reads single keys: it drops whatever was typed before that."""
    until(lambda: not termios.tcgetattr(keyboard)[3] & termios.ICANON)
    os.write(keyboard, key)
