"""One Twogear hands tasks to another, over the Unified Harness Protocol."""

import json
import threading

import pytest

from tests.support.commands import Shell
from tests.support.scripted_llm import answer, ask, calls, failure
from tests.support.world import KEY, World, in_turn, refund, until
from twogear.cli.timeline import record_lines
from twogear.engine.errors import ConfigError, Forbidden
from twogear.launch.embedded.process import pick_ports
from twogear.telemetry.metrics import REGISTRY

DELEGATE = calls(("coder", {"task": "Refund A-1"}))
UNGATED = {"approval": "none"}


@pytest.fixture
def remote(services, tmp_path):
    (tmp_path / "remote").mkdir()
    with World(services, tmp_path / "remote") as other:
        yield other


@pytest.fixture
def payment(remote):
    """Holds the remote agent in the middle of a payment."""
    began, release = threading.Event(), threading.Event()
    remote.bank.before = lambda: (began.set(), release.wait(120))
    yield began, release
    release.set()


def harnesses(remote, **keys):
    return {"coder": {"url": remote.stack.url, "api_key": KEY} | keys}


def start(world, remote, *moves, rules=UNGATED, keys=None, **sections):
    coder = harnesses(remote, **keys or {})
    return world.start(*moves or [DELEGATE], functions={"coder": rules}, harnesses=coder, **sections)


def test_a_task_is_approved_and_comes_back_with_progress_files_and_cost(world, remote):
    def shout(seen):
        moves = [calls(("read_file", {"path": "in.txt"}))]
        moves += [calls(("write_file", {"path": "out/loud.txt", "content": "".join(seen.results).upper()}))]
        return moves[len(seen.results)] if len(seen.results) < 2 else answer("Shouted.")

    remote.llm.script = shout
    remote.start(workspace=True)
    client = start(
        world,
        remote,
        calls(("write_file", {"path": "in.txt", "content": "quiet"})),
        calls(("coder", {"task": "Shout it", "files": ["in.txt"]})),
        calls(("read_file", {"path": "out/loud.txt"})),
        rules={},
        keys={"price": {"input": 1, "output": 1}},
        workspace=True,
    )
    job = client.run("Have it shouted")
    assert (job.pending[0].tool, remote.client.jobs()) == ("coder", [])

    job, (theirs,) = world.approve(job), remote.client.jobs()
    assert (job.status, "QUIET" in job.output) == ("completed", True)
    result = world.records(job, "result")[1].content["result"]
    assert result == {"status": "completed", "output": "Shouted.", "workspace_files": ["out/loud.txt"]}
    progress = [line for each in world.records(job, "delegated") for line in record_lines(each)]
    assert any("calls write_file(" in line for line in progress)
    own = sum(each.data.get("tokens", 0) for each in world.records(job, "decision"))
    assert job.usage.tokens - own == theirs.usage.tokens > 0
    assert job.usage.cost_usd == pytest.approx(theirs.usage.tokens / 1e6)
    assert client.audit_verify().ok and not client.replay().changed
    under = client.replay(world.agent(harnesses=harnesses(remote), workspace=True))
    assert (under.decisions > 0, under.changed) == (True, [])
    spent = REGISTRY.get_sample_value("twogear_cost_usd_total", {"agent": job.agent, "spent_on": "harnesses"})
    assert spent == pytest.approx(job.usage.cost_usd)


def test_its_questions_and_approvals_reach_the_inbox_and_obey_the_kill_switch(world, remote):
    remote.start(ask("Which order?"), refund())
    client = start(world, remote, rules={"approval": {"role": "finance", "four_eyes": True}})
    starter = world.person("starter", "finance")
    job = world.approve(starter.run("Delegate"))
    assert (job.pending[0].kind, job.pending[0].message) == ("question", "Which order?")
    for who in (starter, world.person("clerk")):
        with pytest.raises(Forbidden):
            who.answer(job.pending[0].id, "A-1")

    def reply(text):
        client.answer(client.show(job.id).pending[0].id, text)
        return client.wait(job.id)

    assert "1900" in reply("A-1").pending[0].message
    again = reply("perhaps").pending[0].message
    assert ("not accepted" in again, "1900" in again) == (True, True)
    client.halt(tool="coder")
    assert (reply("yes").held, remote.bank.payments) == ("halted", [])
    client.resume(tool="coder")
    assert (client.wait(job.id).status, remote.bank.payments) == ("completed", [("A-1", 1900)])
    assert (len(remote.client.jobs()), client.inbox()) == (1, [])


def test_after_a_kill_the_next_worker_attaches_to_the_same_task(world, remote, payment):
    began, release = payment
    remote.start(refund(), refund=UNGATED)
    world.llm.script = in_turn(DELEGATE)
    agent = {
        "name": world.name,
        "system1": {"mode": "off"},
        "system2": {"model": "scripted", "base_url": world.llm.url},
        "harnesses": harnesses(remote),
        "tools": {"coder": UNGATED},
    }
    (world.folder / "agent.yaml").write_text(json.dumps(agent))
    client, settings = world.start(worker=False), world.settings
    addresses = {
        "TWOGEAR_DATABASE_URL": settings.database_url,
        "TWOGEAR_TEMPORAL_ADDRESS": settings.temporal_address,
    }
    with Shell(world.folder, **addresses).background("worker") as (worker, _):
        job = client.run("Delegate", detach=True)
        until(lambda: began.is_set() and world.records(job, "delegated"))
        worker.kill()

    client = start(world, remote)
    release.set()
    assert (client.wait(job.id).status, len(world.records(job, "claimed"))) == ("completed", 1)
    assert (len(remote.client.jobs()), remote.bank.payments) == (1, [("A-1", 1900)])


def test_a_worker_stops_without_waiting_for_the_task_and_a_cancellation_is_passed_on(world, remote, payment):
    began, release = payment
    remote.start(refund(), refund(5, "A-2"), refund=UNGATED)
    job = start(world, remote).run("Delegate", detach=True)
    until(lambda: began.is_set() and world.records(job, "delegated"))

    client = start(world, remote)
    (theirs,) = remote.client.jobs()
    client._api.send("POST", f"/jobs/{job.id}/cancel")
    until(lambda: remote.records(theirs, "cancel_requested"))
    release.set()
    job = client.wait(job.id)
    assert (job.status, job.unresolved_step) == ("cancelled", None)
    assert (remote.client.wait(theirs.id).status, remote.bank.payments) == ("cancelled", [("A-1", 1900)])


def test_cancelling_at_a_question_ends_the_remote_task_too(world, remote):
    remote.start(refund())
    client = start(world, remote)
    job = client.run("Delegate")
    client.cancel(job.id)
    assert (client.wait(job.id).status, client.inbox()) == ("cancelled", [])
    assert ([each.status for each in remote.client.jobs()], remote.client.inbox()) == (["cancelled"], [])


def test_a_task_that_failed_is_sent_again_only_when_a_person_says_so(world, remote):
    remote.start(failure(400))
    client = start(world, remote)
    job = client.run("Delegate")
    assert (job.pending[0].kind, len(remote.client.jobs())) == ("unknown_outcome", 1)

    remote.llm.script = lambda seen: answer("Done now.")
    client.resolve(job.pending[0].id, "retry")
    assert ("Done now." in client.wait(job.id).output, len(remote.client.jobs())) == (True, 2)


@pytest.mark.parametrize(
    ("wrong", "said"), [("api_key", "401 invalid_credential"), ("url", "did not answer")]
)
def test_a_harness_that_takes_no_task_is_a_plain_failure_for_the_planner(world, remote, wrong, said):
    remote.start(worker=False)
    keys = {wrong: f"http://127.0.0.1:{pick_ports(1)[0]}"}
    job = start(world, remote, rules=UNGATED | {"retries": 0}, keys=keys).run("Delegate")
    assert job.status == "completed" and said in job.output


def test_a_harness_cannot_be_declared_a_read_or_share_a_tools_name(world):
    coder = {"url": "http://127.0.0.1:1"}
    with pytest.raises(ConfigError, match="may write"):
        world.agent(functions={"coder": {"effect": "read"}}, harnesses={"coder": coder})
    with pytest.raises(ConfigError, match="offered twice, by a Python function and by `harnesses`"):
        world.agent(harnesses={"refund": coder})
