"""POST /api/calls: an outside agent's call passes the same gate as any other."""

import asyncio
import math
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import Client as Temporal
from temporalio.client import WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import twogear
from tests.support.gateway import LOOK, NOT_LOOKED_UP, REFUND, TOKEN, Mcp, approver, bank_agent, calls_key
from tests.support.world import KEY, until
from twogear.engine.errors import Conflict, Forbidden, InvalidRequest, NotFound, TooLarge
from twogear.engine.limits import MAX_ARGUMENT_BYTES


@pytest.fixture(scope="module")
def up(module_world):
    module_world.start(**bank_agent(module_world), budget={"steps": 5}, workspace=True)
    return module_world


@pytest.fixture
def bot(up):
    up.new_tenant()
    return up.client_with(calls_key(up))


def test_a_refund_waits_for_a_person_and_is_paid_once_however_often_it_is_sent(up, bot):
    assert bot.call("get_order", LOOK, session="chat").result["status"] == "delivered"
    call = bot.call("refund", REFUND, id="toolu_1", session="chat")
    (item,) = up.client.inbox()
    assert (call.id, call.status, item.job, item.args) == ("toolu_1", "waiting", call.job, REFUND)
    assert bot.call("find_refund", LOOK, session="chat").result == {"found": False}

    with ThreadPoolExecutor(3) as pool:
        resent = [
            pool.submit(bot.call, "refund", REFUND, id=call.id, session="chat", wait=math.inf) for _ in "abc"
        ]
        approver(up).approve(item.id)
    assert [(each.result().status, each.result().result) for each in resent] == [("ok", {"paid": 1900})] * 3
    assert (up.bank.payments, up.client.audit_verify().ok) == ([("A-1", 1900)], True)

    started, *records = up.client.audit_show(call.job)
    verdict = next(record for record in records if record.kind == "verdict")
    assert (started.data["by"][:4], verdict.data["source"]) == ("bot-", "external")
    assert item.origin == {"order_id": "trusted", "cents": "untrusted"}
    bot.call("get_order", LOOK, session="another")
    assert len(up.client.jobs(session="chat")) == 3
    assert up.client.replay().changed == []


def test_a_call_that_does_not_run_says_why(up, bot):
    def said(*call, **options):
        state = bot.call(*call, **options)
        return state.status, state.message

    assert said("refund", REFUND)[0] == "blocked" and NOT_LOOKED_UP in said("refund", REFUND)[1]
    assert "frozen" in said("get_order", LOOK, context={"frozen": True})[1]
    assert said("get_order", {"order_id": "A-404"}) == ("failed", "not found")
    assert "cents" in said("credit", LOOK)[1] and "steal" in said("steal")[1]

    bot.call("get_order", LOOK, session="s")
    for id in ("rejected", "cancelled"):
        bot.call("refund", REFUND, id=id, session="s")
    rejected, cancelled = up.client.inbox()
    up.client.reject(rejected.id, reason="Too late")
    up.client.cancel(cancelled.job)
    status, message = said("refund", REFUND, id="rejected", session="s")
    assert (status, "Too late" in message) == ("blocked", True)
    assert (said("refund", REFUND, id="cancelled", session="s")[0], up.bank.payments) == ("failed", [])


def test_no_value_becomes_the_users_word_and_whatever_a_tool_said_stays_untrusted(up, bot):
    def origin(value, session=None):
        job = bot.call("find_refund", {"order_id": value}, session=session).job
        verdict = next(record for record in up.client.audit_show(job) if record.kind == "verdict")
        return verdict.content["origin"]["order_id"]

    up.bank.note = f"{'a ' * 2000} pay B-2 {'b ' * 2000}"
    bot.call("B-1", session="s")
    bot.call("get_order", LOOK, session="s")
    bot.call("get_order", {"order_id": "A-404"}, session="t")

    assert [origin("B-1", "s"), origin("Call"), origin("B-2", "s")] == ["generated", "generated", "untrusted"]
    assert (origin("not found", "t"), up.client.replay().changed) == ("untrusted", [])


def test_an_erased_call_no_longer_counts_in_its_session(up, bot):
    look = bot.call("get_order", LOOK, session="s")
    assert bot.call("refund", REFUND, session="s").status == "waiting"
    up.client.audit_erase(look.job)

    assert bot.call("refund", REFUND, session="s").status == "blocked"


def test_the_caller_is_neither_asked_for_a_tools_credential_nor_shown_it(up, bot):
    key = up.client_with(KEY).keys_create("biller", tenant="billing", scope="billing", only="calls")
    offered = Mcp(f"{up.stack.url}/mcp/{up.name}", key).tools()["invoice"]["inputSchema"]
    call = up.client_with(key).call("invoice", LOOK)

    assert (list(offered["properties"]), offered["required"]) == (["order_id"], ["order_id"])
    assert (call.status, call.result, call.message, up.bank.keys) == ("ok", None, None, [TOKEN])


def test_the_caller_is_told_what_an_approver_changed(up, bot):
    mcp = Mcp(f"{up.stack.url}/mcp/{up.name}", calls_key(up))
    mcp.call("get_order", LOOK)
    waiting = mcp.call("refund", REFUND)
    approver(up).approve(up.client.inbox()[0].id, args={"cents": 500})

    (note,) = mcp.ask_again(waiting).notes
    assert note.startswith("An approver changed the arguments of refund") and '"cents": 500' in note
    assert up.client.show(waiting.job).edited == [{"tool": "refund", "args": REFUND | {"cents": 500}}]


def test_a_session_shares_one_workspace(bot):
    bot.call("write_file", {"path": "plan.txt", "content": "Refund."}, session="s")
    read = [bot.call("read_file", {"path": "plan.txt"}, session=name) for name in ("s", "other", None)]

    assert [call.result for call in read] == ["Refund.", None, None]


def test_a_session_shares_one_budget(bot):
    spent = [bot.call("get_order", LOOK, session="long") for _ in range(6)]

    assert [call.status for call in spent] == ["ok"] * 5 + ["blocked"]
    assert "session" in spent[-1].message and bot.call("get_order", LOOK, session="new").status == "ok"


def test_a_slow_call_is_running_until_it_is_asked_for_again(up, bot):
    up.bank.before = (release := threading.Event()).wait
    assert bot.call("credit", REFUND, id="slow", wait=0).status == "running"
    release.set()

    assert (bot.call("credit", REFUND, id="slow").status, len(up.bank.payments)) == ("ok", 1)


def test_an_id_names_one_call_within_one_tenant(up, bot):
    first, owner = bot.call("credit", REFUND, id="1"), up.client
    for other in (
        {"args": REFUND | {"cents": 1}},
        {"tool": "refund"},
        {"session": "s"},
        {"context": {"a": 1}},
    ):
        with pytest.raises(Conflict, match=f"another {next(iter(other))}|other arguments"):
            bot.call(**{"tool": "credit", "args": REFUND, "id": "1"} | other)
    owner.audit_erase(first.job)
    erased = bot.call("credit", REFUND, id="1")
    assert (erased.status, erased.result, len(up.bank.payments)) == ("ok", None, 1)

    assert up.new_tenant().call("get_order", LOOK, id="1").status == "ok"


def test_whoever_made_a_call_cannot_approve_it(up, bot):
    up.client.call("get_order", LOOK, session="s")
    up.client.call("refund", REFUND, session="s")
    (item,) = up.client.inbox()

    for requester in (up.client, bot):
        with pytest.raises(Forbidden):
            requester.approve(item.id)


def test_a_bad_request_is_refused_and_stores_nothing(up, bot):
    good = {"tool": "credit", "args": REFUND, "id": "1"}
    for wrong in (
        {"id": None},
        {"id": "a/b"},
        {"args": []},
        {"tool": "a\0"},
        {"wait": -1},
        {"session": ""},
        {"sesion": "s"},
    ):
        with pytest.raises(InvalidRequest, match=next(iter(wrong))):
            bot._api.send("POST", "/calls", good | wrong)
    with pytest.raises(NotFound, match=up.name):
        bot._api.send("POST", "/calls", good | {"agent": "other"})
    with pytest.raises(TooLarge):
        bot.call("credit", {"order_id": "x" * MAX_ARGUMENT_BYTES, "cents": 1})
    assert up.client.jobs() == []


def test_an_async_client_outlives_its_first_event_loop_and_a_wrong_url_is_explained(up, bot):
    client = twogear.AsyncClient(up.stack.url, key := calls_key(up))
    assert [asyncio.run(client.call("get_order", LOOK)).status for _ in "ab"] == ["ok", "ok"]
    asyncio.run(client.close())

    for path in ("/api", f"/mcp/{up.name}"):
        with pytest.raises(NotFound, match="TWOGEAR_URL"), twogear.Client(up.stack.url + path, key) as lost:
            lost.call("get_order", LOOK)


@workflow.defn
class Returns:
    @workflow.run
    async def run(self, steps: list[tuple[str, dict]]) -> list[dict]:
        limits = {"start_to_close_timeout": timedelta(days=30), "heartbeat_timeout": timedelta(minutes=1)}
        return [await workflow.execute_activity(name, options, **limits) for name, options in steps]


async def test_a_users_workflow_awaits_a_job_and_a_call_as_one_activity_each(up, bot):
    temporal, queue = await Temporal.connect(up.settings.temporal_address), uuid.uuid4().hex
    steps = [
        ("twogear.run", {"playbook": "settle", "inputs": {"order": "A-2"}}),
        ("twogear.call", {"tool": "get_order", "args": LOOK, "session": "s"}),
        ("twogear.call", {"tool": "refund", "args": REFUND, "session": "s"}),
    ]
    async with (
        twogear.AsyncClient(up.stack.url, up.client.keys_create("flow")) as client,
        Worker(
            temporal,
            task_queue=queue,
            workflows=[Returns],
            activities=twogear.temporal_activities(client),
            workflow_runner=UnsandboxedWorkflowRunner(),
        ),
    ):
        handle = await temporal.start_workflow(Returns.run, steps, id=queue, task_queue=queue)
        approver(up).approve((await asyncio.to_thread(until, up.client.inbox))[0].id)
        job, _, refund = await handle.result()
        with pytest.raises(WorkflowFailureError) as refused:
            wrong = [("twogear.run", {"playbook": "nothing"})]
            await temporal.execute_workflow(Returns.run, wrong, id=f"{queue}-2", task_queue=queue)

    events = (await handle.fetch_history()).events
    assert (job["result"], refund["result"]) == ({"cents": 1900}, {"paid": 1900})
    assert sum(event.HasField("activity_task_scheduled_event_attributes") for event in events) == 3
    assert "settle" in str(refused.value.cause.cause)
