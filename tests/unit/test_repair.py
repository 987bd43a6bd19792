import pytest

from twogear.engine.arguments.repair import repair
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool

STATUSES = ["new", "negotiation", "won", "lost"]


def tool(properties, required=(), **rules):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }
    return Tool(descriptor=Descriptor(name="crm_update", input_schema=schema), rules=ToolRules(**rules))


CRM = tool({"record_id": {"type": "string"}, "status": {"enum": STATUSES}}, ["record_id"])


def test_issues_name_the_field_the_source_and_the_options():
    args, origins, issues = repair(CRM, {"status": "pending"}, {"erp_record_id": "R-1"})
    assert (args, origins) == ({"status": "pending"}, {})
    assert [issue.model_dump(exclude_none=True) for issue in issues] == [
        {"field": "record_id", "code": "missing_required", "suggested_source": "context.erp_record_id"},
        {"field": "status", "code": "enum_violation", "allowed": STATUSES},
    ]


def test_a_repair_fills_from_the_context_and_never_adds_trust_to_a_respelling():
    assert repair(CRM, {"status": "Negotiaton"}, {"crm_record_id": 7}) == (
        {"record_id": "7", "status": "negotiation"},
        {"record_id": "context", "status": "generated"},
        [],
    )


def test_a_given_value_is_never_replaced_and_an_optional_one_never_added():
    assert repair(CRM, {"record_id": "R-2"}, {"record_id": "R-1", "status": "won"}) == (
        {"record_id": "R-2"},
        {},
        [],
    )


def test_a_binding_says_where_a_missing_value_comes_from():
    bound = tool({"repo_path": {"type": "string"}}, ["repo_path"], args={"repo_path": "{{context.repo}}"})
    assert repair(bound, {}, {"repo": "/srv"})[0] == {"repo_path": "/srv"}
    assert repair(bound, {}, {"repo_path": "/etc"})[2][0].suggested_source == "context.repo"


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("disable", ["enable", "pause"]),
        ("inactive", ["active", "closed"]),
        ("unpaid", ["paid", "void"]),
        ("decrease", ["increase", "hold"]),
        ("export", ["import", "sync"]),
        ("v3", ["v1", "v2"]),
        ("-1", ["1", "2"]),
        ("C", ["C++", "Go"]),
        ("closing", ["close", "closed"]),
        ("", ["a", "b"]),
    ],
)
def test_an_enum_moves_only_to_an_option_that_is_clearly_meant(value, options):
    args, _, issues = repair(tool({"x": {"enum": options}}), {"x": value}, {})
    assert (args, [issue.code for issue in issues]) == ({"x": value}, ["enum_violation"])


@pytest.mark.parametrize(
    ("schema", "args", "code"),
    [
        ({"type": "integer"}, {"x": "007"}, "type_mismatch"),
        ({"type": "integer", "maximum": 5}, {"x": 6}, "out_of_range"),
        ({"type": "string", "maxLength": 2}, {"x": "abc"}, "too_long"),
        ({"type": "string", "pattern": "^A"}, {"x": "B"}, "pattern_mismatch"),
        ({"type": "object", "required": ["a"]}, {"x": {}}, "schema_violation"),
        ({}, {"dryrun": True}, "unknown_field"),
    ],
)
def test_nothing_is_clipped_cut_or_dropped_to_fit(schema, args, code):
    repaired, origins, issues = repair(tool({"x": schema}), args, {})
    assert (repaired, origins, [issue.code for issue in issues]) == (args, {}, [code])
