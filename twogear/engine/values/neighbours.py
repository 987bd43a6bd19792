"""When the words right beside a mention show that it is not a parameter's value, though its kind fits."""

import re

from twogear.engine.values.mentions import Mention
from twogear.engine.values.parameters import Parameter
from twogear.engine.values.words import FILLERS, stem, stems_of, words_of

_PLACES = {"location", "city", "country", "region", "area", "place"}
PREPOSITIONS = {
    "from": {"from", "origin", "source", "start", "departure", "old", "base"},
    "since": {"from", "start", "since"},
    "to": {"to", "destination", "target", "end", "recipient", "new"},
    "until": {"to", "end", "until"},
    "in": _PLACES,
    "at": _PLACES,
    "near": _PLACES,
}
_LINKS = {*PREPOSITIONS, "over", "after", "before", "during", "within", "please", "now", "today", "tomorrow"}
_LIMITS = {"min", "max", "minimum", "maximum", "limit", "threshold"}
_QUALIFIERS = {
    "by": {"by", "delta", "change", "step", "increment", "increase", "decrease", "factor", "divisor"},
    "from": PREPOSITIONS["from"] | {"year"} | _LIMITS,
    **dict.fromkeys(("than", "least", "most"), _LIMITS),
}
_INTRODUCE_AN_ID = {"id", "number", "no", "is"}


def is_misplaced(parameter: Parameter, mention: Mention, text: str) -> bool:
    before = words_of(text[max(0, mention.span[0] - 60) : mention.span[0]])
    last = before[-1] if before else ""
    following = re.match(r" (\w+)", text[mention.span[1] :])
    after = following[1].casefold() if following else ""
    if mention.kind == "name":
        # "Canadian dollars" names no currency, but "Thai food" is a `food_type`.
        alone = not after or after in FILLERS | _LINKS or after.endswith(("ing", "ed", "ly"))
        return not alone and ("name" in parameter.words or stem(after) not in stems_of(parameter.name))
    if mention.kind == "option":
        return last == "from" and not _QUALIFIERS["from"].intersection(parameter.words)
    if mention.kind != "number":
        return False
    if parameter.is_identifier and len(parameter.words) > 1:
        # "Order 2" is one. "My 2 orders" and "the 2nd order" are not.
        named = stem(last) in stems_of(parameter.name) or last in _INTRODUCE_AN_ID
        return not (named or text[: mention.span[0]].endswith("#") or (last == "of" and "id" in before[-2:]))
    if last == "at" and not mention.unit and stem(after) not in stems_of(parameter.name):
        return not {"at", "hour", "time"}.intersection(parameter.words)
    # "Lower it by 3" and "more than 3" do not set it to 3.
    return last in _QUALIFIERS and not _QUALIFIERS[last].intersection(parameter.words)
