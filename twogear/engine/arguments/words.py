"""Comparing names, prose and units word by word. No unit is converted: five dollars is never five cents."""

import re

# Scripts from U+2E80 on put no spaces between words, so touching one of their letters joins nothing.
_LETTER = r"[^\W\u2e80-\U0010ffff]"
TOKEN = re.compile(rf"(?:(?<![\w.-])[-−]?\.?(?=\d))?{_LETTER}+(?:(?:[-./:@+]|(?<=\d)[,'](?=\d)){_LETTER}+)*")
NEGATION = re.compile(r"(?i)n['’]t\b|\b(?:not|no|non|never|without|except|exclud\w+|other than|instead of)\b")
FILLERS = frozenset(
    re.findall(
        r"\w+",
        "a an the of is are was be it its this that these for with and or as by on in at to from if which my "
        "me i s has have given default optional whether e g eg etc should will can not specified",
    )
)
_POINTS_BACK = re.compile(r"(?i)\b(?:it|its|that|this|same)\b")
_POINTS_AWAY = re.compile(r"(?i)\b(?:other|another|different|next|previous|second|new)\b")

Span = tuple[int, int]


def words_of(name: str) -> list[str]:
    """`recordId`, `record_id` and "Record ID" all give the same."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def stem(word: str) -> str:
    return re.sub(r"(?<=\w{3})(?:ies|ing|ed|es|s|e|y)$", "", word)[:6]


def stems_of(text: str) -> set[str]:
    return {stem(word) for word in words_of(text) if word not in FILLERS}


def points_back(text: str) -> bool:
    """Whether a request is about something that was named before: "refund it"."""
    return bool(_POINTS_BACK.search(text) and not _POINTS_AWAY.search(text))


def overlaps(span: Span, others: list[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


_SPELLINGS = {
    "money": "dollar $ usd buck|euro € eur|£ gbp|cent penny pence",
    "time": "millisecond ms|second sec|minute min|hour hr|day|week|month|year yr",
    "length": "millimeter mm|centimeter cm|meter metre m|kilometer kilometre km|mile|foot feet ft|inch inche",
    "mass": "gram|kilogram kg kilo|pound lb|ton tonne",
    "data": "byte|kilobyte kb|megabyte mb|gigabyte gb|terabyte tb",
    "share": "percent % percentage",
}
_UNITS = {
    spelling: (dimension, unit.split()[0])
    for dimension, units in _SPELLINGS.items()
    for unit in units.split("|")
    for spelling in unit.split()
}

Unit = tuple[str, str]
"""A dimension and a name."""


def unit_named(word: str) -> Unit | None:
    return _UNITS.get(word.casefold()) or _UNITS.get(word.casefold().removesuffix("s"))


def units_in(text: str) -> set[Unit]:
    # In a name, `min` is a minimum.
    return {unit for word in words_of(text) if word != "min" and (unit := unit_named(word))}
