"""What System 1 takes on its first day, on the real encoder. The requests are model-labelled."""

import pytest

from benchmarks import first_day
from benchmarks.arguments import rows_of
from twogear.schemas.system1 import AgentState
from twogear.settings import read_settings
from twogear.system1.courtesy import without_courtesy
from twogear.system1.data.examples import Example
from twogear.system1.data.toolsfile import tools_from
from twogear.system1.encoder.model import load_encoder
from twogear.system1.preflight import Preflight
from twogear.system1.trained import fit_router


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(None, read_settings().cache)


@pytest.mark.parametrize(("agent", "cases"), [("shop", "shop_writes"), ("german", "german_requests")])
def test_plain_requests_are_taken_and_no_text_that_only_mentions_a_write(encoder, agent, cases):
    system1, rows = getattr(first_day, agent)(encoder), rows_of(first_day.CASES / f"{cases}.jsonl")
    calls = [(row, first_day.call_for(system1, row["text"])) for row in rows]
    writes = [
        (row, call) for row, call in calls if call and system1.router.tools[call.tool].rules.effect != "read"
    ]
    assert [row["text"] for row, call in writes if call.tool != row["tool"]] == []
    taken = [bool(call) for row, call in calls if row["tool"]]
    assert sum(taken) >= 0.8 * len(taken)


@pytest.mark.parametrize(
    ("ending", "address"),
    [
        ("12 Elm Street, Leeds LS1 4AB.", "12 Elm Street, Leeds LS1 4AB"),
        ("12 Elm Street, Leeds Thanks", "12 Elm Street, Leeds"),
        ("12 Elm Street, Leeds ASAP", None),
        ("12 Elm Street, Thanks", None),
    ],
)
def test_the_shop_takes_the_right_address_or_none(encoder, ending, address):
    call = first_day.call_for(first_day.shop(encoder), f"Change the address of A-1044 to {ending}")
    assert (call and call.args["address"]) == address


def agent(encoder, name, properties, patterns, rows):
    entry = {"name": name, "risk": "low", "inputSchema": {"properties": properties}}
    tools = tools_from(
        [entry | {"args": {key: {"pattern": each} for key, each in patterns.items()}}], "tools"
    )
    system1 = Preflight(fit_router(encoder, tools, [Example(text, name, *rest) for text, *rest in rows]))
    return lambda text: system1.decide(AgentState(objective=text)).args_template


def test_a_greedy_pattern_hides_neither_a_sign_off_nor_a_second_sentence(encoder):
    rows = [[f"Move my parcel to {place}"] for place in ("4 Mill Lane, York", "the depot", "Bath")]
    args = agent(encoder, "move", {"place": {"type": "string"}}, {"place": "(?s) to (.+)"}, rows)
    assert args("Move my parcel to 12 Elm Street, Leeds") == {"place": "12 Elm Street, Leeds"}
    for ending in (" Thanks", ", please", ". Actually, leave it", "\nBest wishes,\nTom"):
        assert args(f"Move my parcel to 12 Elm Street, Leeds{ending}") is None


@pytest.mark.parametrize(
    ("example", "taken", "escalated"),
    [
        ("random", "general", "general unless Bob writes"),
        ("random chat", "general", "general, no wait"),
        ("random, sales", "general chat", "general. No wait"),
    ],
)
def test_a_value_may_be_no_more_elaborate_than_an_examples(encoder, example, taken, escalated):
    rows = [[f"Mute {name}"] for name in ("sales", "design", example)]
    args = agent(encoder, "mute", {"channel": {"type": "string"}}, {"channel": "Mute (.+)"}, rows)
    assert (args(f"Mute {taken}"), args(f"Mute {escalated}")) == ({"channel": taken}, None)


def test_only_the_value_is_set_aside_however_it_is_spelled(encoder):
    rows = [[f"Top up my wallet with €{amount}"] for amount in ("20", "15.50", "100")]
    args = agent(encoder, "top_up", {"euros": {"type": "number"}}, {"euros": r"wallet.*?([\d.]*\d)"}, rows)
    assert args("Top up my wallet with €3.50") == {"euros": 3.5}
    assert args("Top up my wallet tomorrow with €3.50") is None


def test_the_words_that_a_pattern_skips_must_be_familiar_too(encoder):
    rows = [[f"Lock door {number}"] for number in (11, 12, 13)]
    args = agent(encoder, "lock", {"door": {"type": "integer"}}, {"door": r"Lock.*?(\d+)"}, rows)
    assert (args("Lock door 14"), args("Lock everything but door 14")) == ({"door": 14}, None)


def test_a_row_whose_call_system1_would_get_wrong_makes_nothing_familiar(encoder):
    properties = {"order": {"type": "string"}, "cents": {"type": "integer"}}
    rows = [["Refund order A-11", {"order": "A-11"}], ["Refund A-12", {"order": "A-12"}]]
    rows.append(["Refund the shipping on order A-13", {"order": "A-13", "cents": 500}])
    args = agent(encoder, "refund", properties, {"order": r"A-\d+"}, rows)
    assert (args("Refund order A-14"), args("Refund the shipping on order A-14")) == ({"order": "A-14"}, None)


def test_text_that_the_encoder_cannot_read_is_not_familiar(encoder):
    tools = tools_from([{"name": "hours", "risk": "low", "effect": "read"}], "tools")
    router = fit_router(
        encoder, tools, [Example(text, "hours") for text in ("เปิดกี่โมง 🕘", "🕘🕘", "Open? 🕘")]
    )
    assert router.decide(AgentState(objective="🔥🔥"), audit_id="", policy_version="").output.tool is None


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("Hi team,\nplease lock it. Many thanks! :)", "lock it."),
        ("Sperre bitte die Tür. Mit freundlichen Grüßen\nAnna Müller", "Sperre  die Tür."),
        ("Hi-fi prices, no thanks to you", "Hi-fi prices, no thanks to you"),
        ("Thanks for the refund", "Thanks for the refund"),
        ("Hello, thank you", "Hello, thank you"),
    ],
)
def test_only_courtesy_is_set_aside(text, rest):
    assert without_courtesy(text) == rest
