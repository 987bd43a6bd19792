"""An approval is for one exact call, by a named person, and is never lost."""

import base64
import hmac
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import twogear
from tests.support.scripted_llm import answer, calls, failure
from tests.support.world import refund, until
from twogear.engine.errors import Conflict, Forbidden, InvalidRequest

LIMIT = {"rules": [{"if": "tool == 'refund' && args.cents > 5000", "then": "block"}]}


def publish(world, policy):
    file = world.folder / "policy.json"
    file.write_text(json.dumps(policy))
    return world.client.policy_apply(file)


def test_of_people_who_answer_at_once_one_wins_and_is_named(world):
    job = world.start(refund()).run("Refund")
    people = {f"approver {number}": world.person(f"approver {number}") for number in range(6)}

    def approve(name):
        try:
            return people[name].approve(job.pending[0].id, reason="Looks right") and name
        except Conflict as conflict:
            assert "already decided" in str(conflict)

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(approve, people))
    assert world.client.wait(job.id).status == "completed"
    (answered,) = world.records(job, "answered")
    assert (answered.data["by"], answered.content["reason"]) == (winner, "Looks right")
    assert answered.data["digest"] == world.records(job, "claimed")[0].data["digest"]
    assert len(world.bank.payments) == 1


def test_an_approval_given_with_no_worker_and_no_signal_is_applied_later(world):
    job = world.start(refund()).run("Refund")
    stored = world.start(worker=False).approve(job.pending[0].id)
    assert (stored.pending, world.bank.payments) == ([], [])

    assert world.start().wait(job.id).status == "completed"
    assert len(world.bank.payments) == 1


def test_waiting_for_a_person_spends_none_of_the_time_budget(world):
    job = world.start(refund(), budget={"time": "1m"}).run("Refund")
    world.stop()
    world.sql("UPDATE audit SET at = at - interval '3 days'")
    world.start()

    assert world.approve(job).status == "completed"


def test_a_rejected_call_never_runs_however_often_it_is_asked_for(world):
    lookup = [("get_order", {"order_id": "A-1"})]
    world.llm.script = lambda seen: calls(("refund", {"order_id": "A-1", "cents": 1900}), *lookup)
    client = world.start()
    job = client.run("Refund")
    client.reject(job.pending[0].id, reason="Outside the return period")
    job = client.wait(job.id)

    assert (job.status, job.stop_reason, world.bank.payments) == ("stopped", "repeated_refusals", [])
    assert len(world.records(job, "asked")) == len(world.records(job, "answered")) == 1
    assert "Outside the return period" in world.llm.requests[1].results[0]


def test_only_the_edited_call_runs_and_the_planner_is_told(world):
    client = world.start(refund(), policy=LIMIT)
    job = client.run("Refund")
    with pytest.raises(InvalidRequest, match="still waits"):
        client.approve(job.pending[0].id, args={"cents": "lots"})
    job = world.approve(job, args={"cents": 500})

    assert world.bank.payments == [("A-1", 500)]
    assert '"cents": 500' in job.output


def test_an_edit_passes_the_gate_too(world):
    job = world.approve(world.start(refund(), policy=LIMIT).run("Refund"), args={"cents": 9000})

    assert ("policy_rule" in job.output, world.bank.payments) == (True, [])


def test_each_round_of_review_covers_one_effect(world):
    job = world.start(refund(1), refund(2), refund(3)).run("Refund")
    first = job.pending[0].id
    for paid in range(3):
        assert len(world.bank.payments) == paid
        job = world.approve(job)
        with pytest.raises(Conflict):
            world.client.approve(first)

    assert [cents for _, cents in world.bank.payments] == [1, 2, 3]


def test_an_llm_failure_after_an_approved_call_repeats_nothing(world):
    moves = [refund(), failure(500), failure(503), answer("Done.")]
    world.llm.script = lambda seen: moves.pop(0)
    job = world.approve(world.start().run("Refund"))

    assert (job.output, len(world.bank.payments), len(world.records(job, "asked"))) == ("Done.", 1, 1)


def test_only_the_right_role_decides(world):
    job = world.start(refund(), refund={"approval": {"role": "finance"}}).run("Refund")
    admin = world.person("admin", "admin", "operator")
    for decide in (admin.approve, admin.reject):
        with pytest.raises(Forbidden, match="finance"):
            decide(job.pending[0].id)

    world.person("treasurer", "finance").approve(job.pending[0].id)
    assert world.client.wait(job.id).status == "completed"


def test_four_eyes_keeps_out_whoever_started_or_edited_the_call(world):
    world.start(refund(), refund={"approval": {"four_eyes": True}})
    requester, editor, third = (world.person(name) for name in ("requester", "editor", "third"))
    job = requester.run("Refund")
    with pytest.raises(Forbidden, match="four eyes"):
        requester.approve(job.pending[0].id)

    editor.approve(job.pending[0].id, args={"cents": 9999})
    (item,) = editor.wait(job.id).pending
    assert (item.args["cents"], world.bank.payments) == (9999, [])
    with pytest.raises(Forbidden, match="four eyes"):
        editor.approve(item.id)
    third.approve(item.id)
    assert (third.wait(job.id).status, world.bank.payments) == ("completed", [("A-1", 9999)])


def test_a_request_expires_with_or_without_a_worker(world):
    client = world.start(refund(), refund={"approval": {"expires": "1s"}})
    timed_out = client.run("Refund")
    assert "expired" in until(lambda: client.show(timed_out.id).output)

    unattended = client.run("Refund", detach=True)
    ((item, expires_at),) = until(
        lambda: world.sql(
            "SELECT data ->> 'item', (data ->> 'expires_at')::float FROM audit JOIN jobs ON uid = chain"
            " WHERE kind = 'asked' AND id = $1",
            unattended.id,
        )
    )
    client = world.start(worker=False)
    until(lambda: world.sql("SELECT WHERE now() > to_timestamp($1)", expires_at))
    with pytest.raises(Conflict, match="expired"):
        client.approve(item)
    assert world.bank.payments == []


def test_a_signal_with_no_matching_row_does_nothing(world):
    job = world.start(refund()).run("Refund")

    async def forge(handle):
        for name, payload in [
            ("wake", job.pending[0].id),
            ("approve", {"approved": True}),
            ("wake", b"\xff"),
        ]:
            await handle.signal(name, payload)

    def looks():
        events = world.workflow(job, lambda handle: handle.fetch_history()).events
        return sum(event.HasField("marker_recorded_event_attributes") for event in events)

    before = looks()
    world.workflow(job, forge)
    until(lambda: looks() > before)
    assert (world.client.show(job.id), world.bank.payments) == (job, [])
    assert world.approve(job).status == "completed"


def test_a_block_that_comes_during_the_wait_wins(world):
    job = world.start(refund(9000)).run("Refund")
    version = publish(world, LIMIT).version
    job = world.approve(job)

    assert (world.records(job, "verdict")[-1].data["policy_version"], world.bank.payments) == (version, [])


def test_a_block_that_comes_between_the_verdict_and_the_claim_wins(world):
    client = world.start(refund(9000))
    client.halt(tool="refund")
    job = world.approve(client.run("Refund"))
    assert world.records(job, "verdict")[-1].data["outcome"] == "allow"
    publish(world, LIMIT)
    client.resume(tool="refund")

    assert ("policy_rule" in client.wait(job.id).output, world.bank.payments) == (True, [])


def test_a_loosened_rule_releases_no_waiting_call(world):
    strict = {"rules": [{"if": "true", "then": "escalate_human"}]}
    job = world.start(refund(), refund={"approval": "none"}, policy=strict).run("Refund")
    client = world.start(refund={"approval": "none"})
    assert client.run("Another refund").status == "completed"

    assert (client.show(job.id).pending[0].id, len(world.bank.payments)) == (job.pending[0].id, 1)


def test_a_changed_schema_voids_the_approval(world):
    job = world.start(refund()).run("Refund")
    paid = []

    @twogear.tool(name="refund", risk="high")
    def new_refund(order_id: str, cents: int, currency: str = "BTC") -> None:
        paid.append(currency)

    world.start(functions=[new_refund])
    job = world.approve(job)
    assert (job.pending[0].reason, paid) == ("approval_void", [])

    assert (world.approve(job).status, paid) == ("completed", ["BTC"])


def test_the_webhook_is_signed_holds_no_content_and_is_retried(world):
    received, secret = [], "a secret of some length"

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.headers, self.rfile.read(int(self.headers["content-length"])).decode()))
            self.send_response(500 if len(received) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        webhook = {"url": f"http://127.0.0.1:{server.server_port}/", "secret": secret}
        job = world.start(refund(order_id="PRIVATE"), webhook=webhook).run("Refund")
        until(lambda: world.sql("SELECT FROM inbox WHERE announce_at IS NULL"))
        server.shutdown()

    assert len(received) == 2
    for headers, body in received:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body}".encode()
        assert (
            headers["webhook-signature"]
            == "v1," + base64.b64encode(hmac.digest(secret.encode(), signed, "sha256")).decode()
        )
        assert json.loads(body)["data"]["id"] == headers["webhook-id"] == job.pending[0].id
        assert "PRIVATE" not in body
