"""/mcp/AGENT, driven by the clients that people run. APPROVAL_DELAY=60 makes the approver take a minute."""

import asyncio
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest

from tests.support.commands import Shell
from tests.support.gateway import LOOK, NOT_LOOKED_UP, REFUND, Mcp, approver, bank_agent, calls_key
from tests.support.scripted_llm import ScriptedLLM, Seen, answer, calls, raw
from tests.support.world import until
from twogear.engine.limits import MAX_REQUEST_BYTES
from twogear.launch.embedded.process import pick_ports

APPROVAL_DELAY = float(os.environ.get("APPROVAL_DELAY", 0))
PAID_ONCE = [("A-1", 1900)]


@pytest.fixture(scope="module")
def up(module_world):
    module_world.start(**bank_agent(module_world))
    module_world.mcp_url = f"{module_world.stack.url}/mcp/{module_world.name}"
    return module_world


@pytest.fixture
def key(up):
    up.new_tenant()
    return calls_key(up)


class PeersLLM(ScriptedLLM):
    """The peers send results in parts, and insist on fields that Twogear's planner does without."""

    def respond(self, seen):
        for item in seen.items:
            if isinstance(item.get("content"), list):
                item["content"] = "".join(part["text"] for part in item["content"])
        return raw(json.loads(super().respond(seen).content) | {"id": "reply", "created": 1, "usage": None})


class Api:
    """`twogear serve`, in a process of its own."""

    def __init__(self, up, held):
        settings, self._held, (self._port,) = up.settings, held, pick_ports(1)
        self._shell = Shell(
            up.folder,
            TWOGEAR_DATABASE_URL=settings.database_url,
            TWOGEAR_TEMPORAL_ADDRESS=settings.temporal_address,
        )
        self.url = f"{self._start()}/mcp/{up.name}"

    def _start(self):
        self._process, ready = self._held.enter_context(self._shell.background("serve", "--port", self._port))
        return ready["url"]

    def kill_and_restart(self):
        self._process.kill()
        self._process.wait()
        self._start()


@pytest.fixture(scope="module")
def api(up):
    with ExitStack() as held:
        yield Api(up, held)


async def with_mcp_client(url, headers, llm):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    said = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Refund A-1"}]
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http)) as client,
    ):
        while (move := await asyncio.to_thread(llm.script, Seen({"messages": said}, {}, "chat"))).calls:
            result = await client.call_tool(*move.calls[0])
            said.append({"role": "tool", "content": result.content[0].text})
    return move.text


async def with_pydantic_ai(url, headers, llm):
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=llm.url, api_key="none"))
    tools = MCPToolset(url, headers=headers, init_timeout=60)
    return (await Agent(model, toolsets=[tools]).run("Refund A-1")).output


async def with_openai_agents(url, headers, llm):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
    from agents.mcp import MCPServerStreamableHttp
    from openai import AsyncOpenAI

    set_tracing_disabled(True)  # Or it would upload each run.
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=llm.url, api_key="none"))
    # Its own 5 seconds would make this a timed test, which a busy machine fails.
    place = {"url": url, "headers": headers, "timeout": 60}
    async with MCPServerStreamableHttp(place, client_session_timeout_seconds=60) as server:
        agent = Agent(name="clerk", model=model, mcp_servers=[server])
        return (await Runner.run(agent, "Refund A-1", max_turns=50)).final_output


@pytest.mark.parametrize("peer", [with_mcp_client, with_pydantic_ai, with_openai_agents])
def test_a_peer_reads_is_blocked_and_pays_once_through_a_repeat_and_a_kill(up, api, key, peer):
    moves = [
        ("refund", REFUND),
        ("get_order", LOOK),
        ("refund", REFUND),
        ("refund", REFUND),
        ("refund", REFUND),
    ]
    heard = []

    def script(seen):
        # Only the refund is left to wait. On a slow machine the calls before it may have to be asked for too.
        if seen.results and not ("handle" in seen.results[-1] and len(heard) not in (2, 3)):
            heard.append(seen.results[-1])
        elif seen.results:
            return calls(("twogear_wait", {"handle": re.search(r"mcp_\w+", seen.results[-1])[0]}))
        if len(heard) == 4:
            api.kill_and_restart()
            (item,) = until(up.client.inbox)
            threading.Timer(APPROVAL_DELAY, approver(up).approve, [item.id]).start()
        return calls(moves[len(heard)]) if len(heard) < len(moves) else answer("Refunded.")

    with PeersLLM(script) as llm:
        assert asyncio.run(peer(api.url, {"Authorization": f"Bearer {key}"}, llm)) == "Refunded."

    refund, look, blocked = up.client.jobs()
    assert NOT_LOOKED_UP in heard[0] and "delivered" in heard[1]
    assert all("waiting" in text and refund.id in text for text in heard[2:4])
    assert ("paid" in heard[4], up.bank.payments, up.client.audit_verify().ok) == (True, PAID_ONCE, True)
    assert refund.session == look.session == blocked.session is not None


def test_a_call_in_flight_when_the_api_is_killed_is_joined_over_a_new_connection(up, api, key):
    arrived, release = threading.Event(), threading.Event()
    up.bank.before = lambda: arrived.set() or release.wait()
    with ThreadPoolExecutor(1) as pool:
        cut = pool.submit(Mcp(api.url, key).call, "credit", REFUND)
        arrived.wait()
        api.kill_and_restart()
        assert isinstance(cut.exception(), httpx2.TransportError)
    release.set()
    up.client.wait(up.client.jobs()[0])

    resent = Mcp(api.url, key).call("credit", REFUND)
    assert (resent.value, up.bank.payments) == ({"credited": 1900}, PAID_ONCE)
    assert "earlier identical call" in resent.notes[0]


def test_a_client_that_gives_up_withdraws_nothing_and_its_repeat_joins(up, key):
    mcp, release = Mcp(up.mcp_url, key), threading.Event()
    up.bank.before = release.wait
    mcp.http.timeout = 0.3
    with pytest.raises(httpx2.TimeoutException):
        mcp.call("credit", REFUND, id=7)
    mcp.http.timeout = 60
    cancelled = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
    assert mcp.http.post(up.mcp_url, json=cancelled).status_code == 202
    release.set()
    up.client.wait(until(up.client.jobs)[0])
    until(lambda: not up.stack._service.watcher._waiters)

    assert (mcp.call("credit", REFUND).status, up.bank.payments) == ("ok", PAID_ONCE)


def test_once_its_outcome_is_told_the_same_call_is_new_and_only_a_resend_joins(up, key):
    mcp = Mcp(up.mcp_url, key)
    first, second = mcp.call("credit", REFUND, id=70), mcp.call("credit", REFUND, callId="c-1")
    assert (len(up.bank.payments), first.notes, second.notes) == (2, [], [])

    assert mcp.call("credit", REFUND, id=70).job == first.job
    assert Mcp(up.mcp_url, key).call("credit", REFUND, callId="c-1").job == second.job
    assert len(up.bank.payments) == 2
    assert mcp.call("credit", REFUND | {"cents": 5}, id=70).value == {"credited": 5}


def test_identical_calls_at_once_and_the_resend_of_a_repeat_make_one_write(up, key):
    mcp, release = Mcp(up.mcp_url, key), threading.Event()
    up.bank.before = release.wait
    with ThreadPoolExecutor(6) as pool:
        told = list(pool.map(lambda n: mcp.call("credit", REFUND, wait=0, callId=f"c-{n}"), range(6)))
    release.set()

    assert {(each.value["status"], each.job) for each in told} == {("waiting", told[0].job)}
    assert mcp.ask_again(told[0]).status == "ok"
    assert {mcp.call("credit", REFUND, callId=f"c-{n}").job for n in range(6)} == {told[0].job}
    assert up.bank.payments == PAID_ONCE


def test_a_repeat_joins_a_call_whose_outcome_is_unknown(up, key):
    mcp = Mcp(up.mcp_url, key)
    up.bank.after = lambda: 1 / 0
    first, repeat = mcp.call("credit", REFUND), mcp.call("credit", REFUND, wait=0)
    (item,) = up.client.inbox()
    assert (item.kind, repeat.job, repeat.value["status"]) == ("unknown_outcome", first.job, "waiting")

    up.client.resolve(item.id, "done", result={"credited": 1900})
    assert (mcp.call("credit", REFUND).value, up.bank.payments) == ({"credited": 1900}, PAID_ONCE)


def test_rules_see_the_results_and_context_of_one_session_only(up, key):
    looked, other = Mcp(up.mcp_url, key), Mcp(up.mcp_url, key)
    looked.call("get_order", LOOK)
    blocked = other.call("refund", REFUND)
    assert (blocked.is_error, NOT_LOOKED_UP in blocked.text) == (True, True)

    Mcp(up.mcp_url, key, Twogear_Session="ticket-1").call("get_order", LOOK)
    assert Mcp(up.mcp_url, key, Twogear_Session="ticket-1").call("refund", REFUND).status == "waiting"
    looked.call("get_order", LOOK, threadId="thread")
    assert other.call("refund", REFUND | {"cents": 1}, threadId="thread").status == "waiting"
    frozen = Mcp(up.mcp_url, key, Twogear_Context='{"frozen": "ja, på grunn av svindel"}'.encode())
    assert "The account is frozen." in frozen.call("get_order", LOOK).text


def test_the_tools_are_described_as_the_agent_file_has_them(up, key):
    mcp = Mcp(up.mcp_url, key)
    tools = mcp.tools()

    def hints(name):
        return tuple(
            tools[name]["annotations"][f"{hint}Hint"] for hint in ("readOnly", "destructive", "idempotent")
        )

    assert set(tools) == {"get_order", "refund", "find_refund", "credit", "echo", "settle", "twogear_wait"}
    assert (hints("get_order"), hints("refund"), hints("settle")) == (
        (True, False, True),
        *[(False, True, False)] * 2,
    )
    assert "approve" in tools["refund"]["description"] and "approve" not in tools["credit"]["description"]
    assert mcp.call("settle", {"order": "A-1"}).value == {"cents": 1900}
    for tool, args in (("audit_books", {}), ("steal", {}), ("credit", {"cents": "many"})):
        assert mcp.call(tool, args).status == "blocked"
    assert "not found" in mcp.call("get_order", {"order_id": "A-404"}).text


def test_a_number_keeps_every_digit_on_its_way_to_the_approver(up, key):
    mcp, exact = Mcp(up.mcp_url, key), "1.000000000000000001"
    body = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "echo", "arguments": {"value": 0}},
    }
    mcp.http.post(
        up.mcp_url + "?wait=30",
        content=json.dumps(body).replace(": 0}", f": {exact}}}"),
        headers={"Content-Type": "application/json"},
    )

    assert exact in str([record.content for record in up.client.audit_show(up.client.jobs()[0].id)])


def test_a_handle_serves_only_the_key_that_made_the_call(up, key):
    mine = Mcp(up.mcp_url, key)
    mine.call("get_order", LOOK)
    waiting, colleague = mine.call("refund", REFUND), calls_key(up)
    up.new_tenant()

    for other in (colleague, calls_key(up)):
        assert "no call with this handle" in Mcp(up.mcp_url, other).ask_again(waiting).text
    assert mine.ask_again(waiting, wait=0).job == waiting.job


def test_bad_requests_are_refused_and_start_nothing(up, key):
    mcp = Mcp(up.mcp_url, key)

    def status(url=up.mcp_url, method="POST", headers=None, **options):
        headers = {"Content-Type": "application/json"} | (headers or {})
        return mcp.http.request(method, url, headers=headers, **options).status_code

    assert status(content=b" " * (MAX_REQUEST_BYTES + 1)) == 413
    assert [status(content=body) for body in (b"{", b"[" * 100 + b"]" * 100, b"[]", b"")] == [
        422,
        422,
        400,
        400,
    ]
    assert (status(f"{up.mcp_url}x", json={}), status(method="GET")) == (404, 405)
    for wrong in (
        {"Twogear-Context": "[]"},
        {"Twogear-Context": '{"a": NaN}'},
        {"Twogear-Session": "x" * 201},
    ):
        assert status(headers=wrong, json={}) == 422
    for params in ({"name": "credit", "arguments": [1]}, {"arguments": {}}, {"name": "credit", "_meta": 3}):
        assert "error" in mcp.post("tools/call", params).json()
    assert mcp.call("twogear_wait", {"handle": ["\0"]}).is_error
    assert up.client.jobs() == []
