import pytest

from twogear.engine.policy.risk import raised_risk
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool


def rate(name, args, context, **rules):
    return raised_risk(Tool(descriptor=Descriptor(name=name), rules=ToolRules(**rules)), args, context)


@pytest.mark.parametrize(
    ("name", "risky", "ordinary", "context"),
    [
        ("delete_files", {"glob": "*"}, {"glob": "a.txt"}, {}),
        ("push", {"options": {"force": True}}, {"options": {"force": False}}, {}),
        ("pay", {"amount": 50_000}, {"cents": 50_000}, {}),
        ("pay", {"amount": "50000.00"}, {"amount": "50.00", "price": "NaN", "total": "n/a"}, {}),
        ("query", {"sql": "DELETE FROM t"}, {"sql": "DELETE FROM t WHERE id = 1"}, {}),
        ("stop_worker", {"env": "eu-prod"}, {"env": "product-demo"}, {}),
        ("edit", {"tenant": "b"}, {"tenant": "a"}, {"tenant": "a"}),
    ],
)
def test_a_far_reaching_write_is_raised_and_no_read_or_higher_class_changes(name, risky, ordinary, context):
    assert (rate(name, risky, context), rate(name, ordinary, context)) == ("high", None)
    assert rate(name, risky, context, effect="read") is None
    assert rate(name, risky, context, risk="critical") is None


def test_a_constant_of_the_agent_file_raises_nothing():
    tool = Tool(descriptor=Descriptor(name="sync"), rules=ToolRules(args={"force": True}))
    assert raised_risk(tool, {"force": True}, {}) is None
