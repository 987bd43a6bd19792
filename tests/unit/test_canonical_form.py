"""The quick way to write a value gives the bytes that the reference library does."""

import rfc8785
from hypothesis import example, given, settings
from hypothesis import strategies as st

from twogear.engine.canonical import canonical

NUMBERS = (
    st.integers(1 - 2**53, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.floats(-1e6, 1e6)
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(),
    lambda parts: st.lists(parts) | st.dictionaries(st.text("aB_1", max_size=3) | st.text(max_size=2), parts),
    max_leaves=6,
)


@settings(max_examples=300)
@given(VALUES)
@example([0.0, -0.0, 1.0, 1e-4, 2.0**53 - 1, 0.1 + 0.2, "\x7f\x1f\u2028/é😀"])
@example({"\uffff": 1, "😀": 2})
@example([9.9e-5])
@example([1e16])
def test_it_is_rfc_8785(value):
    assert canonical(value) == rfc8785.dumps(value)
