"""Numbers keep their digits through JSON, and digests of stored values stay as they were."""

import copy
import hashlib
import json
from decimal import Decimal

import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from twogear.engine.canonical import digest, dumps, loads

LONG = ["1.000000000000000001", "-12345678901234567.89", "1.2345678901234567890123456789012345e40", "1e-400"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.text(max_size=3), parts, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("literal", LONG)
def test_a_number_keeps_every_digit(literal):
    text = f'{{"a": [{literal}, "{literal}", 5.5]}}'
    value = copy.deepcopy(loads(text))
    assert dumps(value) == text
    assert dumps(object(), default=lambda _: value) == text
    assert Decimal(str(value["a"][0])) == Decimal(literal)


def test_amounts_that_differ_in_a_late_digit_are_different():
    one, more, most = (loads(f"1.00000000000000000{digit}") for digit in "012")
    assert 1 == one < more < most < 1.1
    assert len({one, more, most}) == len({digest([one]), digest([more]), digest([most])}) == 3
    assert digest([more, 5]) == digest(loads("[10.000000000000000010e-1, 5.0]"))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(JSON)
def test_what_plain_json_stored_keeps_its_digest_and_its_bytes(value):
    try:
        expected = rfc8785.dumps(value)
    except rfc8785.CanonicalizationError:
        expected = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    stored = json.dumps(value)
    assert digest(loads(stored)) == hashlib.sha256(expected).hexdigest()
    assert dumps(loads(stored)) == stored
