"""Follow-up steps and learned spans, on the real encoder. The examples are model-labelled."""

import itertools
import json

import pytest

from twogear.engine.spec.agent import Floors, ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import AgentState, Event
from twogear.settings import read_settings
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import load_encoder
from twogear.system1.heads.slot_tagger import TokenFeatures
from twogear.system1.heads.threshold import Certificate
from twogear.system1.heads.training import Heads
from twogear.system1.trained import fit_router


def tool(name, properties, risk="low", effect="read", **rules):
    schema = {
        "properties": {key: {"type": kind} for key, kind in properties.items()},
        "required": list(properties),
    }
    return Tool(
        descriptor=Descriptor(name=name, input_schema=schema),
        rules=ToolRules(risk=risk, effect=effect, **rules),
    )


def shop(risk="low"):
    return [
        tool("get_order", {"order_id": "string"}, args={"order_id": {"pattern": r"A-\d+"}}),
        tool("refund", {"order_id": "string", "cents": "integer"}, risk, "once"),
        tool("cancel_order", {"order_id": "string"}, risk, "once"),
    ]


def looked_up(text, status="delivered", order="A-1", cents=1900, more=()):
    fields = {"id": order, "status": status, "total": cents}
    events = [
        Event(type="tool_call", name="get_order", status="ok", args={"order_id": order}),
        Event(type="tool_result", name="get_order", status="ok", trusted=fields),
    ]
    return AgentState(objective=text, recent_events=[*events, *more])


OPENINGS = ["", "Please ", "Could you ", "Hi, ", "Kindly ", "Hello, please ", "Can you ", "Just "]
REFUNDS = [
    "refund order {}",
    "give me my money back for {}",
    "reimburse order {}",
    "issue a refund on {}",
    "pay back {}",
]
TRACKING = ["Where is order A-31?", "Track order A-32", "Has order A-33 shipped?", "Status of order A-34"]


def shop_rows(openings):
    rows = [Example(text, "get_order") for text in TRACKING]
    for number, (opening, wording) in enumerate(itertools.product(openings, REFUNDS), 10):
        order, cents = f"A-{number}", number * 100
        text = opening + wording.format(order)
        rows += [
            Example(text, "get_order"),
            Example(
                text,
                "refund",
                {"order_id": order, "cents": cents},
                looked_up(text, "delivered", order, cents),
            ),
            Example(text, "cancel_order", state=looked_up(text, "processing", order)),
        ]
    return rows


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(None, read_settings().cache)


@pytest.fixture(scope="module")
def router(encoder):
    return fit_router(encoder, shop("medium"), shop_rows(OPENINGS))


def decide(router, state):
    state = AgentState(objective=state) if isinstance(state, str) else state
    return router.decide(state, audit_id="a", policy_version="p")


def test_the_next_tool_depends_on_the_result_and_takes_its_trusted_values(router):
    refund = decide(router, looked_up("Refund the order A-1 please", cents=725))
    assert (refund.output.tool, refund.args) == ("refund", {"order_id": "A-1", "cents": 725})
    assert refund.origin["cents"] == "trusted"
    assert refund.assurance == "familiar" and refund.follow_up and refund.output.confidence > Floors().medium
    assert decide(router, looked_up("Refund order A-1", "processing")).output.tool == "cancel_order"


REFUNDED = [
    Event(type="tool_call", name="refund", status="ok", args={"order_id": "A-1", "cents": 1900}),
    *looked_up("").recent_events,
]


@pytest.mark.parametrize(
    ("state", "reasons"),
    [
        (looked_up("Where is order A-1?"), {"nothing_to_call", "no_matching_tool"}),
        (
            looked_up("Who packed order A-1?"),
            {"nothing_to_call", "no_matching_tool", "low_confidence", "ambiguous_intent"},
        ),
        (looked_up("Refund order A-1", "lost"), {"follow_up_step"}),
        (
            looked_up("Refund order A-1", more=[Event(type="tool_result", name="get_order", status="error")]),
            {"follow_up_step"},
        ),
        (looked_up("Refund order A-1", more=REFUNDED), {"repeated_call"}),
        (looked_up("Please do not refund order A-1"), {"unfamiliar"}),
        (looked_up("Please refund order A-1, $5"), {"unbound_value"}),
        (looked_up("Please refund order A-1 and close my account"), {"unfamiliar"}),
    ],
)
def test_a_follow_up_that_the_examples_do_not_support_is_not_taken(router, state, reasons):
    output = decide(router, state).output
    assert output.tool is None and output.reason_code in reasons


BOOKINGS = [
    Example(wording.format(city=city, party=spelled), "book_table", {"city": city, "party": party})
    for (wording, city), (spelled, party) in zip(
        itertools.product(
            [
                "Book a table in {city} for {party}",
                "Reserve for {party} people in {city} please",
                "I need {party} seats in {city}",
            ],
            ["Paris", "new york", "Oslo", "San Diego", "lima"],
        ),
        itertools.cycle([("two", 2), ("4", 4), ("six", 6), ("12", 12)]),
    )
]
BOOK = {"city": "string", "party": "integer"}


def test_spans_are_learned_from_labelled_args(encoder):
    router = fit_router(encoder, [tool("book_table", BOOK)], BOOKINGS)
    state, stamp = (
        AgentState(objective="Book a table in Buenos Aires for three"),
        {"audit_id": "", "policy_version": ""},
    )
    for covered, reason in (((), "uncertified"), (("book_table",), "high_confidence_route")):
        decision = router.decide(state, certificate=Certificate(0.5, 99, 0, "planner", covered), **stamp)
        assert (decision.output.reason_code, decision.inferred) == (reason, True)
    assert (decision.args, decision.origin["city"]) == ({"city": "Buenos Aires", "party": 3}, "user")
    assert decide(router, state).output.reason_code == "uncertified"
    assert decide(router, "Book a table for 4").output.reason_code == "missing_argument"
    assert decide(router, "Book a table in Rome for 4 or in Milan for 5").output.decision == "escalate"


def test_heads_are_stored_whole_in_any_order_and_without_sensitive_text(encoder):
    secret = Example(
        "Book a table in Rome for two, ann@example.com", "book_table", {"city": "Rome", "party": 2}
    )
    tools, rows = [*shop(), tool("book_table", BOOK)], [*shop_rows([""]), *BOOKINGS, secret]
    facts, arrays = Heads.fit(encoder, tools, rows).to_parts()
    stored = json.dumps(facts)
    for heads in (
        Heads.from_parts(json.loads(stored), arrays),
        Heads.fit(encoder, tools[::-1], rows[::-1]),
    ):
        other_facts, others = heads.to_parts()
        assert json.dumps(other_facts) == stored
        assert {key: a.tobytes() for key, a in others.items()} == {
            key: a.tobytes() for key, a in arrays.items()
        }
    assert "ann@" not in stored
    assert (
        TokenFeatures.of("mail ann@example.com").features == TokenFeatures.of("mail bob@sample.org").features
    ).all()
