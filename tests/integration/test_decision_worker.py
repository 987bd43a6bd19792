"""The encoder in a process of its own."""

import asyncio
import http.client
import json
import signal
import ssl
from contextlib import closing

import numpy as np
import pytest

import twogear
from tests.support.commands import Shell
from tests.support.shortcuts import set_constants
from tests.support.world import KEY, until, with_system1
from twogear.engine.errors import ConfigError
from twogear.serving.batcher import Batcher
from twogear.settings import Settings, read_settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.encoder.onnx_cpu import OnnxOnCpu
from twogear.system1.encoder.placement import why_no_gpu
from twogear.system1.encoder.remote import Link
from twogear.worker import decisions, offloading

TOOLS = '''
import twogear

@twogear.tool
def get_order(order_id: str) -> dict:
    """Look up where an order is."""
    return {"status": "delivered"}
'''
REQUEST = "Where is order A-1042?"
DECISION_WORKER = ("worker", "--decisions", "--device", "cpu")


@pytest.fixture
def shell(world):
    options = with_system1()
    rows = [row for row in options["system1"]["examples"] if row["tool"] == "get_order"][:20]
    (world.folder / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (world.folder / "tools.py").write_text(TOOLS)
    agent = {
        "name": world.name,
        "python": ["tools.py"],
        "tools": options["rules"],
        "system1": {"examples": "examples.jsonl"},
    }
    (world.folder / "agent.yaml").write_text(json.dumps(agent))
    settings = world.settings
    return Shell(
        world.folder,
        TWOGEAR_DATABASE_URL=settings.database_url,
        TWOGEAR_TEMPORAL_ADDRESS=settings.temporal_address,
    )


def decision_of(world, job):
    return world.records(job, "decision")[0].data


def test_jobs_use_a_decision_worker_and_decide_alike_while_it_is_frozen_or_dead(world, shell, monkeypatch):
    set_constants(monkeypatch, offloading, LOOK_SECONDS=0.1)
    client, read_here, read = world.start(**with_system1()), [], OnnxOnCpu.read
    monkeypatch.setattr(OnnxOnCpu, "read", lambda *given: read_here.append(1) or read(*given))

    def is_read_elsewhere():
        read_here.clear()
        job = client.run(REQUEST)
        assert (job.output, job.usage.decided_by["system1"], world.llm.requests) == (
            "It is delivered.",
            1,
            [],
        )
        return not read_here

    assert not is_read_elsewhere()
    with shell.background(*DECISION_WORKER) as (worker, _):
        until(is_read_elsewhere)
        worker.send_signal(signal.SIGSTOP)
        try:
            assert not is_read_elsewhere()
        finally:
            worker.send_signal(signal.SIGCONT)
        until(is_read_elsewhere)
        worker.kill()
        worker.wait()
        assert not is_read_elsewhere()
    assert len({decision_of(world, job)["confidence"] for job in client.jobs()}) == 1
    replayed = client.replay()
    assert (replayed.decisions > 0, replayed.changed, replayed.skipped) == (True, [], {})


def test_it_answers_only_its_token_and_is_believed_only_with_its_certificate(world, shell):
    texts = [[101, 2000, 102], [101, 2001, 2002, 102]]
    with shell.background(*DECISION_WORKER):
        ((host, port, certificate, token),) = world.sql(
            "SELECT host, port, certificate, token FROM decision_endpoints"
        )

        def read(certificate, token):
            return Link(host, port, certificate, token, "cpu", "int8").read(texts, 30)

        def status(body):
            trust = ssl.create_default_context(cadata=certificate)
            trust.check_hostname = False
            with closing(http.client.HTTPSConnection(host, port, context=trust)) as connection:
                connection.request("POST", "/", body, {"Authorization": f"Bearer {token}"})
                return connection.getresponse().status

        assert host == "127.0.0.1"
        assert [status(body) for body in ("[", "[]", "[[]]", "[[-1]]", json.dumps([[1] * 257]))] == [400] * 5
        assert read(certificate, "another") is None
        assert read(decisions._credentials()[1], token) is None
        theirs = read(certificate, token)
    own = load_encoder(None, read_settings().cache).runner.read(texts)
    assert np.array_equal(theirs.pooled, own.pooled)
    assert all(map(np.array_equal, theirs.tokens, own.tokens))
    assert world.sql("SELECT FROM decision_endpoints") == []


def test_a_job_worker_changes_to_fp32_for_a_decision_worker_that_computes_in_floating_point(world, shell):
    """`onnx-fp32` stands in for a GPU, and the row is edited so that the record shows which of the two read."""
    world.start(worker=False)

    def ran_on():
        with twogear.Client(world.stack.url, KEY) as client:
            job = client.run(REQUEST)
        assert job.output == "It is delivered."
        return decision_of(world, job)["precision"]

    with shell.background("worker", "--device", "cpu"):
        assert ran_on() == "int8"
        with shell.background(*DECISION_WORKER, "--backend", "onnx-fp32"):
            world.sql("UPDATE decision_endpoints SET precision = 'fp16'")
            until(lambda: ran_on() == "fp16", pause=0.5)
        assert ran_on() == "fp32"
    replayed = world.client.replay()
    assert (replayed.changed, replayed.skipped) == ([], {})


@pytest.mark.parametrize("address", ["127.0.0.1:port", "127.0.0.1:70000", "https://127.0.0.1"])
def test_a_wrong_address_names_the_setting(address):
    with pytest.raises(ConfigError, match="TWOGEAR_DECISIONS_LISTEN"):
        decisions._listen(Settings(decisions_listen=address))


def test_it_may_be_reached_at_another_address_than_it_listens_on():
    listener, *public = decisions._listen(
        Settings(decisions_listen="127.0.0.1", decisions_advertise="localhost:9")
    )
    with listener:
        assert (listener.getsockname()[0], public) == ("127.0.0.1", ["localhost", 9])


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine with no GPU")
def test_a_decision_worker_that_cannot_have_its_gpu_does_not_start(shell):
    _, said = shell.run("worker", "--decisions", "--device", "cuda", code=2)
    assert "cannot run on CUDA" in said


def test_a_missed_latency_budget_escalates_with_that_reason(world, monkeypatch):
    options = with_system1()
    options["system1"]["latency_budget_ms"] = 20
    client = world.start(**options)
    monkeypatch.setattr(Batcher, "ask", lambda *_: asyncio.sleep(60))
    job = client.run(REQUEST)

    assert (job.completed_by, decision_of(world, job)["escalation_reason"]) == ("system2", "latency_budget")
