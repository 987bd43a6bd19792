"""The parts of a request that look like values."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from twogear.engine.arguments.dates import DATE
from twogear.engine.arguments.forms import NUMBER_WORDS
from twogear.engine.arguments.words import FILLERS, Span, Unit, unit_named

Kind = Literal["quoted", "email", "url", "moment", "date", "numbers", "number", "part", "code", "name"]

_DIGITS = r"[-−]?(?:\d{1,3}(?:[ \u00a0\u202f]\d{3})+(?:[,.]\d+)?(?!\d)|\d+(?:[,.'’]\d+)*|\.\d+)(?:e-?\d\d?)?"
_THOUSANDS_OR_DECIMALS = re.compile(r"[-−]?[1-9]\d{0,2}\.\d{3}")
"""3.000 is three in London, and three thousand in Berlin."""
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SPELLED = "|".join(word for word in NUMBER_WORDS if word != "one")
# Not a number in "this one", "a new one" and "one more time".
_ONE = "".join(f"(?<!{word} )" for word in ("this", "that", "the", "new", "another", "right", "correct"))
_ONE += r"one(?= \w)(?! (?:more|last) time)"
_LARGE = r"(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|dozen|hundred|thousand"
_AMOUNTS = f"portion|twice|double|some of|{_LARGE}"
_CAPITALISED = r"[A-ZÀ-Þ][^\W\d_]*(?:[-&.'’](?!s\b)[^\W\d_]+)*(?![\w@-])"
_END = r"(?![\w@]|[-./:^]\w)"
_PATTERNS: dict[Kind, str] = {
    "quoted": r"\"[^\"\n]+\"|“[^”\n]+”|`[^`\n]+`|'(?:[^'\n]|(?<=\w)'(?=\w))++'(?!\w)",
    "email": r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    "url": r"https?://\S*[\w/]",
    "moment": r"\d{4}-\d\d-\d\dT\d\d:\d\d[\d:.+Z-]*(?<![.])",
    "date": DATE + _END,
    "numbers": r"[\[(] ?-?[\d.]+(?:, ?-?[\d.]+)+ ?[\])]",
    "number": (
        rf"(?P<sign>[$€£] ?)?(?P<digits>{_DIGITS}|(?i:{_SPELLED}|{_ONE}))"
        rf"(?: (?P<scale>{'|'.join(_SCALES)}))?(?P<suffix> ?[%$€£]|°?[a-zA-Z]{{1,3}}(?:/[a-z]+(?:\^?\d)?)?)?{_END}"
    ),
    "part": rf"(?i:half|(?:a|one) (?:third|quarter)|part(?:ial(?:ly)?|ly)?|{_AMOUNTS})\b|[½¼¾]",
    "code": r"(?=[\w./:^+-]{0,80}?(?:\d|\w[_/]\w|\w\w\.[a-z]{2}))[./]{0,2}\w+(?:[-./:^+]\w+)*",
    "name": rf"{_CAPITALISED}(?: (?:(?:of|de|van|von|da|the|of the|&) )?{_CAPITALISED})*(?:(?<=Inc|Ltd|\w\.[A-Z])\.)?",
}
_MENTION = re.compile(r"(?<![\w.-])(?:" + "|".join(f"(?P<{k}>{p})" for k, p in _PATTERNS.items()) + ")")
_NEXT_WORD = re.compile(r"[ -]([A-Za-z]+)\b(?![-\d])")


@dataclass(frozen=True)
class Mention:
    kind: Kind
    span: Span
    text: str
    """Without its quotation marks."""
    number: Decimal | None = None
    """None also for a number that could be read in two ways."""
    unit: Unit | None = None


def mentions_in(text: str) -> list[Mention]:
    found, position = [], 0
    while match := _MENTION.search(text, position):
        kind, position = next(kind for kind in _PATTERNS if match[kind]), match.end()
        if kind == "number":
            found.append(_number(match, text))
        elif kind == "name" and (_opens_sentence(text, match.start()) or re.match(r"I\b", match[0])):
            position = match.start() + len(match[0].split()[0])  # That capital says nothing.
        elif kind != "name" or not _is_aside(match):
            found.append(Mention(kind, match.span(), match[0][1:-1] if kind == "quoted" else match[0]))
    return found


def _is_aside(match: re.Match[str]) -> bool:
    """A little word with a capital, or an abbreviation in brackets."""
    around = match.string[match.start() - 1] + match.string[match.end() : match.end() + 1]
    return around == "()" or (len(match[0]) > 1 and match[0].casefold() in FILLERS and not match[0].isupper())


def _opens_sentence(text: str, start: int) -> bool:
    return text[:start].rstrip(" ")[-1:] in ("", ".", "!", "?", "\n")


def _number(match: re.Match[str], text: str) -> Mention:
    sign, suffix, digits = (match["sign"] or "").strip(), (match["suffix"] or "").strip(), match["digits"]
    following = _NEXT_WORD.match(text, match.end())
    unit = unit_named(sign or suffix or (following[1] if following else ""))
    if digits.casefold() in NUMBER_WORDS:
        if suffix and not unit:  # A longer word, such as "tent".
            return Mention("name", match.span(), match[0])
        digits = str(NUMBER_WORDS[digits.casefold()])
    if re.fullmatch(
        r"\d{1,3}(?:,\d{3}){2,}" if sign not in ("$", "£") else r"\d{1,3}(?:,\d{3})+(?:\.\d+)?", digits
    ):
        digits = digits.replace(",", "")
    # "5k", "$5m" and "2x" are not 5 and 2.
    scaled = suffix in ("k", "x", "M", "B", "bn") or (sign and suffix)
    doubtful = scaled or _THOUSANDS_OR_DECIMALS.fullmatch(digits)
    readable = re.fullmatch(r"[-−]?\d{0,15}(?:\.\d{1,15})?(?:e-?\d+)?", digits) and not doubtful
    number = Decimal(digits.replace("−", "-")) * _SCALES.get(match["scale"], 1) if readable else None
    return Mention("number", match.span(), match[0], number, unit)
