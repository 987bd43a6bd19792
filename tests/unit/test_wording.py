import pytest

from tests.support.world import EXAMPLES
from twogear.engine.arguments.mentions import mentions_in
from twogear.system1.wording import is_plain_request
from twogear.testing import Rehearsal


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("Cancel everything", True),
        ("Cancel refunding it", False),
        ("The lamp is no good. Refund it", True),
        ("The kettle does not heat up. Refund it", True),
        ("I don't like the mug, give me my money back", True),
        ("I don't like to ask for a refund", False),
        ("Refund it. That's not right", False),
        ("Refund the stool, which is broken", True),
        ("I want a refund, which order can I return", False),
        ("I nearly sent it back", False),
    ],
)
def test_a_reason_leaves_a_request_standing_and_a_negation_does_not(text, plain):
    assert is_plain_request(text) is plain


def test_one_is_a_number_only_where_it_counts_something():
    texts = ("Send one mug", "Send a new one for me", "Send it one more time")
    assert [[each.number for each in mentions_in(text)] for text in texts] == [[1], [], []]


def test_a_playbooks_own_step_is_no_second_request():
    shop, context = Rehearsal(EXAMPLES / "shop"), {"email": "customer1@example.com"}
    assert shop.decide("The tablecloth arrived cracked - refund it", context=context).tool == "return_item"
    assert (
        shop.decide("Refund the tablecloth and cancel all my orders", context=context).outcome == "escalate"
    )
