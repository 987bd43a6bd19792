"""Exact amounts where they meet code that has only floats: rules, pydantic and the MCP client."""

import math
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from twogear.engine.canonical import ExactNumber, exact_decimal, holds_exact_number, number

_MAX_NESTING = 8


def _alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    if not isinstance(schema, dict) or depth > _MAX_NESTING:
        return
    yield schema
    if str(reference := schema.get("$ref")).startswith("#"):
        target: Any = root
        for key in str(reference).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _alternatives(target, root, depth + 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for branch in schema.get(keyword, ()):
            yield from _alternatives(branch, root, depth + 1)


def _respell(value: Any, schemas: list[Any], root: dict[str, Any], spell: Callable[[Any], Any]) -> Any:
    """Applies `spell` wherever the schema takes both a number and a string, as that of a `Decimal` does."""
    forms = list({id(form): form for schema in schemas for form in _alternatives(schema, root)}.values())
    if not forms:
        return value
    if isinstance(value, dict):
        return {
            key: _respell(
                part,
                [f.get("properties", {}).get(key, f.get("additionalProperties")) for f in forms],
                root,
                spell,
            )
            for key, part in value.items()
        }
    if isinstance(value, list):
        return [
            _respell(
                part,
                [(f.get("prefixItems", [])[at : at + 1] or [f.get("items")])[0] for f in forms],
                root,
                spell,
            )
            for at, part in enumerate(value)
        ]
    kinds = [form.get("type") for form in forms]
    types = {each for kind in kinds for each in (kind if isinstance(kind, list) else [kind])}
    return spell(value) if {"number", "string"} <= types else value


def as_numbers(args: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with each amount that was given as text, such as "5.00", as the number that it names."""

    def spell(value: Any) -> Any:
        try:
            is_amount = isinstance(value, str) and math.isfinite(float(amount := Decimal(value)))
        except (InvalidOperation, ValueError):
            return value
        return number(str(amount)) if is_amount else value

    return dict(_respell(args, [schema], schema, spell))


def as_digits(args: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with each amount that a JSON reader would round as text, where the schema takes that."""
    if not holds_exact_number(args):
        return args

    def spell(value: Any) -> Any:
        return f"{exact_decimal(value):f}" if isinstance(value, ExactNumber) and float(value) else value

    return dict(_respell(args, [schema], schema, spell))


class StandIns:
    """Plain floats for the exact numbers in a value, in the same order among themselves and shorter numbers.

    500.000000000000000001 rounds to 500, and would pass `amount > 500`. Its stand-in is the next float up.
    """

    def __init__(self, value: Any) -> None:
        self._floats: dict[ExactNumber, float] = {}
        exact = sorted(set(_exact_numbers(value))) if holds_exact_number(value) else []
        for direction, ordered in ((math.inf, exact), (-math.inf, exact[::-1])):
            last = -direction
            for each in ordered:
                if (each > float(each)) == (direction > 0):
                    nearest = max(last, float(each)) if direction > 0 else min(last, float(each))
                    last = self._floats[each] = math.nextafter(nearest, direction)
        self._exact = {stand_in: each for each, stand_in in self._floats.items()}

    def put(self, value: Any) -> Any:
        """The value, with stand-ins for its exact numbers."""
        if self._floats and isinstance(value, dict):
            return {key: self.put(part) for key, part in value.items()}
        if self._floats and isinstance(value, list):
            return [self.put(part) for part in value]
        return self._floats[value] if isinstance(value, ExactNumber) else value

    def number_for(self, text: str) -> float:
        """As `parse_float`, this turns the stand-ins in a result back."""
        return self._exact.get(value := float(text), value)


def _exact_numbers(value: Any) -> Iterator[ExactNumber]:
    if isinstance(value, ExactNumber):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _exact_numbers(part)
