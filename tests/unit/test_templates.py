"""Templates' filters."""

from decimal import Decimal

import pytest

from twogear.engine.canonical import loads
from twogear.engine.paths import MissingValue
from twogear.engine.templates import render

SCOPE = {
    "cents": 123456,
    "owed": -5,
    "half": 0.5,
    "code": "nok",
    "none": None,
    "rows": [{"n": 0.1}, {"n": 0.2}, {}],
}


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("{{cents|money:USD}}", "$1,234.56"),
        ("{{ owed | money:EUR }}", "-€0.05"),
        ("{{cents|money:JPY}}", "123,456 JPY"),
        ("{{cents|money:KWD}}", "123.456 KWD"),
        ("{{cents|money:code}}", "1,234.56 NOK"),
        ("{{absent|or:cents|money:USD}}", "$1,234.56"),
        ("{{none|or:0}}", 0),
        ("{{rows.*.n|sum}}", 0.3),
    ],
)
def test_a_filter_gives_the_exact_value(template, value):
    assert render(template, SCOPE) == value


@pytest.mark.parametrize(
    "template", ["{{half|money:USD}}", "{{none|money:USD}}", "{{code|sum}}", "{{absent|or:gone}}"]
)
def test_no_amount_is_guessed(template):
    with pytest.raises(MissingValue):
        render(template, SCOPE)


@pytest.mark.parametrize("written", ["19.99", '"19.99"', '"20.00"', "1900.0000000000000001"])
def test_an_amount_with_a_fraction_is_not_taken_for_minor_units(written):
    with pytest.raises(MissingValue):
        render("Pay {{amount|or:cents|money:USD}}", SCOPE | {"amount": loads(written)})


@pytest.mark.parametrize("written", ["1e23", "100000000000000000000001.0"])
def test_a_large_amount_keeps_its_digits(written):
    assert render("{{n|money:JPY}}", {"n": loads(written)}) == f"{int(Decimal(written)):,} JPY"
