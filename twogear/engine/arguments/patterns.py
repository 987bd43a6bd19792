"""Extracting a value with the agent file's `pattern`."""

import re
from bisect import bisect_left
from datetime import date
from typing import Any

from twogear.engine.arguments.forms import Form, Unfit, convert
from twogear.engine.arguments.words import TOKEN, Span
from twogear.engine.regexes import Matcher, TooSlow


def extract(pattern: str, text: str, forms: list[Form], today: date | None) -> tuple[Any, list[Span]]:
    """The value, and where the pattern matched."""
    try:
        return _extract(pattern, text, forms, today)
    except TooSlow:
        raise Unfit("invalid_argument") from None


def _extract(pattern: str, text: str, forms: list[Form], today: date | None) -> tuple[Any, list[Span]]:
    matcher = Matcher(len(text))
    tokens = [token.span() for token in TOKEN.finditer(text)]
    values: list[Any] = []
    spans, cut = [], set()
    for match in matcher.find_all(pattern, text):
        groups = [group for group in match.groups() if group is not None] if match.groups() else [match[0]]
        if not groups or not groups[0].strip():
            continue
        # A look-behind says that the value is meant to start inside a token.
        edges = [match.end()] if pattern.startswith("(?<=") else match.span()
        if inside := [token for edge in edges if (token := _token_around(edge, tokens))]:
            cut.update(inside)
        elif len(values) < 2:
            spans.append(match.span())
            if (value := convert(groups[0].strip(), forms, today)) not in values:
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
    return values[0], spans


def _token_around(edge: int, tokens: list[Span]) -> Span | None:
    before = bisect_left(tokens, (edge,))
    return tokens[before - 1] if before and edge < tokens[before - 1][1] else None
