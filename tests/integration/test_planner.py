import json
import logging
import socket
import subprocess
import sys
import threading
import traceback
from dataclasses import replace

import pytest

from tests.support.scripted_llm import ScriptedLLM, answer, ask, calls, failure, hang_up, raw
from twogear.engine.errors import ConfigError
from twogear.engine.job.transcript import ASK_USER, Exchange, Turn
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.providers import System2Spec
from twogear.schemas.system1 import Candidate
from twogear.system2.planner import Brief, Planner, PlannerFailure

KEY = "sk-planted-secret-4711"
BRIEF = Brief(
    instructions="You run a shop.",
    goal="Refund A-1",
    context={"customer": "c-7"},
    tools=[Tool(descriptor=Descriptor(name=name)) for name in ("get_order", "refund")],
)


@pytest.fixture
def llm():
    with ScriptedLLM(lambda seen: answer("Done")) as server:
        yield server


@pytest.fixture(params=["chat", "responses"])
def api(request):
    return request.param


async def plan(llm, brief=BRIEF, move=None, *, timeout=60, **spec):
    """Each turn has a new planner, as it would after a worker's restart."""
    llm.script = move if callable(move) else lambda seen: move or answer("Done")
    planner = Planner(System2Spec(**{"model": "scripted", "base_url": llm.url} | spec))
    try:
        return await planner.send(planner.prepare(brief), max_output_tokens=500, timeout=timeout)
    finally:
        await planner.close()


async def failure_of(llm, move=None, **spec):
    with pytest.raises(PlannerFailure) as raised:
        await plan(llm, move=move, **spec)
    return raised.value


def after(reply, brief=BRIEF):
    """The brief once this reply has been stored, and its calls settled."""
    exchanges = [replace(call, outcome=f"result of {call.tool}") for call in reply.exchanges]
    native = json.loads(json.dumps(reply.native, allow_nan=False, sort_keys=True))
    return replace(brief, turns=[*brief.turns, Turn("system2", exchanges, native, reply.malformed)])


def chat(finish_reason="stop", **message):
    return raw({"choices": [{"finish_reason": finish_reason, "message": message}]})


def chat_call(**fields):
    return {"type": "function", "function": {"name": "refund", "arguments": "{}"}} | fields


def routed(number, outcome):
    return Turn("system1", [Exchange(f"call_{number}", "get_order", {"n": number}, outcome)])


async def test_a_turn_ends_in_calls_a_question_or_an_answer(llm, api):
    several = calls(("get_order", {"id": "é"}), ("invented tool!", ""), (ASK_USER, {"question": "Sure?"}))
    first = await plan(llm, move=several, api=api)
    assert [(call.tool, call.args) for call in first.exchanges] == [
        ("get_order", {"id": "é"}),
        ("invented tool!", {}),
        (ASK_USER, {"question": "Sure?"}),
    ]
    assert (first.answer, first.malformed, first.input_tokens, first.output_tokens) == (None, None, 100, 20)
    second = await plan(llm, after(first), ask("Which?"), api=api)
    last = await plan(llm, after(second, after(first)), api=api)
    assert (last.exchanges, last.answer, last.malformed) == ([], "Done", None)
    tools = ["get_order", "invented tool!", ASK_USER, ASK_USER]
    assert llm.requests[-1].results == [f"result of {name}" for name in tools]
    assert llm.requests[-1].tools == ["get_order", "refund", ASK_USER]


async def test_the_scripted_server_refuses_a_call_without_a_result(llm, api):
    planner = Planner(System2Spec(model="scripted", base_url=llm.url, api=api))
    request = planner.prepare(replace(BRIEF, turns=[routed(1, "found")]))
    request.body["messages" if api == "chat" else "input"].pop()
    with pytest.raises(PlannerFailure, match=r"400.*no result for"):
        await planner.send(request, max_output_tokens=100, timeout=60)
    await planner.close()


async def test_system1s_calls_and_doubts_are_shown_after_a_stable_prefix(llm, api):
    await plan(llm, api=api)
    doubts = {
        "escalation_reason": "low_confidence",
        "candidates": [Candidate(tool="refund", probability=0.6)],
    }
    await plan(llm, replace(BRIEF, turns=[routed(1, "found \ud800"), routed(2, None)], **doubts), api=api)
    plain, seen = llm.requests
    assert "You run a shop." in plain.system and "c-7" in plain.system
    assert seen.system.startswith(plain.system)
    assert "low_confidence" in seen.system and "refund (0.60)" in seen.system
    assert [item["content"] for item in seen.items if item.get("role") == "user"] == ["Refund A-1"]
    assert seen.results == ["found ?", "This call has no result."]


async def test_the_oldest_whole_turns_make_room_and_the_planner_is_told(llm, api):
    brief = replace(BRIEF, turns=[routed(n, f"{n} " + "x" * 500) for n in range(50)], omitted_turns=7)
    await plan(llm, brief, api=api, context_tokens=2000)
    seen = llm.requests[-1]
    kept = [int(result.split()[0]) for result in seen.results]
    assert 5 < len(kept) < 50 and kept == list(range(50 - len(kept), 50))
    assert f"The first {57 - len(kept)} turns" in seen.system
    assert int(seen.headers["content-length"]) < 2100 * 4


async def test_a_latest_turn_that_does_not_fit_is_cut_and_marked(llm, api):
    await plan(llm, replace(BRIEF, turns=[routed(1, "é" * 100_000)]), api=api, context_tokens=2000)
    assert "[cut to fit" in llm.requests[-1].results[0]
    assert int(llm.requests[-1].headers["content-length"]) < 2100 * 4


async def test_names_that_the_api_disallows_are_mapped_both_ways(llm, api):
    names = ["bank.pay", "bank/pay", "bank_pay", "x" * 80, "x" * 81, "支払"]
    brief = replace(BRIEF, tools=[Tool(descriptor=Descriptor(name=name)) for name in names])
    reply = await plan(llm, brief, lambda seen: calls(*((name, {}) for name in seen.tools[:-1])), api=api)
    assert [call.tool for call in reply.exchanges] == names
    assert (await plan(llm, after(reply, brief), api=api)).answer == "Done"


async def test_reasoning_goes_back_unchanged_on_chat(llm):
    call = chat_call(id="a", extra_content={"google": {"thought_signature": "sig"}})
    thinking = {"reasoning_content": "Hm.", "reasoning_details": [{"data": "opaque", "id": None}]}
    await plan(llm, after(await plan(llm, move=chat(tool_calls=[call], **thinking))))
    assert llm.requests[-1].items[2] == {
        "role": "assistant",
        "content": None,
        "tool_calls": [call],
        **thinking,
    }


async def test_reasoning_goes_back_unchanged_on_responses_and_nothing_is_stored(llm):
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "refund", "arguments": "{ }"},
    ]
    brief = after(await plan(llm, move=raw({"output": output}), api="responses"))
    await plan(llm, brief, api="responses")
    assert llm.requests[-1].items[2:4] == output and llm.requests[-1].body["store"] is False
    await plan(llm, brief, api="chat")
    assert llm.requests[-1].results == ["result of refund"]


async def test_missing_and_repeated_ids_become_unique(llm):
    made = [chat_call(), chat_call(id=7), chat_call(id="a"), chat_call(id="a"), chat_call(id="call_1")]
    brief = replace(BRIEF, turns=[routed(1, "found")])
    reply = await plan(llm, brief, chat(tool_calls=made))
    assert len({call.id for call in reply.exchanges} - {"call_1"}) == 5
    assert (await plan(llm, after(reply, brief))).answer == "Done"


def with_arguments(text, tool="refund"):
    return calls(("get_order", {}), (tool, text))


MALFORMED_ON_BOTH = [
    (with_arguments('{"cents": 1'), "not valid JSON"),
    (with_arguments("[1]"), "not a JSON object"),
    (with_arguments('{"cents": NaN}'), "NaN"),
    (with_arguments('{"cents": 1e999}'), "infinite"),
    (with_arguments('{"a":' * 70 + "1" + "}" * 70), "nested"),
    (with_arguments("[" * 100_000), "nested"),
    (with_arguments('{"question": 5}', ASK_USER), "question"),
    (calls((None, {})), "no name"),
    (answer(" \n"), "empty"),
    (raw("<html>Sign in</html>"), "not a JSON object"),
    (raw(b"\xff\xfe\xfd"), "not a JSON object"),
    (raw([]), "not a JSON object"),
]
MALFORMED = [
    *((api, *case) for api in ("chat", "responses") for case in MALFORMED_ON_BOTH),
    ("chat", raw({"choices": None}), "no choices"),
    ("chat", raw({"choices": ["text"]}), "not a list of objects"),
    ("chat", raw({"choices": [{"message": "text"}]}), "no message"),
    ("chat", chat("length", content="The answer is", tool_calls=[chat_call()]), "cut off"),
    ("chat", chat("tool_calls", content="I will refund it now"), "announced a tool call"),
    ("chat", chat(content=5), "content"),
    ("chat", chat(refusal="No"), "refusal"),
    ("chat", chat(tool_calls={"id": "a"}), "tool_calls"),
    ("chat", chat(tool_calls=[{"function": None}]), "no function"),
    ("chat", chat(tool_calls=[chat_call(function={"name": "refund", "arguments": 5})]), "not a string"),
    ("chat", chat(tool_calls=[chat_call()], score=float("nan")), "number"),
    ("responses", raw({"output": None}), "output"),
    ("responses", raw({"status": "incomplete", "output": []}), "cut off"),
    ("responses", raw({"status": "failed", "output": []}), "did not complete"),
    ("responses", raw({"output": [{"type": "reasoning", "summary": []}]}), "empty"),
    ("responses", raw({"output": [{"type": "message", "content": [{"type": "output_text"}]}]}), "string"),
]


@pytest.mark.parametrize(("api", "move", "problem"), MALFORMED)
async def test_a_malformed_reply_runs_nothing_and_the_planner_is_told_why(llm, api, move, problem):
    reply = await plan(llm, move=move, api=api)
    assert (reply.exchanges, reply.answer) == ([], None) and problem in reply.malformed
    assert (await plan(llm, after(reply), api=api)).answer == "Done"
    seen = llm.requests[-1]
    assert reply.malformed in (seen.results[-1] if seen.results else seen.system)
    assert [item["content"] for item in seen.items if item.get("role") == "user"] == [BRIEF.goal]


async def test_a_complaint_is_dropped_once_the_planner_has_recovered(llm, api):
    empty = Turn("system2", feedback="It was empty.")
    await plan(llm, replace(BRIEF, turns=[empty, routed(1, "found")]), api=api)
    assert "It was empty." not in json.dumps(llm.requests[-1].body)


async def test_an_answer_that_stops_at_the_cap_is_cut_short_whatever_the_server_says(llm, api):
    llm.usage = (100, 500)
    assert "cut off" in (await plan(llm, move=answer("Order A-"), api=api)).malformed


@pytest.mark.parametrize("usage", [None, (-1, "20"), (True, 10**30)])
async def test_usage_that_cannot_be_believed_is_reported_as_unknown(llm, api, usage):
    llm.usage = usage
    reply = await plan(llm, api=api)
    assert (reply.answer, reply.input_tokens, reply.output_tokens) == ("Done", None, None)


async def test_a_malformed_reply_still_reports_what_it_cost(llm, api):
    reply = await plan(llm, move=answer(""), api=api)
    assert reply.malformed and (reply.input_tokens, reply.output_tokens) == (100, 20)


@pytest.mark.parametrize(
    ("api", "params", "sent"),
    [
        ("chat", {"temperature": 0}, {"temperature": 0, "max_completion_tokens": 500}),
        ("chat", {"max_completion_tokens": None}, {"max_tokens": 500}),
        ("chat", {"max_tokens": 9000}, {"max_tokens": 500}),
        ("chat", {"max_completion_tokens": 50}, {"max_completion_tokens": 50}),
        (
            "responses",
            {"include": None, "max_output_tokens": 9000},
            {"store": False, "max_output_tokens": 500},
        ),
    ],
)
async def test_params_change_the_request_but_cannot_raise_the_budgets_cap(llm, api, params, sent):
    await plan(llm, api=api, params=params)
    body = llm.requests[-1].body
    assert {key: body[key] for key in body.keys() - {"model", "messages", "input", "tools"}} == sent


@pytest.mark.parametrize("params", [{"stream": True}, {"messages": []}, {"n": 3}, {"max_tokens": "many"}])
def test_params_that_would_break_the_planner_are_refused_at_the_start(params):
    with pytest.raises(ConfigError, match=f"system2.params.{next(iter(params))}"):
        Planner(System2Spec(model="scripted", params=params))


@pytest.mark.parametrize("status", [400, 401, 403, 404, 408, 409, 422, 429, 500, 503])
async def test_a_failure_is_sent_once_and_says_whether_to_retry_but_not_the_key(llm, status, caplog):
    caplog.set_level(logging.INFO)
    error = await failure_of(llm, failure(status, message=f"Bad {KEY}"), api_key=KEY)
    assert (error.retryable, error.maybe_billed) == (status in (408, 409, 429, 500, 503), False)
    assert len(llm.requests) == 1 and str(status) in str(error)
    assert llm.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join(traceback.format_exception(error)) + caplog.text


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "7", "Retry-After-Ms": "1500"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
        ({}, None),
    ],
)
async def test_retry_after_is_read_in_each_of_its_forms(llm, headers, seconds):
    assert (await failure_of(llm, failure(429, headers))).retry_after == seconds


async def test_only_a_request_that_was_sent_may_have_been_billed(llm):
    release = threading.Event()
    slow = await failure_of(llm, lambda seen: release.wait() and answer("Late"), timeout=1)
    release.set()
    broken = await failure_of(llm, hang_up())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unsent = await failure_of(llm, base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
    assert [(each.retryable, each.maybe_billed) for each in (slow, broken, unsent)] == [
        (True, True),
        (True, True),
        (True, False),
    ]
    assert "system2.timeout" in str(slow) and "system2.base_url" in str(unsent)


async def test_the_environments_credentials_never_go_to_a_server_that_the_file_names(llm, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway-Key: {KEY}\nauthorization: Bearer {KEY}")
    await plan(llm)
    assert KEY not in str(llm.requests[-1].headers) and "authorization" not in llm.requests[-1].headers
    await plan(llm, api_key="own")
    assert KEY not in str(llm.requests[-1].headers)
    assert llm.requests[-1].headers["authorization"] == "Bearer own"


async def test_the_environments_key_goes_to_the_environments_server(llm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    await plan(llm, base_url=None)
    assert llm.requests[-1].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("spec", [{"base_url": "just words"}, {"api_key": f"{KEY}\n…"}])
async def test_a_setting_that_cannot_work_is_named_and_not_retried(llm, spec):
    error = await failure_of(llm, **spec)
    assert not error.retryable and f"system2.{next(iter(spec))}" in str(error) and KEY not in str(error)


def test_importing_the_planner_does_not_import_openai():
    program = "import sys, twogear.system2.planner; print('openai' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
