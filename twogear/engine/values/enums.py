"""The option that a misspelt value clearly means."""

import re
from collections.abc import Sequence
from typing import Any

_ENDING = re.compile(r"(?<=\w{4})(?:ing|ion|ed|es|e|s)$")
_MIN_LETTERS = 6
"""Among shorter words, one letter makes another word: "last" is not "lost"."""


def nearest_option(value: str, options: Sequence[Any]) -> Any:
    """Another case or separator, another ending, or one slip of the keys. None unless one option fits."""
    for same in (_spelled_alike, _inflected, _mistyped):
        near = [option for option in options if same(_letters(value), _letters(str(option)))]
        if near:
            return near[0] if len(near) == 1 else None
    return None


def _letters(text: str) -> str:
    # Signs and decimal points carry meaning: "-1" is not "1", nor "C++" "C".
    return re.sub(r"(?<=[^\W\d])[\s_-]+|(?<=\d)[\s_]+(?=\D)", "", text.strip().casefold())


def _spelled_alike(given: str, option: str) -> bool:
    return given == option


def _inflected(given: str, option: str) -> bool:
    return _ENDING.sub("", given) == _ENDING.sub("", option)


def _mistyped(given: str, option: str) -> bool:
    """A letter left out, doubled or swapped. A changed letter or first letter is how opposites differ."""
    if not (given.isalpha() and option.isalpha()) or given[0] != option[0] or len(option) < _MIN_LETTERS:
        return False
    return any(
        given
        in (
            option[:at] + option[at + 1 :],
            option[: at + 1] + option[at:],
            option[:at] + option[at + 1 : at + 2] + option[at] + option[at + 2 :],
        )
        for at in range(1, len(option))
    )
