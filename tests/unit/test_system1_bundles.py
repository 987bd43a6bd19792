"""Fitting, bundles and the embedded class, on the real encoder. The requests here are model-labelled."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import twogear
from tests.support.desk import PARKING, ROWS, TOOLS, write_rows
from twogear.engine.errors import ConfigError
from twogear.learning.train.bundles import train
from twogear.serving.loading import load_system1
from twogear.settings import read_settings
from twogear.system1.bundle import Bundle
from twogear.system1.data.examples import Example, example_from
from twogear.system1.data.masking import masked_row
from twogear.system1.data.toolsfile import read_tools, tools_from
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, RememberingEncoder, load_encoder
from twogear.system1.heads import regression
from twogear.system1.train import fit_classifier
from twogear.system1.trained import fit_router
from twogear.tools.toolbox import Toolbox

CACHE = read_settings().cache
CATALOG = tools_from(TOOLS, "tools")
EXAMPLES = [Example(**row) for row in ROWS]
DATA = TrainingSet(CATALOG, EXAMPLES)
HOURS, PARK = "Are you open on Wednesday?", "Where can I park my car?"


@pytest.fixture(scope="module")
def encoder():
    return RememberingEncoder(load_encoder(None, CACHE))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    train(DATA, folder, CACHE)
    return folder


@pytest.fixture
def bundle(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "bundle")


@pytest.fixture
def encoded(monkeypatch):
    """Every text that goes through the encoder."""
    texts, run = [], Encoder._computed
    monkeypatch.setattr(Encoder, "_computed", lambda self, new: texts.extend(new) or run(self, new))
    return texts


def read(model, encoder, text):
    return model.read(encoder.layers([text]))[0]


def test_the_order_of_tools_and_examples_changes_nothing(encoder):
    backwards = TrainingSet(CATALOG[::-1], EXAMPLES[::-1])
    assert backwards.version(encoder) == DATA.version(encoder)
    one, other = (read(fit_classifier(encoder, data), encoder, HOURS) for data in (DATA, backwards))
    assert one.ranking == other.ranking


def test_a_rare_tool_is_not_drowned_by_frequent_ones(encoder):
    rows = [*EXAMPLES, Example("Is there a car park?", "find_parking")]
    model = fit_classifier(encoder, TrainingSet(tools_from([*TOOLS, PARKING], "tools"), rows))
    assert read(model, encoder, "Do you have any parking spaces left?").tool == "find_parking"


def test_a_decision_takes_one_encoder_pass_and_its_candidates_are_calibrated(trained, encoded):
    system1 = twogear.System1.load(trained)
    encoded.clear()
    output = system1.decide(HOURS)
    shares = [candidate.probability for candidate in output.candidates]
    assert (output.decision, output.tool, len(encoded)) == ("route", "opening_hours", 1)
    assert shares == sorted(shares, reverse=True) and sum(shares) <= 1.001
    assert shares[0] == pytest.approx(output.confidence, abs=1e-6)


def test_landmarks_stand_in_for_a_large_set_of_rows(encoder, monkeypatch):
    monkeypatch.setattr(regression, "_MAX_LANDMARKS", 24)
    model = fit_classifier(encoder, DATA)
    assert np.bincount(model.head.labels[model.head.landmarks]).tolist() == [6, 6, 6, 6]
    assert read(model, encoder, HOURS).tool == "opening_hours"


TRAFFIC = [
    replace(row, text=f"{opening} {row.text}")
    for opening in ("Quick question.", "One more thing:", "I was wondering.")
    for row in EXAMPLES
    if row.tool != "close_account"
]


def test_a_calibration_file_certifies_reads_that_are_not_familiar(encoder):
    text = "Excuse me, until what hour is the door unlocked on Friday?"
    assert twogear.System1(TOOLS, ROWS).decide(text).reason_code == "unfamiliar"
    system1 = twogear.System1(TOOLS, ROWS, calibration=[row.row() for row in TRAFFIC])
    assert system1.decide("Just curious. Are you open on Wednesday?").assurance == "certified"
    assert "against the calibration file" in repr(system1)
    assert system1.decide("Do not close my account").decision == "escalate"


def test_a_certificate_is_about_whole_calls(encoder):
    day = {"properties": {"day": {"enum": ["Monday", "Tuesday", "Friday", "Saturday", "Sunday", "holidays"]}}}
    tools = tools_from([TOOLS[0] | {"inputSchema": day}, *TOOLS[1:]], "tools")
    assert fit_router(encoder, tools, EXAMPLES, calibration=TRAFFIC).certificate.wrong == 0
    wrong_day = [
        replace(row, args={"day": "Monday"}) if row.tool == "opening_hours" else row for row in TRAFFIC
    ]
    assert fit_router(encoder, tools, EXAMPLES, calibration=wrong_day).certificate is None


def test_too_few_calibration_rows_certify_nothing_and_neither_do_copies(encoder):
    router = fit_router(encoder, CATALOG, EXAMPLES, calibration=TRAFFIC[:10] * 30)
    assert router.certificate is None and f"about {router.calls_needed} more rows" in router.explain()


def test_examples_cannot_certify_themselves_as_calibration_rows(encoder):
    with pytest.raises(ConfigError, match="Every calibration row is also an example"):
        fit_router(
            encoder, CATALOG, EXAMPLES, calibration=[replace(r, text=f"Hi, {r.text}") for r in EXAMPLES]
        )


def test_an_out_of_scope_share_needs_rows_without_a_tool(encoder):
    router = fit_router(encoder, CATALOG, EXAMPLES, calibration=TRAFFIC, out_of_scope=0.2)
    assert not router.certified and "with no tool" in router.explain()


def test_a_bundle_and_a_stored_model_hold_no_personal_data_and_decide_the_same(tmp_path):
    private = (
        "ann.lee@mail.test",
        "4111 1111 1111 1111",
        "hunter2x",
        "4155550132",
        "bob@mail.test",
        "swordfish",
    )
    result = {"type": "tool_result", "name": "check_stock", "text": private[4], "trusted": {"by": private[4]}}
    state = {"objective": "Close my account", "session_id": private[0], "recent_events": [result]}
    rows = [
        {"text": f"Close the account of {private[0]}", "args": {"email": private[0]}},
        {
            "text": f"Close my account, card {private[1]}, password is {private[2]}",
            "args": {"key": private[2]},
        },
        {"state": state | {"context": {"phone": int(private[3]), "api_key": private[5]}}},
    ]
    more = [example_from(row | {"tool": "close_account"}, {"close_account", "check_stock"}) for row in rows]
    assert [masked_row(masked_row(row)) for row in more] == [masked_row(row) for row in more]
    bound = {"inputSchema": {"properties": {"email": {}}}, "args": {"email": {"pattern": r"\S+@\S+"}}}
    tools = tools_from([*TOOLS[:2], TOOLS[2] | bound], "tools")
    train(
        TrainingSet(tools, [*EXAMPLES, *more], calibration=[Example(f"Mail {private[4]}", None)]),
        tmp_path,
        CACHE,
    )
    kept = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
    assert [each for each in private if each.encode() in kept] == []
    output = twogear.System1.load(tmp_path).decide("Close the account of joe@mail.test")
    assert (output.assurance, output.args_template) == ("familiar", {"email": "joe@mail.test"})


def test_a_moved_bundle_decides_as_the_fit_did_with_nothing_in_the_cache(bundle, tmp_path, monkeypatch):
    direct = twogear.System1(TOOLS, ROWS).decide(HOURS)
    monkeypatch.setenv("TWOGEAR_CACHE", str(tmp_path / "empty"))
    assert twogear.System1.load(bundle).decide(HOURS) == direct
    assert {file.suffix for file in bundle.rglob("*.*")} == {".json", ".jsonl", ".safetensors", ".onnx"}


def test_a_new_tool_is_known_by_its_description_and_taken_only_as_a_guess(bundle):
    output = twogear.System1.load(bundle, tools=[*TOOLS, PARKING]).decide(PARK)
    assert (output.reason_code, output.candidates[0].tool) == ("unfamiliar", "find_parking")
    assert (
        twogear.System1.load(bundle, tools=[*TOOLS, PARKING], max_error=1).decide(PARK).tool == "find_parking"
    )


def test_requests_for_a_removed_tool_are_not_given_to_another(bundle):
    output = twogear.System1.load(bundle, tools=TOOLS[1:]).decide(HOURS)
    assert (output.decision, output.reason_code) == ("escalate", "no_matching_tool")


@pytest.mark.parametrize(
    "entry", [{"name": "find_parking"}, {"name": "check_stock", "description": "When the warehouse opens."}]
)
def test_a_catalog_that_the_bundle_was_not_fitted_for_escalates(trained, entry):
    state = {"objective": HOURS, "tool_catalog": [{"name": "opening_hours"}, entry]}
    assert twogear.System1.load(trained).decide(state).reason_code == "stale_model"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("encoder/tokenizer.json", "{", "{ "), ("tools.json", "shop", "bank"), ("bundle.json", "0.05", "0.01")],
)
def test_a_bundle_that_no_longer_matches_its_calibration_escalates(bundle, file, old, new):
    (bundle / file).write_bytes((bundle / file).read_bytes().replace(old.encode(), new.encode(), 1))
    output = twogear.System1.load(bundle).decide(HOURS)
    assert (output.decision, output.reason_code) == ("escalate", "stale_model")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("heads.safetensors", "cut short", "does not match its checksum"),
        ("heads.json", None, "it has no heads.json"),
        ("encoder/model_quantized.onnx", "cut short", "is damaged"),
        ("bundle.json", "{", "bundle.json is unreadable"),
        ("bundle.json", '{"format": 1}', "is damaged"),
        ("bundle.json", '{"format": 3}', "Upgrade Twogear"),
        ("bundle.json", None, "is not a bundle"),
    ],
)
def test_a_damaged_or_newer_bundle_is_explained(bundle, file, content, words):
    (bundle / file).unlink()
    if content:
        (bundle / file).write_text(content)
    with pytest.raises(ConfigError, match=words):
        Bundle.load(bundle)


def test_training_again_forgets_deleted_examples_and_spares_other_files(bundle, tmp_path):
    size = (bundle / "vectors.safetensors").stat().st_size
    (bundle / "notes.txt").write_text("mine")
    train(replace(DATA, examples=EXAMPLES[::2]), bundle, CACHE)
    assert Bundle.load(bundle).stale is None and (bundle / "notes.txt").exists()
    assert (bundle / "vectors.safetensors").stat().st_size < size
    with pytest.raises(ConfigError, match="is not a bundle"):
        train(DATA, tmp_path, CACHE)


def test_a_damaged_cached_fit_is_made_again(encoder, tmp_path):
    first = fit_router(encoder, CATALOG, EXAMPLES, cache=tmp_path)
    (file,) = (tmp_path / "heads").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert fit_router(encoder, CATALOG, EXAMPLES, cache=tmp_path).model.calibration == first.model.calibration


async def test_an_agent_refits_its_bundle_for_its_own_tools_and_examples(bundle, tmp_path):
    def function(entry):
        return twogear.tool(name=entry["name"], description=entry["description"], risk="low", effect="read")(
            lambda: ""
        )

    write_rows(tmp_path / "more.jsonl", [{"text": "Where can I park the car?", "tool": "find_parking"}])
    write_rows(tmp_path / "traffic.jsonl", [row.row() for row in TRAFFIC])
    system1 = {"model": "bundle", "examples": "more.jsonl", "calibration": "traffic.jsonl"}
    agent = twogear.Agent("desk", tools=[*map(function, [*TOOLS, PARKING])], system1=system1, folder=tmp_path)
    async with Toolbox(agent.functions, {}, tmp_path) as toolbox:
        router, shadows, _ = load_system1(agent, agent.define(toolbox.offered()), read_settings())
    states = [twogear.AgentState(objective=text) for text in (HOURS, PARK)]
    tools = [router.decide(state, audit_id="a", policy_version="p").output.tool for state in states]
    assert (tools, shadows, router.certified) == (["opening_hours", "find_parking"], False, True)
    with pytest.raises(ConfigError, match="there is no folder 'gone'"):
        twogear.Agent("desk", system1={"model": "gone"}, folder=tmp_path)


@pytest.mark.parametrize(
    ("then", "decision", "fallback"),
    [
        ("block", "block", "none"),
        ("escalate_human", "escalate", "human"),
        ("escalate_system2", "escalate", "system2"),
    ],
)
def test_a_policy_overrules_a_sure_route(trained, then, decision, fallback):
    system1 = twogear.System1.load(
        trained, policy={"rules": [{"if": "tool == 'opening_hours'", "then": then}]}
    )
    output = system1.decide(HOURS)
    assert (output.decision, output.fallback, output.tool) == (decision, fallback, None)
    assert system1.decide("Are the mugs in stock?").decision == "route"


def test_a_policy_also_judges_a_call_that_somebody_else_proposes(trained):
    state = {
        "objective": HOURS,
        "recent_events": [{"type": "tool_call", "name": "opening_hours", "args": {}}],
    }
    assert twogear.System1.load(trained).decide(state).decision == "validate"
    policy = {"rules": [{"if": "tool == 'opening_hours'", "then": "block"}]}
    assert twogear.System1.load(trained, policy=policy).decide(state).decision == "block"


@pytest.mark.parametrize(
    ("listed", "rules"),
    [
        ([{"name": "a", "inputSchema": {"required": ["x"]}}], ("medium", "once")),
        ({"tools": [{"Name": "a", "input_schema": {"required": ["x"]}, "risk": "high"}]}, ("high", "once")),
        (
            [{"type": "function", "function": {"name": "a", "parameters": {"required": ["x"]}}}],
            ("medium", "once"),
        ),
        (
            [{"name": "a", "inputSchema": {"required": ["x"]}, "annotations": {"readOnlyHint": True}}],
            ("low", "read"),
        ),
    ],
)
def test_tools_load_as_mcp_and_openai_list_them(tmp_path, listed, rules):
    (tmp_path / "tools.json").write_text(json.dumps(listed), encoding="utf-8-sig")
    (tool,) = read_tools(tmp_path / "tools.json")
    assert (tool.name, tool.descriptor.input_schema) == ("a", {"required": ["x"]})
    assert (tool.rules.risk, tool.rules.effect) == rules


@pytest.mark.parametrize(
    ("tools", "options", "words"),
    [
        ([{"description": "x"}], {}, "tool 1: it has no `name`"),
        ([{"name": "a"}, {"name": "a"}], {}, "two tools are named 'a'"),
        ([{"name": "a", "risk": "huge"}], {}, "`risk` is wrong"),
        (TOOLS, {"examples": [{"text": "x", "tool": "check_stok"}]}, "The nearest is 'check_stock'"),
        (TOOLS, {"max_error": 5}, "Write 5% as 0.05"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(tools, options, words):
    with pytest.raises(twogear.TwogearError, match=words):
        twogear.System1(tools, **options)
