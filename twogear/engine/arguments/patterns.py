"""Extracting a value with the agent file's `pattern`."""

import re
from datetime import date
from typing import Any

from twogear.engine.arguments.forms import Form, Unfit, convert
from twogear.engine.arguments.words import TOKEN, Span


def extract(pattern: str, text: str, forms: list[Form], today: date | None) -> tuple[Any, list[Span]]:
    """The value, and where the pattern matched."""
    tokens = list(TOKEN.finditer(text))
    values: list[Any] = []
    spans, listed = [], False
    for match in re.finditer(pattern, text):
        groups = [group for group in match.groups() if group is not None] if match.groups() else [match[0]]
        if not groups or not groups[0].strip():
            continue
        # A look-behind says that the value is meant to start inside a token.
        edges = [match.end()] if pattern.startswith("(?<=") else match.span()
        cut = [token[0] for token in tokens if any(token.start() < edge < token.end() for edge in edges)]
        if any(not re.search(r"[^\W\d]", token) for token in cut):
            # The pattern cannot read the number that was given. Leaving it out would change the request.
            raise Unfit("invalid_argument")
        listed |= any(
            "/" in token and all(re.fullmatch(pattern, p) for p in token.split("/")) for token in cut
        )
        if not cut:
            spans.append(match.span())
            if (value := convert(groups[0].strip(), forms, today)) not in values:
                values.append(value)
    if listed or len(values) > 1:
        raise Unfit("ambiguous_argument")
    if not values:
        raise Unfit("missing_argument")
    return values[0], spans
