"""The two clients, and waiting for a job."""

import asyncio
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import twogear
from tests.support.scripted_llm import calls
from tests.support.world import KEY, refund, until
from twogear.client.transport import Interrupted, Transport
from twogear.engine.errors import Conflict, NotFound

LOOK = calls(("get_order", {"order_id": "A-1"}))


@pytest.fixture(scope="module")
def up(module_world):
    module_world.start()
    return module_world


def key_of(up, name="program", **options):
    return up.client.keys_create(name, **options)


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name: inspect.signature(getattr(kind, name)) for name in vars(kind) if name[0] != "_"}

    assert methods(twogear.Client) == methods(twogear.AsyncClient)


async def test_the_async_client_follows_jobs_side_by_side_and_through_a_wait(up):
    up.new_tenant(refund())  # The blocking client works inside a running loop.
    seen = []
    async with (
        twogear.AsyncClient(up.stack.url, key_of(up)) as client,
        twogear.AsyncClient(up.stack.url, key_of(up, "ann"), on_record=seen.append) as ann,
    ):
        first, second = await asyncio.gather(client.run("One"), client.run("Two"))
        waits = [client.wait(first, until="ended"), ann.wait(second.id, until="ended")]
        ending = asyncio.gather(*waits)
        await asyncio.sleep(0.1)
        assert not ending.done()
        await ann.approve(first.pending[0].id)
        await ann.reject(second.pending[0].id)
        first, second = await ending

        assert (first.status, up.bank.payments) == ("completed", [("A-1", 1900)])
        assert seen == [record async for record in client.audit_show(second.id)]
        with pytest.raises(NotFound):
            await client.show("nothing")


def test_a_short_job_takes_one_request_and_survives_a_lost_answer(up, monkeypatch):
    client, sent, send = up.new_tenant(LOOK), [], Transport.send

    def lose_the_second(*request, **options):
        sent.append(request[1:3])
        answer = send(*request, **options)
        if len(sent) == 2:
            raise Interrupted("lost")
        return answer

    monkeypatch.setattr(Transport, "send", lose_the_second)
    monkeypatch.setattr("twogear.client.async_api._WAIT_SECONDS", 50)
    assert (client.run("Look").status, sent) == ("completed", [("POST", "/jobs")])
    assert (client.run("Look again").status, len(sent), len(client.jobs())) == ("completed", 3, 2)


def test_a_commit_in_the_same_process_ends_a_wait_with_no_query(up, monkeypatch):
    client = up.new_tenant(refund())
    job, watcher = client.run("Refund"), up.stack._service.watcher
    monkeypatch.setattr(watcher, "_look_at", lambda uids: asyncio.sleep(0))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client._api.send, "GET", f"/jobs/{job.id}", wait=300, until="ended")
        until(lambda: watcher._waiters)
        client.cancel(job.id)

    assert waiting.result()["status"] == "cancelled"


def test_a_stopping_server_answers_those_who_wait(world):
    client = world.start(refund())
    job, watcher = client.run("Refund"), world.stack._service.watcher
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client._api.send, "GET", f"/jobs/{job.id}", wait=300, until="ended")
        until(lambda: watcher._waiters)
        world.stack._loop.call_soon_threadsafe(watcher.close)

    assert waiting.result()["status"] == "waiting"


def test_the_same_id_with_another_goal_or_context_is_refused(up):
    client, context = up.new_tenant(), {"limit": 1.5, "on": True}
    job = client.run("Go", id="ticket", context=context)

    assert client.run("Go", id="ticket", context=dict(reversed(context.items()))) == job
    with pytest.raises(Conflict, match="another goal"):
        client.run("Stop", id="ticket", context=context)
    for other in ({}, context | {"on": 1}, context | {"limit": 1}):
        with pytest.raises(Conflict, match="another context"):
            client.run("Go", id="ticket", context=other)
    client.audit_erase(job.id)
    assert client.run("Go", id="ticket").records == job.records


def test_a_client_and_the_command_work_where_the_local_stack_cannot_run(up):
    program = f"""
import signal, subprocess, sys, asyncio, os
sys.modules["fcntl"] = sys.modules["pwd"] = None
del signal.SIGHUP
import twogear
print(twogear.Client("{up.stack.url}", "{KEY}").run("Go").status)
try:
    twogear.Client()
except twogear.TwogearError as error:
    print(error)
os.environ.update(TWOGEAR_URL="{up.stack.url}", TWOGEAR_API_KEY="{KEY}")
sys.argv[1:] = ["run", "Go"]
from twogear.cli.main import main
main()
"""
    up.new_tenant()
    status, refusal, output = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()

    assert (status, output) == ("completed", "Done.")
    assert "Set TWOGEAR_URL" in refusal
