"""A pick or an answer needs a clear lead, and is not fooled by a word that is denied."""

import pytest

from twogear.settings import read_settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.heads.choosing import choose

PRODUCTS = [["Stoneware mug"], ["Gooseneck kettle"], ["Espresso machine"]]
FAULTS = [["It is broken", "It does not work"], ["It is the wrong thing"]]


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(None, read_settings().cache)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("The kettle does not work", 1),
        ("After all that waiting, the mugs are chipped", 0),
        ("Where is my coffee maker?", 2),
        ("Do not refund the kettle, refund the cup", None),
        ("Don't send the kettle back", None),
        ("Refund everything but the kettle", None),
        ("The mug and the kettle", None),
        ("I want my money back", None),
        ("The kettle. " + "Please hurry. " * 400, None),
    ],
)
def test_a_pick_is_the_one_product_that_is_meant_or_none(encoder, text, index):
    assert choose(encoder, text, PRODUCTS, pick=True).index == index


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("Order A-1042 came broken, send another", 0),
        ("It does not work at all", 0),
        ("I got the wrong one", 1),
        ("It is not broken, I just dislike it", None),
        ("It is the wrong one, and broken too", None),
    ],
)
def test_an_answer_is_the_one_option_that_is_affirmed_or_none(encoder, text, index):
    assert choose(encoder, text, FAULTS, pick=False).index == index
