"""Serving the Unified Harness Protocol. The tests share one stack."""

import asyncio
import base64
import io
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from pydantic import BaseModel

import twogear
from tests.support.harness import AGENT, Harness, code_of, plan, text_of
from tests.support.scripted_llm import answer
from tests.support.world import KEY, World, until
from twogear.engine.errors import Conflict
from twogear.engine.limits import MAX_FILE_BYTES
from twogear.store import responses

LOOK = ["get_order", {"order_id": "A-1"}]


def refund(order_id):
    return ["refund", {"order_id": order_id, "cents": 1900}]


def write(path, content):
    return ["write_file", {"path": path, "content": content}]


def attached(text, *parts):
    return [{"role": "user", "content": [{"type": "input_text", "text": text}, *parts]}]


def inline(name, body):
    return {
        "type": "input_file",
        "filename": name,
        "file_data": f"data:;base64,{base64.b64encode(body).decode()}",
    }


@pytest.fixture(scope="module")
def world(services, tmp_path_factory):
    with World(services, tmp_path_factory.mktemp("uhp")) as shared:
        shared.start(**AGENT, rules={"find_refund": {"effect": "read", "approval": {"expires": "200ms"}}})
        shared.stack.work_for(
            twogear.Agent(f"{shared.name}-desk", system1={"mode": "off"}, folder=shared.folder)
        )
        yield shared


@pytest.fixture(scope="module")
def uhp(world):
    return Harness(world)


# The protocol puts lists and flags in `metadata`, where the SDK's types expect only text.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_openai_sdk_runs_streams_and_continues_a_task(world, uhp):
    with uhp.openai() as client:
        assert [model.id for model in client.models.list()][:2] == [world.name, f"{world.name}-desk"]
        first = client.responses.create(
            model=world.name, input=plan(LOOK, ["say", "Delivered."]), instructions="Be brief."
        )
        call, result, _ = first.output
        assert (first.status, first.output_text, first.usage.total_tokens) == ("completed", "Delivered.", 240)
        assert (call.name, json.loads(call.arguments), call.call_id) == (*LOOK, result.call_id)
        assert "Be brief." in world.llm.requests[-1].system
        assert client.responses.retrieve(first.id) == first

        events = list(client.responses.create(input="And now?", previous_response_id=first.id, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "ok"
        assert events[-1].response.metadata["session_id"] == first.metadata["session_id"]
        assert world.llm.requests[-1].items[2]["content"] == "Delivered."
        assert re.match(
            r"And now\?.*get_order.*delivered", world.llm.requests[-1].items[3]["content"], re.DOTALL
        )
        assert "Be brief." not in world.llm.requests[-1].system
        assert (
            list(client.responses.retrieve(events[0].response.id, stream=True, starting_after=2))
            == events[3:]
        )

        history = [("developer", "In Dutch."), ("user", "Hi"), ("assistant", "Hallo"), ("user", plan(LOOK))]
        messages = [{"role": role, "content": text} for role, text in history]
        with client.responses.stream(
            model="gpt-x", input=messages, temperature=0, metadata={"a": "b"}
        ) as stream:
            last = stream.get_final_response()
        assert ("delivered" in last.output_text, last.model) == (True, world.name)
        assert {
            "requested_model": "gpt-x",
            "ignored_fields": ["temperature"],
            "a": "b",
        }.items() <= last.metadata.items()
        assert [item["content"] for item in world.llm.requests[-1].items[1:3]] == ["Hi", "Hallo"]
        assert len(client.responses.input_items.list(last.id).data) == 4
        client.responses.delete(last.id)
        with pytest.raises(openai.NotFoundError) as gone:
            client.responses.retrieve(last.id)
        assert gone.value.code == "response_not_found"


def test_each_agent_is_a_harness_and_one_with_no_planner_asks_a_person(world, uhp):
    bank, desk, *_ = (harness["id"] for harness in uhp.get("/harnesses")["harnesses"])
    asking = uhp.run("Help", metadata={"harness_id": desk}, instructions="Be brief.")

    assert (asking["metadata"]["ignored_fields"], asking["output"][-1]["kind"]) == (
        ["instructions"],
        "free_text",
    )
    assert code_of(uhp.post("More", asking, metadata={"harness_id": bank})) == (409, "harness_mismatch")
    assert text_of(uhp.reply(asking, "Handled.").json()) == "Handled."
    assert uhp.run("Help", model=f"{world.name}-desk")["metadata"]["harness_id"] == desk
    assert "workspace: true" in uhp.post([inline("a", b"")], metadata={"harness_id": desk}).text
    assert code_of(uhp.post("Help", metadata={"harness_id": "chrn_nobody"})) == (404, "harness_not_found")

    newer = uhp.get(f"/sessions?harness={desk}&limit=1")
    older = uhp.get(f"/sessions?harness={desk}&limit=1&cursor={newer['next_cursor']}")
    assert [page["sessions"][0]["status"] for page in (newer, older)] == ["incomplete", "completed"]
    assert (older["sessions"][0]["id"], older["next_cursor"]) == (asking["metadata"]["session_id"], None)


def test_one_job_spans_its_questions_and_approvals_under_the_inboxs_roles(world, uhp):
    clerk, finance = world.client.keys_create("clerk"), world.client.keys_create("finance", roles=["finance"])
    question = uhp.run(plan(["ask", "Which order?"], refund("A-7"), refund("A-8")), key=clerk)
    assert (question["incomplete_details"], text_of(question)) == (
        {"reason": "input_required"},
        "Which order?",
    )
    assert code_of(uhp.reply(question, " ")) == (422, "input_response_invalid")

    first = uhp.reply(question, "A-7", key=clerk).json()
    assert (first["output"][-1]["kind"], '"order_id": "A-7"' in first["output"][-1]["prompt"]) == (
        "confirm",
        True,
    )
    assert code_of(uhp.reply(first, "yes", key=clerk)) == (403, "insufficient_scope")
    assert code_of(uhp.reply(first, "sure", key=finance)) == (422, "input_response_invalid")
    assert code_of(uhp.reply(first | {"id": question["id"]}, "yes", key=finance)) == (
        409,
        "input_not_pending",
    )
    assert ("A-7", 1900) not in world.bank.payments

    once = {"key": finance, "headers": {"Idempotency-Key": "the-approval"}}
    second = uhp.reply(first, "yes", **once).json()
    assert uhp.reply(first, "yes", **once).json() == second
    # The first consent is spent, and does not reach the call that waits now.
    assert code_of(uhp.reply(first, "yes", key=finance)) == (409, "input_not_pending")
    last = uhp.reply(second, "no", key=finance).json()

    assert (last["status"], text_of(last).startswith("Rejected by finance")) == ("completed", True)
    assert [order for order, _ in world.bank.payments if order in ("A-7", "A-8")] == ["A-7"]
    assert len({each["metadata"]["job_id"] for each in (question, first, second, last)}) == 1
    assert uhp.get(f"/responses/{first['id']}") == first
    turns = uhp.get(f"/sessions/{last['metadata']['session_id']}/turns")["turns"]
    assert [turn["user"] for turn in turns[1:]] == ["A-7", "yes", "no"]


def test_a_request_that_is_settled_elsewhere_leads_to_the_response_that_follows(world, uhp):
    asking = uhp.run(plan(refund("A-9")))
    world.client.approve(asking["output"][-1]["twogear"]["item"])
    late = uhp.reply(asking, "no")
    following = uhp.ended(late.json()["error"]["detail"]["response_id"])
    assert code_of(late) == (409, "input_not_pending")
    assert (following["previous_response_id"], json.loads(text_of(following))) == (
        asking["id"],
        {"paid": 1900},
    )

    expiring = uhp.run(plan(["find_refund", {"order_id": "A-9"}]), following)
    assert (
        'refund({"order_id": "A-9", "cents": 1900}) succeeded' in world.llm.requests[-1].items[2]["content"]
    )
    until(lambda: world.client.show(expiring["metadata"]["job_id"]).status == "completed")
    assert code_of(uhp.reply(expiring, "yes")) == (410, "input_request_expired")

    dropped = uhp.run(plan(refund("A-10")), expiring)
    assert uhp.http("POST", f"/responses/{dropped['id']}/cancel").json() == dropped
    moved_on = uhp.run("Never mind", dropped)
    assert moved_on["metadata"]["voided_input_requests"] == [dropped["output"][-1]["id"]]
    assert code_of(uhp.reply(dropped, "yes")) == (409, "input_not_pending")
    assert ("A-10", 1900) not in world.bank.payments


def test_files_neither_slip_in_with_an_approval_nor_cost_a_waiting_job_when_they_are_refused(world, uhp):
    asking = uhp.run(plan(write("a", "Shown"), refund("A-12")))
    yes = {"type": "input_response", "input_request_id": asking["output"][-1]["id"], "answer": "yes"}

    assert code_of(uhp.post([yes, inline("a", b"Swapped")], asking)) == (422, "input_response_invalid")
    assert code_of(uhp.post(attached("Instead", inline("a/b", b"")), asking)) == (400, "invalid_input")
    assert uhp.post([yes], asking).json()["status"] == "completed"


def test_odd_text_is_answered_or_refused_and_can_be_read_back(uhp):
    def post(**body):
        return uhp.http("POST", "/responses", content=json.dumps(body), headers=json_type)

    odd, json_type = "a\0\ud800", {"Content-Type": "application/json"}
    context = {odd: [odd, 10**400]}
    asking = post(input=plan(["ask", odd]) + odd, instructions=odd, metadata={"context": context}).json()
    item = {"type": "input_response", "input_request_id": asking["output"][-1]["id"], "answer": odd}
    for body in (
        {"input": [item | {"input_request_id": odd}], "previous_response_id": asking["id"]},
        {"input": [{"type": "input_file", "file_id": odd}]},
        {"input": [{"type": "input_file", "file_data": f"data:{odd},{odd}"}]},
        {"input": "Go", "previous_response_id": odd},
        {"input": "Go", "metadata": {"harness_id": odd}},
    ):
        assert 400 <= post(**body).status_code < 500, body
    done = post(input=[item], previous_response_id=asking["id"], model=odd).json()
    assert post(input=odd, previous_response_id=done["id"]).json()["status"] == "completed"
    assert uhp.get(f"/sessions/{done['metadata']['session_id']}/turns")["turns"][1]["user"] == odd
    assert post(input="Go", metadata={odd: odd}, **{odd: 1}).status_code in (200, 400)


def test_whoever_started_a_task_cannot_approve_its_call(world, uhp):
    starter, other = (world.client.keys_create(name, roles=["finance"]) for name in ("starter", "other"))
    asking = uhp.run(plan(refund("A-13")), key=starter)

    assert code_of(uhp.reply(asking, "yes", key=starter)) == (403, "insufficient_scope")
    assert uhp.reply(asking, "yes", key=other).json()["status"] == "completed"


def test_two_approvals_are_two_responses_and_a_retry_is_another(world, uhp):
    name, sections = f"{world.name}-two", {"system2": {"model": "scripted", "base_url": world.llm.url}}
    tools = [
        *world.bank.functions()[:2],
        {"refund": {"approval": {"count": 2}}, "get_order": {"effect": "read"}},
    ]
    world.stack.work_for(
        twogear.Agent(name, system1={"mode": "off"}, tools=tools, budget={"steps": 1}, **sections)
    )
    ann, bob = world.client.keys_create("ann"), world.client.keys_create("bob")
    first = uhp.run(plan(refund("A-14"), LOOK), model=name)
    second = uhp.reply(first, "yes", key=ann).json()
    assert "1 of 2 approvals" in second["output"][-1]["prompt"]
    assert uhp.reply(first, "yes", key=bob).json()["error"]["detail"] == {"response_id": second["id"]}
    stopped = uhp.reply(second, "yes", key=bob).json()

    world.client.wait(world.client.retry(stopped["metadata"]["job_id"], budget={"steps": 5}))
    turns = uhp.get(f"/sessions/{first['metadata']['session_id']}/turns")["turns"]
    assert [turn["status"] for turn in turns] == ["incomplete"] * 3 + ["completed"]
    assert [uhp.get(f"/responses/{each['id']}") for each in (second, stopped)] == [second, stopped]


def test_text_format_gives_an_answer_that_fits_its_schema(world, uhp, monkeypatch):
    class Total(BaseModel):
        cents: int

    said = [answer('{"cents": "many"}'), answer('{"cents": 1900}')]
    monkeypatch.setattr(world.llm, "script", lambda seen: said.pop(0))
    with uhp.openai() as client:
        parsed = client.responses.parse(model=world.name, input="How much?", text_format=Total)

    assert (parsed.output_parsed, "ignored_fields" in parsed.metadata) == (Total(cents=1900), False)
    for wrong in (
        {"type": "json_schema"},
        {"type": "json_schema", "schema": {"type": "nothing"}},
        {"type": "xml"},
    ):
        assert uhp.post("Go", text={"format": wrong}).json()["error"]["param"].startswith("text.format.")


def test_a_conversations_storage_grows_in_step_with_its_turns(world, uhp):
    sizes, last = {}, None
    for turn in range(1, 21):
        last = uhp.run(f"Turn {turn}: {'words ' * 300}", last)
        stored = """SELECT sum(octet_length(body)) FROM content JOIN jobs ON chain = uid
                    WHERE conversation = (SELECT conversation FROM jobs WHERE id = $1)"""
        if turn in (2, 20):
            sizes[turn] = world.sql(stored, last["metadata"]["job_id"])[0][0]

    assert sizes[20] < 11 * sizes[2] and "Turn 17:" in json.dumps(world.llm.requests[-1].body)


def test_an_unknown_outcome_is_a_choice(world, uhp, monkeypatch):
    monkeypatch.setattr(world.bank, "after", lambda: 1 / 0)
    unsure = uhp.reply(uhp.run(plan(refund("A-11"))), "yes").json()

    assert [option["id"] for option in unsure["output"][-1]["options"]] == ["done", "retry", "failed"]
    settled = uhp.reply(unsure, "done").json()
    assert settled["output"][0]["call_id"] == unsure["output"][0]["call_id"]
    assert (settled["status"], world.bank.payments.count(("A-11", 1900))) == ("completed", 1)


def test_a_remote_harnesss_progress_and_question_come_through(world, uhp):
    bank = {"url": world.stack.url, "api_key": KEY}
    planner = {"model": "scripted", "base_url": world.llm.url}
    sections = {"system2": planner, "harnesses": {"bank": bank}, "tools": {"bank": {"approval": "none"}}}
    world.stack.work_for(twogear.Agent(f"{world.name}-boss", system1={"mode": "off"}, **sections))
    asking = uhp.run(plan(["bank", {"task": plan(LOOK, ["ask", "Which?"])}]), model=f"{world.name}-boss")

    assert asking["output"][1]["summary"][0]["text"].startswith("bank: calls get_order(")
    assert (text_of(asking), asking["usage"]["total_tokens"]) == ("Which?", 3 * 120)
    assert uhp.run("Never mind", asking)["metadata"]["voided_input_requests"] == [asking["output"][-1]["id"]]
    told = world.llm.requests[-1].items[2]["content"]
    assert (told.startswith("[On record: bank("), "not to its end" in told) == (True, True)


def test_a_background_task_keeps_its_session_busy_until_it_is_cancelled(world, uhp):
    running = uhp.run(
        plan(LOOK, ["wait", "cancel"]), background=True, metadata={"context": {"customer": "c-1"}}
    )
    until(lambda: len(uhp.get(f"/responses/{running['id']}")["output"]) == 2)
    assert code_of(uhp.post("More", running)) == (409, "session_busy")

    cancelled = uhp.http("POST", f"/responses/{running['id']}/cancel").json()
    uhp.doors["cancel"].set()
    assert (running["status"], cancelled["status"], len(cancelled["output"])) == (
        "in_progress",
        "cancelled",
        2,
    )
    asking = uhp.run(plan(["ask", "Why?"]), running)
    assert "c-1" in json.dumps(world.llm.requests[-1].body)
    assert (
        uhp.http("POST", f"/sessions/{asking['metadata']['session_id']}/cancel").json()["status"]
        == "cancelled"
    )


def test_budgets_only_tighten_and_a_failure_is_a_response(world, uhp):
    both = plan(LOOK, ["get_order", {"order_id": "A-2"}])
    stepped = uhp.run(both, max_step=1)
    assert (stepped["incomplete_details"], len(stepped["output"])) == ({"reason": "max_steps"}, 2)
    assert uhp.run(both, max_output_tokens=30)["incomplete_details"] == {"reason": "budget_tokens"}
    assert uhp.run(plan(["wait", "late"]), timeout_seconds=1)["incomplete_details"] == {"reason": "timeout"}
    uhp.doors["late"].set()
    endless = plan(*(["get_order", {"order_id": f"A-{number}"}] for number in range(25)))
    assert len(uhp.run(endless, max_step=1000)["output"]) == 2 * 20

    failed = uhp.run(plan(["fail", 400]))
    assert (failed["status"], failed["error"]["code"]) == ("failed", "provider_error")
    assert "127.0.0.1" not in json.dumps(failed)
    replayed = world.client.replay(job=stepped["metadata"]["job_id"])
    assert (replayed.decisions, replayed.changed, replayed.skipped) == (1, [], {})


def test_a_response_that_is_slow_to_store_has_one_creation_time(uhp, monkeypatch):
    note = responses.note_request

    async def slowly(*given, **named):
        await asyncio.sleep(1)
        return await note(*given, **named)

    monkeypatch.setattr(responses, "note_request", slowly)
    first = uhp.run("Once")

    assert uhp.get(f"/responses/{first['id']}") == first


def test_one_key_sent_many_times_at_once_is_one_job(world, uhp):
    before = len(world.client.jobs())
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: uhp.run("Once", headers={"Idempotency-Key": "once"}), range(6)))

    assert (answers, answers[0]["status"]) == ([answers[0]] * 6, "completed")
    assert len(world.client.jobs()) == before + 1


def test_files_go_in_and_out_and_stay_with_their_session(world, uhp):
    everything = bytes(range(256))
    with uhp.openai() as client:
        upload = client.files.create(file=("data.bin", everything), purpose="user_data")
    parts = (inline("in/a.txt", b"Alpha"), {"type": "input_file", "file_id": upload.id})
    first = uhp.run(
        attached(plan(write("page.html", "<b>é</b>"), ["read_file", {"path": "in/a.txt"}]), *parts)
    )
    assert (text_of(first), "data.bin" in world.llm.requests[-1].goal) == ("Alpha", True)

    (cited,) = first["output"][-1]["content"][0]["annotations"]
    page = uhp.http("GET", cited["download_url"].partition("/v1")[2])
    assert (page.content, page.headers["X-Content-Type-Options"]) == ("<b>é</b>".encode(), "nosniff")
    assert page.headers["Content-Disposition"].startswith("attachment")
    assert text_of(uhp.run(plan(["read_file", {"path": "page.html"}]), first)) == "<b>é</b>"
    assert "has no file" in text_of(uhp.run(plan(["read_file", {"path": "page.html"}])))
    session = f"/sessions/{first['metadata']['session_id']}/files"
    assert [file["filename"] for file in uhp.get(session)["files"]] == ["data.bin", "in/a.txt", "page.html"]
    assert (
        zipfile.ZipFile(io.BytesIO(uhp.http("GET", f"{session}/archive").content)).read("data.bin")
        == everything
    )
    assert code_of(uhp.http("POST", "/files", files={"file": bytes(MAX_FILE_BYTES + 1)})) == (
        413,
        "file_too_large",
    )
    assert code_of(uhp.http("POST", "/files", files={"file": ("../a", b"")})) == (400, "invalid_input")


def test_bad_input_names_its_field_and_starts_nothing(world, uhp):
    before, answer = (
        world.client.jobs(),
        {"type": "input_response", "input_request_id": "inreq_1", "answer": "yes"},
    )
    for given, fields, param in (
        (" ", {}, "input"),
        (7, {}, "input"),
        ("Go", {"max_step": 0}, "max_step"),
        ("Go", {"stream": "yes"}, "stream"),
        ([{"type": "resume"}], {}, "input[0]"),
        ([answer], {}, "previous_response_id"),
        ([answer, answer], {}, "input[1]"),
        ([inline("../a", b"")], {}, "input[0].filename"),
        ([inline("a", b"1"), inline("./a", b"2")], {}, "input"),
        ([inline("a", b"1"), inline("a/b", b"2")], {}, None),
        ([{"type": "input_image", "image_url": f"{world.llm.url}/a.png"}], {}, "input[0].image_url"),
        ("Go", {"headers": {"Last-Event-ID": "3"}}, "Last-Event-ID"),
    ):
        refused = uhp.post(given, **fields)
        assert (*code_of(refused), refused.json()["error"]["param"]) == (400, "invalid_input", param)
    assert [job.id for job in world.client.jobs()] == [job.id for job in before]


def test_erasing_a_job_erases_each_copy_of_its_text(world, uhp):
    def tables_with(text):
        tables = [row[0] for row in world.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'")]
        query = "SELECT 1 FROM {} found WHERE strpos(found::text, $1) + strpos(found::text, $2) > 0"
        return {table for table in tables if world.sql(query.format(table), text, text.encode().hex())}

    kept = uhp.run(plan(write("kept.txt", "Stays")))
    upload = uhp.http("POST", "/files", files={"file": ("SECRET.txt", b"SECRET")}).json()
    given = attached(plan(write("out.txt", "SECRET")), {"type": "input_file", "file_id": upload["id"]})
    options = {"instructions": "SECRET", "metadata": {"SECRET": 1}, "headers": {"Idempotency-Key": "SECRET"}}
    secret = uhp.run(given, kept, **options)
    later = uhp.run(plan(["ask", "More?"]), secret)
    assert tables_with("SECRET") == {"content", "workspace_files", "uploads", "requests"}
    with pytest.raises(Conflict, match="later job of its conversation"):
        world.client.audit_erase(secret["metadata"]["job_id"])

    uhp.reply(later, "No")
    world.client.audit_erase(secret["metadata"]["job_id"])

    assert (tables_with("SECRET"), world.client.audit_verify().ok) == (set(), True)
    assert code_of(uhp.http("GET", f"/responses/{later['id']}")) == (404, "response_not_found")
    assert code_of(uhp.post(given, kept, **options)) == (404, "response_not_found")
    assert json.loads(text_of(uhp.run(plan(["list_files", {}]), kept))) == [{"path": "kept.txt", "bytes": 5}]


def test_every_route_keeps_a_second_tenant_out(world, uhp):
    upload = uhp.http("POST", "/files", files={"file": ("PRIVATE.txt", b"PRIVATE")}).json()
    mine = uhp.run(
        plan(write("PRIVATE", "PRIVATE"), ["ask", "PRIVATE?"]), headers={"Idempotency-Key": "same"}
    )
    (cited,) = mine["output"][-2]["content"][0]["annotations"]
    names = mine["metadata"] | cited | {"response_id": mine["id"]}
    answer = {"type": "input_response", "input_request_id": mine["output"][-1]["id"], "answer": "Mine"}
    attempts = {
        "GET /uhp": [({}, 200)],
        "GET /harnesses": [({}, 200)],
        "GET /harnesses/{harness_id}": [({}, 200)],
        "GET /harnesses/{harness_id}/models": [({}, 200)],
        "GET /models": [({}, 200)],
        "POST /responses": [
            ({"json": {"input": "Go", "previous_response_id": mine["id"]}}, 404),
            ({"json": {"input": [answer], "previous_response_id": mine["id"]}}, 404),
            ({"json": {"input": [{"type": "input_file", "file_id": upload["id"]}]}}, 404),
            ({"json": {"input": "Go"}, "headers": {"Idempotency-Key": "same"}}, 200),
        ],
        "GET /responses/{response_id}": [({}, 404), ({"params": {"stream": True}}, 404)],
        "GET /responses/{response_id}/input_items": [({}, 404)],
        "POST /responses/{response_id}/cancel": [({}, 404)],
        "DELETE /responses/{response_id}": [({}, 404)],
        "GET /sessions": [({}, 200), ({"params": {"cursor": names["session_id"]}}, 400)],
        "GET /sessions/{session_id}": [({}, 404)],
        "GET /sessions/{session_id}/turns": [({}, 404)],
        "POST /sessions/{session_id}/cancel": [({}, 404)],
        "GET /sessions/{session_id}/files": [({}, 404)],
        "GET /sessions/{session_id}/files/archive": [({}, 404)],
        "POST /files": [({"files": {"file": b""}}, 200)],
        "DELETE /files/{file_id}": [({}, 404)],
        "GET /containers/{container_id}/files/{file_id}/content": [({}, 404)],
        "GET /containers/{container_id}/files/{file_id}/pdf": [({}, 404)],
    }
    paths = httpx2.get(f"{world.stack.url}/api/openapi.json", timeout=60).json()["paths"]
    assert set(attempts) == {
        f"{method.upper()} {path.removeprefix('/v1')}"
        for path, methods in paths.items()
        for method, operation in methods.items()
        if "Unified Harness Protocol" in operation.get("tags", ())
    }
    key = world.client.keys_create("intruder", tenant="other", roles=["admin", "finance"])
    for route, cases in attempts.items():
        method, path = route.format(
            **names | ({"file_id": upload["id"]} if "DELETE" in route else {})
        ).split()
        for options, status in cases:
            if path != "/uhp":
                assert code_of(uhp.http(method, path, "wrong", **options)) == (401, "invalid_credential"), (
                    route
                )
            response = uhp.http(method, path, key, **options)
            assert (response.status_code, "PRIVATE" in response.text) == (status, False), route

    assert code_of(httpx2.get(f"{world.stack.url}/v1/sessions", timeout=60)) == (401, "missing_credential")
    assert text_of(uhp.reply(mine, "Still mine").json()) == "Still mine"
    assert uhp.http("DELETE", f"/files/{upload['id']}").json()["deleted"]
