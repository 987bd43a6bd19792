"""Characters that a reader cannot see, or that change how the text around them is shown."""

import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from twogear.engine.canonical import dumps

_NOT_PLAIN = re.compile(r"[^\n\t -~]")
_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Zl", "Zp", "Zs"})
# Drawn as nothing, though Unicode files them as letters, marks, symbols or unassigned.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    "\U000e0000-\U000e0fff]"
)
# Ordinary French, Persian, Japanese and emoji need these, and none of them reorders anything.
_OF_PROSE = frozenset("\u00a0\u202f\u3000\u200c\u200d\ufe0e\ufe0f")


def reveal(text: str, show: Callable[[str], str], *, exact: bool = False) -> str:
    """Put `show(character)` in each one's place. `exact` is for values, where every character counts."""

    def shown(found: re.Match[str]) -> str:
        character = found[0]
        unseen = unicodedata.category(character) in _CATEGORIES or _BLANK.match(character)
        return show(character) if unseen and (exact or character not in _OF_PROSE) else character

    return _NOT_PLAIN.sub(shown, text)


def exact_json(value: Any, *, indent: int | None = None) -> str:
    """JSON in which every script stays readable, and only what cannot be seen is escaped."""
    text = dumps(value, ensure_ascii=False, indent=indent)
    return reveal(text, lambda character: json.dumps(character)[1:-1], exact=True)
