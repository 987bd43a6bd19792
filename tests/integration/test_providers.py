"""Whole jobs against an imitation of each provider, and what the planner's faults do to a job."""

import json
import threading
from decimal import Decimal

import pytest
from temporalio import activity

from tests.support.commands import Shell
from tests.support.provider_profiles import PROFILES, VLLM, Gemini, Mistral, OpenAI
from tests.support.scripted_llm import ScriptedLLM, answer, ask, calls, failure, hang_up, raw
from tests.support.shortcuts import set_constants
from tests.support.world import in_turn, refund, until, with_system1
from twogear import Agent
from twogear.activities import boundary, driver, plan
from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Definition, Descriptor, Tool
from twogear.engine.spec.providers import System2Spec
from twogear.launch.doctor import llm as doctor

LOOK = ("get_order", {"order_id": "A-1"})
AWKWARD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "anyOf": [
        {"properties": {"at": {"type": "array", "items": [{"type": "number"}] * 2}}},
        {"properties": {"size": {"enum": [1, 2]}, "note": {"type": ["string", "null"], "maxLength": 9000}}},
    ],
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    set_constants(monkeypatch, plan, _LONGEST_PAUSE=0.05)


def ended(client, job):
    return client.wait(job.id, until="ended")


@pytest.fixture(scope="module")
def desk(module_world):
    """With a job for each profile that waits for a person's call, and will go on with a planner."""
    world = module_world
    world.start(ask("Sure?"))
    asking = [world.client.run("Help") for _ in PROFILES]
    world.start(planner=False)
    world.escalated = [world.client.wait(world.client.answer(job.pending[0].id, "Yes")) for job in asking]
    return world


@pytest.mark.parametrize("profile", PROFILES, ids=lambda profile: type(profile).__name__)
def test_jobs_complete_with_only_a_url_a_key_and_a_model(desk, profile):
    llm, options = desk.llm, with_system1()
    del options["rules"]["get_order"]["reply"]
    steps = [{"tool": "get_order", "args": {"order_id": order}} for order in ("A-1", "A-404")]
    llm.profile, llm.usage = profile, (1000, 200)
    llm.rejections.clear()
    client = desk.start(
        planner={"model": profile.model, "api_key": "a-key", "price": {"input": 1, "output": 10}},
        playbooks={"trace": {"description": "Trace two parcels.", "steps": steps}},
        **options,
    )

    def finishes(job):
        """The planner looks an order up, so that its own call follows the others', and then answers."""
        assert (job.status, job.output) == ("completed", "Done.")
        return [
            decision.data["source"]
            for decision in desk.records(job, "decision")
            if decision.data["output"] in ("calls", "step")
        ]

    llm.script = lambda seen: answer("Done.")
    plain = client.run("Tell me a joke")
    assert (finishes(plain), plain.usage.tokens, plain.usage.cost_usd) == ([], 1200, 0.003)
    # At an address that is not OpenAI's, its models refuse the first request and name the form they want.
    assert len(llm.rejections) == isinstance(profile, OpenAI)
    llm.rejections.clear()

    outage = [failure(503, message="Overloaded"), failure(429, message="Slow down")]
    moves = in_turn(calls(LOOK, ("get_order", {"order_id": "A-2"})), None, refund(), answer("Done."))
    llm.script = lambda seen: outage.pop() if len(seen.results) == 3 and outage else moves(seen)
    job = desk.approve(client.run("Tell me a story"))
    assert (finishes(job), job.usage.tokens) == (["system2", "system2"], 3600)
    slow, overloaded = (each.content["error"] for each in desk.records(job, "llm_failed"))
    assert "Slow down" in slow and "Overloaded" in overloaded

    own = ("find_refund", {"order_id": "A-7"})
    llm.script = lambda seen: answer("Done.") if own in seen.made else calls(own)
    assert finishes(client.run("Where is order A-1042?")) == ["system1", "system2"]
    assert "delivered" in llm.requests[-1].results[0]

    item = desk.escalated.pop().pending[0]
    assert finishes(client.wait(client.answer(item.id, tool=LOOK[0], args=LOOK[1])))[1:] == [
        "human",
        "system2",
    ]
    assert LOOK in llm.requests[-1].made

    assert finishes(client.run(playbook="trace"))[-2:] == ["code", "system2"]
    assert "not found" in llm.requests[-1].results[0]
    assert not llm.rejections


def examined(script, profile, **spec):
    tools = [Tool(descriptor=Descriptor(name=f"{n}.awkward", input_schema=AWKWARD)) for n in range(129)]
    definition = Definition(name="shop", tools={tool.name: tool for tool in tools})
    with ScriptedLLM(script) as llm:
        llm.profile = profile
        spec = System2Spec(model=profile.model, base_url=llm.url, api_key="a-key", **spec)
        return list(doctor.examine(spec, definition)), llm.requests[-1]


@pytest.mark.parametrize("profile", PROFILES, ids=lambda profile: type(profile).__name__)
def test_the_doctor_sends_awkward_tools_and_a_replayed_call_in_a_form_that_is_taken(profile):
    findings, seen = examined(in_turn(None, ask("Ready?"), answer("OK")), profile, price={"input": 1})
    assert [finding.status for finding in findings] == ["ok", "ok"]
    assert (len(seen.tools), seen.results) == (128, ["A test.", "Yes."])


def test_the_doctor_says_what_to_change():
    as_text = answer('<tool_call>{"name": "ask_user"}</tool_call>')
    (calling, price), _ = examined(lambda seen: as_text, VLLM())
    assert (calling.status, "--tool-call-parser" in calling.message) == ("fault", True)
    assert (price.status, "system2.price" in price.message) == ("warning", True)
    (calling, price), _ = examined(lambda seen: answer("OK"), Gemini())
    assert (calling.status, "made no call" in calling.message, price.status) == ("warning", True, "ok")


def test_a_cost_limit_that_cannot_be_kept_is_refused_at_load():
    def agent(budget, **system2):
        return Agent("shop", system2={"base_url": "http://127.0.0.1:9/v1"} | system2, budget=budget)

    with pytest.raises(ConfigError, match=r"budget\.cost_usd: .*'our-own' is unknown\. Set `system2\.price`"):
        agent({"cost_usd": 1}, model="our-own")
    agent({"steps": 5}, model="our-own")
    agent({"cost_usd": 1}, model="gpt-4o")
    agent({"cost_usd": 1}, model="our-own", price={"input": 0})


def test_cost_is_the_list_price_with_its_cached_rate_or_unknown(world):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
    reply = raw({"choices": [{"message": {"content": "Done."}}], "usage": usage})
    known = world.start(reply, planner={"model": "gpt-4o", "price": None}).run("Go").usage
    unknown = world.start(reply, planner={"price": None}).run("Go").usage
    assert known.cost_usd == pytest.approx((200 * 2.5 + 800 * 1.25 + 100 * 10) / 1e6)
    assert (unknown.cost_usd, unknown.unpriced_tokens) == (None, 1100)


def test_an_outage_between_two_payments_holds_the_job_and_spends_nothing(world):
    faults = [failure(503), failure(401), failure(402), failure(429, {"Retry-After": "3600"}), raw("<html>")]
    pay = in_turn(refund(order_id="A-1"), refund(order_id="A-2"), answer("Done."))
    world.llm.script = lambda seen: (
        faults[len(world.llm.requests) % len(faults)] if seen.results else pay(seen)
    )
    client = world.start(refund={"approval": "none"}, planner={"price": {"input": 1, "output": 1}})
    job = client.run("Pay both")
    until(lambda: len(world.llm.requests) > 10)
    job = client.show(job.id)
    assert (job.status, job.held, job.usage.tokens) == ("waiting", "planner_unavailable", 120)

    world.llm.script = pay
    job = ended(client, job)
    assert (job.output, job.usage.tokens, job.usage.cost_usd) == ("Done.", 360, 0.00036)
    assert (world.bank.payments, len(world.records(job, "held"))) == ([("A-1", 1900), ("A-2", 1900)], 1)


def test_an_llm_that_takes_requests_and_never_answers_cannot_use_up_the_budget(world):
    world.llm.script = lambda seen: hang_up()
    client = world.start(budget={"tokens": 15_000})
    job = client.run("Go")
    until(lambda: len(world.llm.requests) > 8)
    assert {seen.body["max_tokens"] for seen in world.llm.requests[2:]} == {16}

    world.llm.script = lambda seen: answer("Done.")
    job = ended(client, job)
    assert (job.output, len(world.records(job, "llm_reserved"))) == ("Done.", 3)


def test_a_reply_is_kept_when_temporal_gives_up_on_the_attempt_that_asked(world, monkeypatch):
    retried, drive = threading.Event(), driver.Driver.drive

    async def watched(self, ref, name):
        if activity.info().attempt > 1:
            retried.set()
        return await drive(self, ref, name)

    monkeypatch.setattr(driver.Driver, "drive", watched)
    monkeypatch.setattr(activity, "heartbeat", lambda: None)  # As if Temporal had paused.
    monkeypatch.setitem(boundary.HEARTBEAT_TIMEOUTS, "plan", 1.0)
    world.llm.script = lambda seen: retried.wait() and answer("Done.")
    job = world.start().run("Go")
    assert (job.output, len(world.llm.requests), job.usage.tokens) == ("Done.", 1, 120)


def test_commands_take_the_llm_and_their_settings_from_the_env_file(world):
    (folder := world.folder / "agent").mkdir()
    section = "{model: '${LLM_MODEL:-}', base_url: '${LLM_URL:-}'}"
    (folder / "agent.yaml").write_text(f"name: {world.name}\nsystem1: {{mode: off}}\nsystem2: {section}")
    variables = {
        "LLM_MODEL": "our-own",
        "LLM_URL": world.llm.url,
        "TWOGEAR_DATABASE_URL": world.settings.database_url,
        "TWOGEAR_TEMPORAL_ADDRESS": world.settings.temporal_address,
    }
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    out, err = Shell(world.folder).run("run", "Go", "--agent", folder)
    assert "Done." in out and "cost unknown" in out + err and "$0" not in out + err
    assert len(world.sql("SELECT FROM jobs")) == 1


def test_a_model_that_reasons_at_length_over_six_large_results_finishes_under_the_defaults(world):
    def reasoner(seen):
        world.llm.usage = (int(seen.headers["content-length"]) // 4, min(seen.body["max_tokens"], 6000))
        if seen.body["max_tokens"] < 6000:
            return raw({"choices": [{"finish_reason": "length", "message": {"content": ""}}]})
        done = len(seen.results)
        return answer("Done.") if done == 6 else calls(("get_order", {"order_id": f"A-{done}"}))

    world.bank.note, world.llm.script = "A long note. " * 1200, reasoner
    job = world.start().run("Read them all")
    assert (job.output, len(world.llm.requests), job.usage.tokens > 100_000) == ("Done.", 8, True)


def test_jobs_of_one_agent_share_their_request_up_to_the_goal(world):
    client = world.start(**with_system1())
    client.run("Where is my order?", context={"customer": "c-1"})
    client.run("Tell me a joke", context={"customer": "c-2"})
    first, second = ({**seen.body, "messages": seen.items[:1]} for seen in world.llm.requests)
    assert json.dumps(first) == json.dumps(second) and len(first["tools"]) == 4
    assert "missing_argument" in world.llm.requests[0].system and "c-2" in world.llm.requests[1].system


def test_every_digit_of_the_planners_number_reaches_the_approver_and_the_tool(world):
    paid = []

    def pay(amount: Decimal) -> str:
        """Pay."""
        paid.append(amount)
        return "ok"

    move = calls(("pay", '{"amount": 1.000000000000000001}'))
    job = world.start(move, functions=[pay, {"pay": {"risk": "high"}}]).run("Pay")
    assert str(job.pending[0].args["amount"]) == "1.000000000000000001"
    assert (world.approve(job).status, paid) == ("completed", [Decimal("1.000000000000000001")])


def test_generated_values_and_the_final_answer_are_held_to_their_schemas(world):
    steps = [
        {"tool": "refund", "args": {"order_id": order, "cents": {"generate": "The sum in cents."}}}
        for order in ("A-1", "A-2")
    ]
    moves = [calls(("pay_both", {})), *map(answer, ["$120", "12000", "500", "Paid.", '{"paid": 12500}'])]
    world.llm.script = lambda seen: moves.pop(0)
    job = world.start(
        refund={"approval": "none"},
        playbooks={"pay_both": {"description": "Pay two orders.", "steps": steps}},
        output={"type": "object", "properties": {"paid": {"type": "integer"}}, "required": ["paid"]},
    ).run("Pay")
    assert (job.result, world.bank.payments) == ({"paid": 12500}, [("A-1", 12000), ("A-2", 500)])
    told = ["did not fit" in seen.system for seen in world.llm.requests]
    assert told == [False, False, True, False, False, True]


def test_the_planner_waits_for_an_event_and_reads_a_message_before_its_next_call(world):
    world.llm.profile = Mistral()
    client = world.start(calls(("wait", {"event": "receipt"})), answer("Done."), rules={"wait": {}})
    job = client.run("Wait for the receipt")
    assert (job.held, "The time is 20" in world.llm.requests[0].system) == ("event", True)
    client.send(job.id, text="Pay only half.")
    client.send(job.id, "receipt", data={"cents": 1900})
    assert ended(client, job).output == "Done."
    last = world.llm.requests[-1]
    assert "<twogear:user>Pay only half.</twogear:user>" in last.items[1]["content"]
    assert "sent a message at this point" in last.items[-1]["content"]
