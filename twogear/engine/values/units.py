"""Units, so that five dollars is never taken for five cents. Nothing is converted."""

from twogear.engine.values.words import words_of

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
