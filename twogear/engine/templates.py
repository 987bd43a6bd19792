"""`{{dotted.path}}` references. They look values up, and pass them through a few filters."""

import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import localcontext
from typing import Any

from twogear.engine.canonical import dumps, exact_decimal, number
from twogear.engine.paths import MissingValue, look_up

EXCERPT_CHARACTERS = 16_000
_REFERENCE = re.compile(r"\{\{\s*([^{}\s|]+(?:\s*\|\s*[^{}\s|]+)*)\s*\}\}")
_CURRENCY = re.compile("[A-Z]{3}")
_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£"}
# ISO 4217. Every other currency has two decimal places.
_PLACES = dict.fromkeys("BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF".split(), 0)  # noqa: SIM905
_PLACES |= dict.fromkeys(["BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"], 3) | {"CLF": 4, "UYW": 4}


def _parts(reference: str) -> tuple[str, list[tuple[str, str]]]:
    """Its path, and each filter's name and argument."""
    path, *filters = (part.strip() for part in reference.split("|"))
    return path, [each.partition(":")[::2] for each in filters]


def _is_path(argument: str) -> bool:
    return bool(argument) and not (argument.isdecimal() or _CURRENCY.fullmatch(argument))


def _texts(template: Any) -> list[str]:
    if isinstance(template, str):
        return [template]
    if isinstance(template, Mapping):
        template = list(template.values())
    return [each for part in template for each in _texts(part)] if isinstance(template, list) else []


def _written(template: Any) -> list[str]:
    return [each for text in _texts(template) for each in _REFERENCE.findall(text)]


def references(template: Any) -> list[str]:
    """Every path that a template reads."""
    parts = map(_parts, _written(template))
    return [each for path, filters in parts for each in [path, *(arg for _, arg in filters if _is_path(arg))]]


def fault_in(template: Any) -> str | None:
    for _, filters in map(_parts, _written(template)):
        for name, argument in filters:
            if (name, bool(argument)) not in (("money", True), ("or", True), ("sum", False)):
                return f"{name!r} is not a filter as written. Use `money:USD`, `or:OTHER.PATH` or `sum`"
    if any(len(re.findall(r"\{\{(?!\{)", text)) > len(_written(text)) for text in _texts(template)):
        return "a template is not closed, or holds more than a path. Write one like {{context.id}}"
    return None


def _value(reference: str, scope: Any) -> Any:
    path, filters = _parts(reference)
    try:
        value, missing = look_up(path, scope), None
    except MissingValue as error:
        value, missing = None, error
    for name, argument in filters:
        if name == "or" and value is None:
            value, missing = look_up(argument, scope) if _is_path(argument) else int(argument), None
        elif name == "sum" and not missing:
            value = _sum(path, value)
        elif name == "money" and not missing:
            value = _money(path, value, look_up(argument, scope) if _is_path(argument) else argument)
    if missing:
        raise missing
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _sum(path: str, values: Any) -> int | float:
    if not (isinstance(values, list) and all(map(_is_number, values))):
        raise MissingValue(path)
    if all(isinstance(each, int) for each in values):
        return int(sum(values))
    with localcontext(prec=100):
        return number(str(sum(map(exact_decimal, values))))


def _money(path: str, minor_units: Any, currency: Any) -> str:
    """No amount is rounded or guessed at: a fraction of a minor unit is no amount."""
    code, units = str(currency).upper(), exact_decimal(minor_units) if _is_number(minor_units) else None
    if units is None or units != int(units) or not _CURRENCY.fullmatch(code):
        raise MissingValue(path)
    places = _PLACES.get(code, 2)
    whole, part = divmod(abs(int(units)), 10**places)
    amount, sign = f"{whole:,}.{part:0{places}}" if places else f"{whole:,}", "-" if units < 0 else ""
    return f"{sign}{_SYMBOLS[code]}{amount}" if code in _SYMBOLS else f"{sign}{amount} {code}"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value, ensure_ascii=False)


def excerpt(text: str, limit: int = EXCERPT_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 3 // 4], text[-limit // 4 :]
    return f"{head}\n[... truncated: this is an excerpt of {len(text):,} characters ...]\n{tail}"


def render(template: Any, scope: Mapping[str, Any], *, null_for: type[MissingValue] | None = None) -> Any:
    """Fill a template in. A string that is one reference and nothing else keeps the value's type.

    A string that lacks a value in the way that `null_for` names becomes null.
    """
    if isinstance(template, Mapping):
        return {key: render(part, scope, null_for=null_for) for key, part in template.items()}
    if isinstance(template, list):
        return [render(part, scope, null_for=null_for) for part in template]
    if not isinstance(template, str):
        return template
    with suppress(*[null_for] if null_for else []):
        if whole := _REFERENCE.fullmatch(template):
            return _value(whole[1], scope)
        return _REFERENCE.sub(lambda found: as_text(_value(found[1], scope)), template)
    return None
