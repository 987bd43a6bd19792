"""POST /v1/systemone, through typesafe-sdk."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import onnx
import pytest
import rfc8785
from typesafe_sdk import Box, Choice, Noul, RetryPolicy, Score, TypeSafeAPIError, TypeSafeClient

import twogear
from tests.support.commands import Shell
from tests.support.world import KEY, World, until, with_system1
from twogear.api.systemone import recorder
from twogear.engine.errors import ConfigError, Unavailable
from twogear.learning.train.questions import train_question
from twogear.settings import read_settings
from twogear.store.learning import questions
from twogear.system1.encoder.model import Encoder, load_encoder, silently
from twogear.system1.questions.entailment import EntailmentFiles
from twogear.system1.questions.files import QuestionFolder

# Nothing in these names says what they mean, so only a trained head can get them right.
DESK = {"type": "choice", "instructions": "Which desk?", "criteria": {"north": None, "south": None}}
URGENCY = {"type": "score", "criteria": ["calm", "soon", "now"]}
THINGS = ["kettle", "lamp", "chair", "blanket", "monitor", "bicycle", "printer", "jacket", "sofa", "camera"]
DESK_ROWS = [
    (text.format(thing), label)
    for thing in THINGS
    for text, label in [
        ("You charged me twice for the {}", "north"),
        ("The invoice for my {} is wrong", "north"),
        ("When will my {} arrive?", "south"),
        ("The courier lost my {}", "South"),
    ]
]
URGENCY_ROWS = [
    (text.format(thing), label)
    for thing in THINGS[:4]
    for text, label in [
        ("No hurry with the {}", 0),
        ("I need the {} this week", "soon"),
        ("My {} is on fire", 2),
    ]
]
TOPIC = Choice(
    criteria={"billing": "payments and invoices", "weather": None, "cooking": {"about": "recipes"}}
)


def files_for(folder, name, question, rows):
    (folder / f"{name}.json").write_text(json.dumps(question))
    (folder / f"{name}.csv").write_text("Text;Label\n" + "".join(f"{text};{label}\n" for text, label in rows))
    return folder / f"{name}.json", folder / f"{name}.csv"


def train(folder, name, question, rows):
    files, options = files_for(folder, name, question, rows), {"encoder": None, "max_error": 0.05}
    return train_question(*files, None, folder / name, read_settings().cache, progress=silently, **options)


def client_of(world, key=KEY, **options):
    sdk = TypeSafeClient(
        api_key=key, base_url=world.stack.url, retry=RetryPolicy(max_retries=0), timeout=60, **options
    )
    return world._running.enter_context(sdk)


def raw_answers(response):
    return response.raw_http_response.json()["answers"]


def recorded(client):
    batches = [record for record in client.audit_show() if record.kind == "questions_answered"]
    return [entry for record in batches for entry in record.data["requests"]]


def entry_of(client, response):
    (entry,) = until(
        lambda: [each for each in recorded(client) if response.request_id.startswith(each["id"])]
    )
    return entry


def refusal(ask):
    with pytest.raises(TypeSafeAPIError) as caught:
        ask()
    return caught.value.status, str(caught.value)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    question, rows = files_for(folder, "desk", DESK, DESK_ROWS)
    assert Shell(folder).json("train", "--question", question, "--examples", rows, "--out", "desk")[
        "calibrated"
    ]
    assert not train(folder, "urgency", URGENCY, URGENCY_ROWS)["calibrated"]
    return folder


@pytest.fixture(scope="module")
def served(services, trained):
    with World(services, trained) as world:
        options = with_system1()
        options["system1"]["questions"] = {"desk": "desk", "urgency": "urgency"}
        world.start(**options)
        yield world


def test_the_sdk_gets_trained_and_described_answers_from_the_encoder_that_jobs_use(served, monkeypatch):
    monkeypatch.setattr(Encoder, "__init__", lambda *_: pytest.fail("a second encoder was loaded"))
    sdk = client_of(served)
    asked = {
        "desk": Choice(instructions="which  desk?", criteria={"south": None, "north": None}),
        "urgency": Score(criteria=URGENCY["criteria"]),
        "topic": TOPIC,
        "money": Noul(instructions="Is this about a double payment?"),
        "sport": Noul(criteria={"true": "The text is about football."}),
        "mood": Score(criteria=["a happy customer", {"about": "a double payment"}]),
        "only": Choice(criteria={"one": None}),
    }
    # Over 1,024 bytes, so that the SDK compresses it.
    response = sdk.system_one(
        state={"message": "I paid twice for my last purchase" + " " * 1100}, questions=asked
    )

    desk, topic, mood = response.choices["desk"], response.choices["topic"], response.scores["mood"]
    assert (desk.choice, topic.choice, response.choices["only"].confidence) == ("north", "billing", 1)
    assert sum(topic.probabilities.values()) == pytest.approx(1, abs=1e-5)
    assert desk.confidence == pytest.approx(2 * desk.probabilities["north"] - 1, abs=1e-5)
    assert response.nouls["money"].noul > 0.5 > response.nouls["sport"].noul
    assert mood.score == pytest.approx(mood.probabilities[1], abs=1e-5) and mood.score > 0.5
    assert mood.legend[1] == {"about": "a double payment"}
    marks = {name: (each["source"], each["calibrated"]) for name, each in raw_answers(response).items()}
    assert marks == dict.fromkeys(asked, ("descriptions", False)) | {
        "desk": ("trained", True),
        "urgency": ("trained", False),
    }
    assert response.model.startswith(f"{served.name}@") and response.usage.input_tokens == 11

    pinned = sdk.system_one(state="Our oven is on fire", questions=asked, model=response.model)
    assert pinned.scores["urgency"].score > 1.5
    assert {"twogear", "jev-latest"} <= {model.name for model in sdk.models.list().models}


def test_the_end_of_a_long_state_is_read_and_the_router_answers_as_tool(served):
    sdk = client_of(served)
    state = "The committee met again and noted the minutes. " * 150 + "Rain and storms are forecast. " * 20
    assert sdk.system_one(state=state, questions={"topic": TOPIC}).choices["topic"].choice == "weather"

    tools = dict.fromkeys(["get_order", "refund", "find_refund", "none_of_these"])
    for text, tool in [
        ("Where is order A-77?", "get_order"),
        ("How tall is the Eiffel tower?", "none_of_these"),
    ]:
        response = sdk.system_one(state=text, questions={"tool": Choice(criteria=tools)})
        assert (response.choices["tool"].choice, raw_answers(response)["tool"]["source"]) == (tool, "router")
    other = sdk.system_one(
        state="Where is it?", questions={"tool": Choice(criteria={"saw": None, "drill": None})}
    )
    assert raw_answers(other)["tool"]["source"] == "descriptions"


@pytest.mark.parametrize(
    ("change", "status", "said"),
    [
        (
            {"questions": {"desk": Choice(criteria={"north": None, "east": None})}},
            400,
            "options north, south",
        ),
        ({"questions": {"desk": DESK | {"instructions": "Which desk is wrong?"}}}, 400, "the instructions"),
        ({"questions": {"desk": Noul(instructions="North?")}}, 400, "as a `choice` question"),
        ({"questions": {"urgency": Score(criteria=["now", "soon", "calm"])}}, 400, "described as 'calm'"),
        ({"questions": {"where": Box(instructions="The cat")}}, 400, "reads text only"),
        ({"questions": {"many": Choice(criteria=dict.fromkeys(map(str, range(256))))}}, 400, "255 options"),
        ({"questions": {"blank": Noul(instructions=" ")}}, 400, "asks nothing"),
        ({"state": "word " * 7000}, 400, "32,000 characters"),
        ({"questions": {"big": Noul(instructions="x" * 2**20)}}, 413, "1 MiB"),
        ({"model": "gpt"}, 404, "Use one of: twogear"),
        ({"model": "twogear@0123"}, 404, "no longer served"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_its_cause(served, change, status, said):
    request = {"state": "Hello", "questions": {"topic": TOPIC}} | change
    found = refusal(lambda: client_of(served).system_one(**request))
    assert found[0] == status and said in found[1]


def test_images_strangers_and_odd_text(served):
    def post(key=KEY, **options):
        headers = {"Authorization": f"Bearer {key}"} | options.pop("headers", {})
        return httpx2.post(f"{served.stack.url}/v1/systemone", headers=headers, timeout=60, **options)

    body = {
        "model": "jev-latest",
        "state": "x",
        "questions": {"q": {"type": "noul", "instructions": "A cat?"}},
    }
    assets = {"assets": {"x": {"type": "image", "format": "png", "data_base64": "AAAA"}}}
    for response in (post(json=body | assets), post(files={"request": json.dumps(body), "x": b"\x89PNG"})):
        assert (response.status_code, response.json()["error"]["code"]) == (400, "twogear_images_unsupported")
    assert post("wrong", json=body).status_code == 401

    odd = {"type": "choice", "criteria": {"": None, "\0": "\ud800", "_": [[], {}]}}
    for state in ("", "\ud800\0", [], {"n": 10**30}, "猫" * 3000, "x" * 9000):
        content = json.dumps(body | {"state": state, "questions": {"\0": odd, "desk": DESK}})
        assert post(content=content, headers={"Content-Type": "application/json"}).status_code == 200


def test_answers_are_in_the_askers_register_alone_with_no_text_and_halting_stops_them(served):
    key = served.client.keys_create("asker", tenant="other", roles=["admin"])
    other, sdk = served.client_with(key), client_of(served, key)
    asked = {
        "desk": DESK,
        "private name": {"type": "choice", "criteria": {"rain": None, "lost parcel": None}},
    }
    response = sdk.system_one(state="The courier lost my diary", questions=asked)

    entry = entry_of(other, response)
    covered = rfc8785.dumps([response.request_id, "The courier lost my diary", asked])
    assert (entry["by"], entry["digest"]) == ("asker", hashlib.sha256(covered).hexdigest())
    assert (entry["answers"][0]["answer"], entry["answers"][1]["option"]) == ("south", 1)
    stored = str(served.sql("SELECT data FROM audit"))
    assert not any(text in stored for text in ("diary", "private name", "lost parcel", response.request_id))
    assert entry["id"] not in [each["id"] for each in recorded(served.client)]
    assert other.audit_verify().ok

    def status(client):
        try:
            return client.system_one(state="Hello", questions={"topic": TOPIC}).raw_http_response.status_code
        except TypeSafeAPIError as error:
            return error.status

    other.halt(system1=True, tenant="other")
    until(lambda: status(sdk) == 503)
    assert status(client_of(served)) == 200


def tiny_entailment_model(folder, encoder):
    """Its second label is high for a statement that has the word "cooking", whatever the text."""
    table = np.zeros((30522, 3), np.float32)
    table[json.loads(encoder.tokenizer.read_bytes())["model"]["vocab"]["cooking"], 1] = 200
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (int64[1, N] input_ids, int64[1, N] token_type_ids) => (float[1, 3] logits) <int64[1] axis = {1}> {
            statement = Mul(input_ids, token_type_ids)
            scores = Gather(table, statement)
            logits = ReduceSum<keepdims = 0>(scores, axis)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    shutil.copy(encoder.tokenizer, folder)
    (folder / "config.json").write_text(json.dumps({"id2label": {0: "neutral", 1: "ENTAILMENT", 2: "other"}}))


def test_a_server_with_no_worker_finds_the_models_in_postgres(world, trained):
    world.start(worker=False)
    alone = client_of(world).system_one(state="I paid twice", questions={"desk": DESK})
    assert alone.model.startswith("twogear@") and raw_answers(alone)["desk"]["source"] == "descriptions"

    shutil.copytree(trained / "desk", world.folder / "desk")
    tiny_entailment_model(world.folder / "nli", load_encoder(None, world.settings.cache))
    world.start(system1={"questions": {"desk": "desk"}, "entailment": "nli"})
    world.stack.work_for(twogear.Agent(f"{world.name}-second", system1={"mode": "off"}))
    (world.folder / "nli" / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match="has no `entailment`"):
        EntailmentFiles.find(str(world.folder / "nli"), world.settings.cache)
    for name in ("desk", "nli"):
        shutil.rmtree(world.folder / name)

    world.start(worker=False)
    request = {"state": "I paid twice", "questions": {"desk": DESK, "topic": TOPIC}}
    assert "Give an agent's name" in refusal(lambda: client_of(world).system_one(**request))[1]
    response = client_of(world, model=world.name).system_one(**request)
    found = {name: (each["source"], each["choice"]) for name, each in raw_answers(response).items()}
    assert found == {"desk": ("trained", "north"), "topic": ("entailment", "cooking")}


def test_no_answer_goes_unrecorded_through_an_outage_a_full_buffer_or_a_shutdown(world, monkeypatch):
    def ask(sdk):
        return sdk.system_one(state="Rain is coming", questions={"topic": TOPIC}).request_id[:20]

    world.start(worker=False)
    with ThreadPoolExecutor(8) as pool:
        given = list(pool.map(ask, [client_of(world)] * 40))
    world.start(worker=False)
    assert sorted(entry["id"] for entry in recorded(world.client)) == sorted(given)

    record, database, committed = questions.record, world.stack._service.database, []

    async def commit_unseen_then_fail(connection, batch, *, again):
        if not committed:
            await record(connection, batch, again=again)
            await database.commit(connection)
            committed.append(batch)
        raise Unavailable("Postgres is down.")

    with monkeypatch.context() as outage:
        outage.setattr(questions, "record", commit_unseen_then_fail)
        outage.setattr(recorder, "CAPACITY", 3)
        outage.setattr(recorder, "PARTING_SECONDS", 0.1)
        sdk = client_of(world)
        given.append(ask(sdk))
        until(lambda: committed)
        given += [ask(sdk), ask(sdk)]
        status, message = refusal(lambda: ask(sdk))
        assert status == 503 and "waiting to be recorded" in message
        world.stop()

    spool = world.settings.home / "unrecorded"
    assert any(spool.iterdir())
    world.start(worker=False)
    until(lambda: not any(spool.iterdir()))
    assert sorted(entry["id"] for entry in recorded(world.client)) == sorted(given)
    assert world.client.audit_verify().ok


def test_training_and_measuring_a_question_name_each_mistake(trained, tmp_path):
    rows = [
        {"state": {"message": "Wrong sum on the bill"}, "label": "north"},
        {"text": "Late parcel", "label": "south"},
    ]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert Shell(tmp_path).json("eval", "new.jsonl", "--model", trained / "desk")["accuracy"] == 1

    spam = {"type": "noul", "instructions": "Is it spam?"}
    rows = [
        ("Win a prize", "yes"),
        ("Cheap pills", "TRUE"),
        ("See you at noon", 0),
        ("Minutes attached", "no"),
    ]
    assert (
        train(tmp_path, "spam", spam, rows)["version"] == train(tmp_path, "spam", spam, rows[::-1])["version"]
    )
    for question, labelled, said in [
        (spam, rows[:3], "'false' has fewer than two"),
        (spam, [*rows, ("Hello", "maybe")], "csv:6: the label 'maybe' is no option"),
        (spam, [], "has no rows"),
        ({"type": "box"}, rows, "`type` is wrong"),
        ({"type": "score", "criteria": ["one"]}, rows, "nothing to learn"),
    ]:
        with pytest.raises(ConfigError, match=said):
            train(tmp_path, "bad", question, labelled)
    (tmp_path / "spam" / "head.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigError, match="does not match its checksum"):
        QuestionFolder.load(tmp_path / "spam")
