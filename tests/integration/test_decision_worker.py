"""System 1 in a process of its own."""

import json
import time
from importlib.util import find_spec

import pytest

from tests.support.commands import Shell
from tests.support.world import until, with_system1
from twogear.system1.encoder.placement import why_no_gpu
from twogear.system1.router import Router

TOOLS = '''
import twogear

@twogear.tool
def get_order(order_id: str) -> dict:
    """Look up where an order is."""
    return {"status": "delivered"}
'''
BACKENDS = [
    "onnx",
    pytest.param("torch", marks=pytest.mark.skipif(not find_spec("torch"), reason="needs torch")),
]


@pytest.fixture
def shell(world):
    options = with_system1()
    rows = [row for row in options["system1"]["examples"] if row["tool"] in ("get_order", None)]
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


@pytest.mark.parametrize("backend", BACKENDS)
def test_jobs_decide_on_a_decision_worker_and_escalate_when_it_is_killed(world, shell, monkeypatch, backend):
    client, decided_here = world.start(**with_system1()), []
    decide = Router.decide
    monkeypatch.setattr(
        Router, "decide", lambda *args, **options: decided_here.append(1) or decide(*args, **options)
    )

    def run():
        decided_here.clear()
        job = client.run("Where is order A-1042?")
        return job, world.records(job, "decision")[0].data

    words = ("worker", "--decisions", "--device", "cpu", "--backend", backend)
    with shell.background(*words):
        job, decision = until(lambda: (ran := run()) and not decided_here and ran)
        assert (job.output, decision["device"], world.llm.requests) == ("It is delivered.", "cpu", [])
        assert decision["precision"] == ("int8" if backend == "onnx" else "fp32")
    replayed = client.replay(job=job.id)
    assert (replayed.decisions > 0, replayed.changed, replayed.skipped) == (True, [], {})
    assert (run()[0].completed_by, decided_here) == ("code", [1])

    with shell.background(*words) as (worker, _):
        until(lambda: run() and not decided_here)
        worker.kill()
        worker.wait()
        job, decision = run()
    assert (job.completed_by, decision["escalation_reason"]) == ("system2", "decision_worker_unavailable")


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine with no GPU")
def test_a_decision_worker_that_cannot_have_its_gpu_does_not_start(shell):
    shell.run("migrate")
    _, said = shell.run("worker", "--decisions", "--device", "cuda", code=2)
    assert "cannot run on CUDA" in said


def test_a_missed_latency_budget_escalates_with_that_reason(world, monkeypatch):
    options = with_system1()
    options["system1"]["latency_budget_ms"] = 20
    client = world.start(**options)
    monkeypatch.setattr(Router, "decide", lambda *args, **options: time.sleep(0.5))
    job = client.run("Where is order A-1042?")

    assert (job.completed_by, world.records(job, "decision")[0].data["escalation_reason"]) == (
        "system2",
        "latency_budget",
    )
