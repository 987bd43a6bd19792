"""Streams come from the stored record."""

import asyncio
from itertools import islice

import httpx2

from tests.support.harness import AGENT, Harness, events_in, plan, text_of
from tests.support.world import KEY, until
from twogear.api.watcher import Watcher
from twogear.launch.stack import LocalStack

LOOK = ["get_order", {"order_id": "A-1"}]
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}

STREAMS = 101  # More than a page of sessions, and than the pool has connections.


def test_a_stream_is_progressive_and_resumes_after_its_api_has_stopped(world):
    world.start(**AGENT)
    uhp, doomed = Harness(world), LocalStack(world.settings, KEY)
    doomed.serve()
    body, once = {"input": plan(LOOK, ["wait", "Done."]), "stream": True}, {"Idempotency-Key": "once"}
    with uhp.client.stream(
        "POST", f"{doomed.url}/v1/responses", json=body, headers=AUTHORIZED | once
    ) as stream:
        events = events_in(stream.iter_lines())
        # The planner has yet to answer, so these cannot have waited for the end.
        before = list(islice(events, 8))
        assert before[-1]["item"]["type"] == "function_call_output"
        doomed.close()
        assert list(events) == []

    path, last = f"/responses/{before[0]['response']['id']}", {"Last-Event-ID": "7"}
    with uhp.client.stream("GET", f"{world.stack.url}/v1{path}", headers=AUTHORIZED | last) as stream:
        uhp.doors["Done."].set()
        after = list(events_in(stream.iter_lines()))

    assert [event["sequence_number"] for event in before + after] == list(range(15))
    assert (after[-1]["response"], text_of(after[-1]["response"])) == (uhp.get(path), "Done.")
    assert list(events_in(uhp.http("GET", f"{path}?stream=true").iter_lines())) == before + after
    retried = uhp.http("POST", "/responses", json=body, headers=once | last)
    assert (list(events_in(retried.iter_lines())), world.bank.lookups) == (after, ["A-1"])
    assert retried.text.startswith("id: 8\n") and "\r" not in retried.text


def test_many_open_streams_share_one_query_and_lose_no_event(world, monkeypatch):
    world.start(**AGENT)
    world.start(worker=False)  # The agent is registered, and its jobs wait until every stream is open.
    uhp, looks, look = Harness(world), [], Watcher._look_at
    monkeypatch.setattr(Watcher, "_look_at", lambda self, uids: looks.append(len(uids)) or look(self, uids))

    assert not uhp.get("/models")["backends"]["twogear"]["models"][0]["available"]

    async def follow_all():
        async with httpx2.AsyncClient(headers=AUTHORIZED, limits=httpx2.Limits(), timeout=240) as http:
            bodies = [{"input": plan(["say", f"Task {number}"]), "stream": True} for number in range(STREAMS)]
            streams = asyncio.gather(
                *(http.post(f"{world.stack.url}/v1/responses", json=body) for body in bodies)
            )
            await asyncio.to_thread(until, lambda: STREAMS in looks, 120)
            await asyncio.to_thread(world.stack.work_for, world.agent(**AGENT))
            return [list(events_in(stream.iter_lines())) for stream in await streams]

    for number, events in enumerate(asyncio.run(follow_all())):
        assert [event["sequence_number"] for event in events] == list(range(9))
        assert (events[-1]["type"], text_of(events[-1]["response"])) == (
            "response.completed",
            f"Task {number}",
        )
    assert uhp.get("/models")["backends"]["twogear"]["models"][0]["available"]
    assert len(uhp.get("/sessions?limit=500")["sessions"]) == 100
