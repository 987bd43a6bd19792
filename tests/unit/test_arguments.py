import pytest

from twogear.engine.arguments import bind
from twogear.engine.catalog import Descriptor, Tool
from twogear.engine.spec import ToolRules

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def bound(binding, text="", schema=STRING, context=None, required=True):
    whole = {"type": "object", "properties": {"x": schema}, "required": ["x"] * required}
    whole["$defs"] = {"Speed": {"enum": ["next_day", "slow"]}}
    rules = ToolRules(args={} if binding is None else {"x": binding})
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
