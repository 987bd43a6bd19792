"""Extracting a value with the agent file's `pattern`."""

import re
from bisect import bisect_left
from datetime import date
from typing import Any, NamedTuple

from twogear.engine.arguments.forms import Form, Unfit, convert
from twogear.engine.arguments.words import TOKEN, Span
from twogear.engine.regexes import Matcher, TooSlow


class Extracted(NamedTuple):
    value: Any
    matches: list[Span]
    spans: list[Span]
    """Where in each match the value stands."""


def extract(pattern: str, text: str, forms: list[Form], today: date | None) -> Extracted:
    try:
        return _extract(pattern, text, forms, today)
    except TooSlow:
        raise Unfit("invalid_argument") from None


def _extract(pattern: str, text: str, forms: list[Form], today: date | None) -> Extracted:
    matcher = Matcher(len(text))
    tokens = [token.span() for token in TOKEN.finditer(text)]
    values: list[Any] = []
    matches, spans, cut = [], [], set()
    for match in matcher.find_all(pattern, text):
        groups = range(1, len(match.groups()) + 1) or [0]
        group = next((each for each in groups if match[each] is not None), None)
        if group is None or not (words := match[group].strip()):
            continue
        # A look-behind says that the value is meant to start inside a token.
        edges = [match.end()] if pattern.startswith("(?<=") else match.span()
        if inside := [token for edge in edges if (token := _token_around(edge, tokens))]:
            cut.update(inside)
        elif len(values) < 2:
            matches.append(match.span())
            spans.append((start := text.index(words, match.start(group)), start + len(words)))
            if (value := convert(words, forms, today)) not in values:
                values.append(value)
    cut_texts = {text[start:end] for start, end in cut}
    if any(not re.search(r"[^\W\d]", token) for token in cut_texts):
        # The pattern cannot read the number that was given. Leaving it out would change the request.
        raise Unfit("invalid_argument")
    lists = (token.split("/") for token in cut_texts if "/" in token)
    if len(values) > 1 or any(all(matcher.fullmatch(pattern, part) for part in parts) for parts in lists):
        raise Unfit("ambiguous_argument")
    if not values:
        raise Unfit("missing_argument")
    return Extracted(values[0], matches, spans)


def _token_around(edge: int, tokens: list[Span]) -> Span | None:
    before = bisect_left(tokens, (edge,))
    return tokens[before - 1] if before and edge < tokens[before - 1][1] else None
