"""What a worker does besides running jobs: sharing its slots, announcing ends, and housekeeping."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2

from tests.support.scripted_llm import answer, calls
from tests.support.shortcuts import quick_chores, set_constants
from tests.support.world import KEY, refund, until
from twogear import temporal
from twogear.worker import fairness


def test_one_tenants_slow_tools_leave_another_its_share(world, monkeypatch):
    set_constants(
        monkeypatch,
        fairness,
        SHARED_SLOTS=2,
        GUARANTEED_SLOTS=1,
        _WAITING_FOR_EACH_TENANT=2,
        _COME_BACK_AFTER=None,
    )
    released = threading.Event()
    world.bank.before = released.wait
    slow, quick = (lambda goal: refund(order_id=goal)), calls(("get_order", {"order_id": "A-1"}))
    world.llm.script = lambda seen: (
        answer("Done.") if seen.results else quick if seen.goal == "Look" else slow(seen.goal)
    )
    flood = world.start(refund={"approval": "none", "timeout": "5m"})
    try:
        jobs = [flood.run(f"A-{number}", detach=True) for number in range(6)]
        until(lambda: len(world.bank.keys) == 2)

        assert world.person("quiet", tenant="quiet").run("Look").status == "completed"
        assert len(world.bank.keys) == 2
    finally:
        released.set()
    assert [flood.wait(job.id).status for job in jobs] == ["completed"] * 6
    assert len(world.bank.payments) == 6


def test_a_jobs_end_is_announced_though_no_worker_ran_and_the_receiver_failed(world):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if event["type"] == "job.ended":
                received.append((self.headers["webhook-id"], event["data"]))
            self.send_response(500 if len(received) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        webhook = {"url": f"http://127.0.0.1:{server.server_port}/", "secret": "a secret of some length"}
        job = world.start(refund(order_id="PRIVATE"), webhook=webhook).run("Refund PRIVATE")
        world.start(worker=False)._api.send("POST", f"/jobs/{job.id}/cancel", {})
        world.start(webhook=webhook)
        until(lambda: received and not world.sql("SELECT FROM unannounced_endings"))
        server.shutdown()

    first, second = received
    assert first == second
    assert (first[1]["job"], first[1]["status"], first[1]["tenant"]) == (job.id, "cancelled", "default")
    assert "PRIVATE" not in json.dumps(received)


def test_expired_uploads_are_purged_and_a_stopped_worker_counts_no_longer(world, monkeypatch):
    def workers():
        text = httpx2.get(
            f"{world.stack.url}/metrics", headers={"authorization": f"Bearer {KEY}"}, timeout=60
        ).text
        return next(
            (line.split()[-1] for line in text.splitlines() if line.startswith("twogear_workers{")), None
        )

    quick_chores(monkeypatch)
    world.start().run("Go")
    for name, hours in (("old", 25), ("new", 23)):
        insert = (
            "INSERT INTO uploads VALUES ('default', $1, 'a', 'a', '{}', now() - make_interval(hours => $2))"
        )
        world.sql(insert, name, hours)
    until(lambda: [row[0] for row in world.sql("SELECT id FROM uploads")] == ["new"])
    assert until(workers) == "1.0"

    world.start(worker=False)
    world.stack._service.temporal = world.stack._call(
        temporal.connect(world.settings, world.settings.temporal_address)
    )
    assert until(workers) == "0.0"
