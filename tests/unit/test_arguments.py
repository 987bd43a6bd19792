import pytest

from twogear.agentfile.allowlist import check_rules
from twogear.engine.arguments.filling import Learned, bind
from twogear.engine.errors import SpecError
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.schemas.system1 import Event

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def bound(binding, text="", schema=STRING, context=None, required=True):
    whole = {"type": "object", "properties": {"x": schema}, "required": ["x"] * required}
    whole["$defs"] = {"Speed": {"enum": ["next_day", "slow"]}}
    rules = ToolRules(effect="read", args={} if binding is None else {"x": binding})
    return bind(Tool(descriptor=Descriptor(name="t", input_schema=whole), rules=rules), text, context or {})


def codes(arguments):
    return [(issue.field, issue.code) for issue in arguments.issues]


@pytest.mark.parametrize(
    ("pattern", "text", "schema", "value"),
    [
        (r"A-\d+", "Where is (A-1042)? A-1042's late. A-1042.", STRING, "A-1042"),
        (r"A-\d+", "订单A-7在哪", STRING, "A-7"),
        (r"A-(\d+)", "order A-12", INTEGER, 12),
        (r"(?<=A-)\d+", "order A-12", INTEGER, 12),
        (r"last (\d+)|(\d+) latest", "the 3 latest", INTEGER, 3),
        (r"\d+", "3 more for order A-1042", INTEGER, 3),
        (r"\d+", "agent 007", STRING, "007"),
        (r"\$(\d+\.\d+)", "pay $19.50.", NUMBER, 19.5),
        (r"-?\d+", "by -5", {"anyOf": [INTEGER, {"type": "null"}]}, -5),
        (r"turn it (\w+)", "turn it OFF", {"type": ["boolean", "null"]}, False),
        (r"ship (.+)", "ship Next Day", {"$ref": "#/$defs/Speed"}, "next_day"),
        (r"\w+\.py", "add main.py", {"type": "array", "items": STRING}, ["main.py"]),
    ],
)
def test_a_pattern_gives_the_users_value_in_the_schemas_type(pattern, text, schema, value):
    arguments = bound({"pattern": pattern}, text, schema)
    assert (arguments.values, arguments.origin, arguments.issues) == ({"x": value}, {"x": "user"}, [])
    assert type(arguments.values["x"]) is type(value)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"A-\d+", "XA-12b"),
        (r"A-\d+", "A-12-3"),
        (r"A-\d{2}", "A-123"),
        (r"\d+", "19.50"),
        (r"\d+", "1,000"),
        (r"\d+", "by -5"),
        (r"\d+", "just .5"),
        (r"\$(\d+)", "$19.50"),
        (r"\w+@\w+\.com", "ann.lee@example.com"),
    ],
)
def test_a_fragment_of_a_longer_token_is_no_value(pattern, text):
    arguments = bound({"pattern": pattern}, text)
    assert not arguments.values and arguments.issues


@pytest.mark.parametrize(
    ("text", "schema"),
    [
        ("1.5", INTEGER),
        ("1,000", INTEGER),
        ("1_0", INTEGER),
        ("9" * 20, INTEGER),
        ("nan", NUMBER),
        ("1e999", NUMBER),
        ("perhaps", {"type": "boolean"}),
        ("fast", {"enum": ["slow"]}),
        ("11", INTEGER | {"maximum": 10}),
    ],
)
def test_text_that_does_not_fit_the_schema_is_an_issue_even_if_optional(text, schema):
    assert codes(bound({"pattern": ".+"}, text, schema, required=False)) == [("x", "invalid_argument")]


def test_an_optional_amount_that_cannot_be_read_is_not_dropped():
    assert codes(bound({"pattern": r"\d+"}, "refund 19.50", INTEGER, required=False)) == [
        ("x", "invalid_argument")
    ]


@pytest.mark.parametrize("text", ["A-1 and A-2", "A-1,A-2", "A-1 or A-2/A-3"])
def test_different_matches_are_ambiguous(text):
    assert codes(bound({"pattern": r"A-\d+"}, text, required=False)) == [("x", "ambiguous_argument")]


@pytest.mark.parametrize(
    "binding", [None, {"pattern": r"A-\d+"}, "{{context.absent}}", "id-{{context.empty}}"]
)
def test_an_argument_with_no_value_is_an_issue_only_if_required(binding):
    assert codes(bound(binding, context={"empty": None})) == [("x", "missing_argument")]
    optional = bound(binding, context={"empty": None}, required=False)
    assert (optional.values, optional.issues) == ({}, [])


@pytest.mark.parametrize(
    ("binding", "schema", "value"),
    [
        ("{{context.n}}", INTEGER, 12),
        ("{{context.user.id}}", STRING, "7"),
        (False, {"type": "boolean"}, False),
    ],
)
def test_templates_and_constants_have_the_contexts_trust(binding, schema, value):
    arguments = bound(binding, "n is 99", schema, {"n": "12", "user": {"id": 7}})
    assert (arguments.values, arguments.origin) == ({"x": value}, {"x": "context"})
    assert arguments.template == {"x": binding}


def test_a_template_in_the_users_text_stays_text():
    arguments = bound({"pattern": "say (.+)"}, "say {{context.secret}}", context={"secret": "s"})
    assert arguments.values == {"x": "{{context.secret}}"}


def read(text, properties, required=None, context=None, events=(), **rules):
    schema = {"properties": properties, "required": list(properties) if required is None else required}
    tool = Tool(descriptor=Descriptor(name="act", input_schema=schema), rules=ToolRules(**rules))
    return bind(tool, text, context or {}, events=events)


PRIORITY, CURRENCY = {"enum": ["low", "high", "very_high"]}, {"enum": ["USD", "EUR"]}
IDS = {"type": "array", "items": STRING | {"pattern": r"^A-\d+$"}}


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("Make it very high priority", PRIORITY, "very_high"),
        ("Close A-1, A-2 and A-3", IDS, ["A-1", "A-2", "A-3"]),
    ],
)
def test_a_schemas_enum_or_pattern_is_read_and_is_no_inference(text, schema, value):
    arguments = read(text, {"x": schema})
    assert (arguments.values, arguments.issues, arguments.inferred) == ({"x": value}, [], False)


@pytest.mark.parametrize(
    ("text", "properties"),
    [
        ("Make it low or high", {"priority": PRIORITY}),
        ("Make it anything but not high", {"priority": PRIORITY}),
        ("Change it to EUR from USD", {"from": CURRENCY, "to": CURRENCY}),
        ("Book 3 seats", {"seats": INTEGER}),
        ("Remove Ann", {"account": STRING | {"pattern": "^[A-Za-z]+$"}}),
    ],
)
def test_nothing_is_guessed_from_a_schema(text, properties):
    assert read(text, properties).issues


@pytest.mark.parametrize("schema", [NUMBER, STRING], ids=["number", "string"])
@pytest.mark.parametrize(
    "amount", ["€3.000", "€3,000", "3.000 euros", "€3 000", "€1.234,50", "€3'000", "$3.000", "€3k"]
)
def test_an_amount_that_reads_in_two_ways_is_never_taken(amount, schema):
    rules = {"args": {"amount": {"pattern": r"\d[\d.,']*\d|\d"}}}
    assert read(f"Top up my wallet with {amount}", {"amount": schema}, **rules).issues
    assert not read("Top up my wallet with €30.50", {"amount": schema}, **rules).issues
    tool = Tool(descriptor=Descriptor(name="top_up", input_schema={"properties": {"amount": schema}}))
    assert bind(tool, amount, {}, learned=Learned({"amount": [(0, len(amount))]})).issues


@pytest.mark.parametrize(
    ("text", "day"),
    [
        ("tomorrow", "2025-03-01"),
        ("June 3rd, 2025", "2025-06-03"),
        ("25/12/2025", "2025-12-25"),
        ("03/04/2025", None),
        ("30 February 2025", None),
        ("next Friday", None),
    ],
)
def test_a_date_is_taken_only_if_it_is_one_day(text, day):
    schema, context = STRING | {"format": "date"}, {"today": "2025-02-28"}
    assert bound({"pattern": "to (.+)"}, f"Move it to {text}", schema, context).values.get("x") == day


@pytest.mark.parametrize(
    "text",
    [
        "$5 of A-1",
        "half of A-1",
        "twenty dollars of A-1",
        "one item of A-1",
        "A-1 on Friday",
        "A-1 with reason damaged",
    ],
)
def test_a_value_that_cannot_be_bound_is_not_dropped_from_a_write(text):
    properties = {"order_id": STRING, "cents": INTEGER, "reason": STRING}
    rules = {"args": {"order_id": {"pattern": r"A-\d+"}, "cents": {"pattern": r"(\d+) cents"}}}
    assert [issue.code for issue in read(f"Refund {text}", properties, ["order_id"], **rules).issues] == [
        "unbound_value"
    ]
    assert not read("Refund A-1 (yes, A-1)", properties, ["order_id"], **rules).issues


def test_the_context_fills_a_required_argument_and_the_request_cannot_replace_it():
    properties, context = {"customer_id": STRING}, {"customer_id": "C-1"}
    filled = read("Close my account", properties, context=context)
    assert (filled.values, filled.origin) == (context, {"customer_id": "context"})
    assert read("Close the account of Bob", properties, context=context).issues
    assert filled.template == {"customer_id": "{{context.customer_id}}"}
    assert codes(read("Close customer C-2", properties, context=context)) == [
        ("customer_id", "unbound_value")
    ]


def result(name, status="ok", text=None, **trusted):
    return Event(type="tool_result", name=name, status=status, text=text, trusted=trusted)


def test_an_argument_comes_from_a_trusted_field_by_its_name_or_by_a_template():
    events = [result("get_order", id="A-1", total_cents=1900)]
    args = {"cents": "{{results.get_order.total_cents}}"}
    arguments = read("Refund it", {"order_id": STRING, "cents": INTEGER}, events=events, args=args)
    assert (arguments.values, arguments.issues) == ({"order_id": "A-1", "cents": 1900}, [])
    assert set(arguments.origin.values()) == {"trusted"}


@pytest.mark.parametrize(
    "event",
    [
        result("get_order", text='{"id": "A-1"}'),
        result("get_order", "error", id="A-1"),
        result("get_user", id="U-1"),
    ],
)
def test_no_argument_comes_from_untrusted_text_a_failure_or_another_things_id(event):
    assert codes(read("Refund it", {"order_id": STRING}, events=[event])) == [
        ("order_id", "missing_argument")
    ]


def test_among_several_results_the_request_must_single_one_out():
    events = [
        result("list_orders", **{"orders.id": ["A-1", "A-2"], "orders.status": ["delivered", "pending"]})
    ]
    assert read("Cancel the pending order", {"order_id": STRING}, events=events).values == {"order_id": "A-2"}
    for text in ("Cancel my order", "Cancel the order that is not pending"):
        assert codes(read(text, {"order_id": STRING}, events=events)) == [("order_id", "ambiguous_argument")]


def test_a_template_may_name_only_a_trusted_result_field():
    rules = {"look": ToolRules(trusted=["id"]), "act": ToolRules(args={"x": "{{results.look.note}}"})}
    with pytest.raises(SpecError, match="not among a tool's `trusted` fields"):
        check_rules(rules)
