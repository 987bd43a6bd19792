"""A form from a tool's schema, and the typed arguments that come back from it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from twogear.engine.canonical import loads, version_of
from twogear.engine.errors import InvalidRequest
from twogear.engine.invisible import exact_json, reveal
from twogear.engine.limits import MAX_DEPTH, too_deep

Control = Literal["text", "number", "choice", "json"]

_MOST_HOPS = 8
_HINTS = {
    "integer": "a whole number",
    "number": "a number",
    "array": "a list, as JSON",
    "string": "text in quotes, as JSON",
}
_LIMITS = {"minimum": "at least {}", "maximum": "at most {}", "maxLength": "up to {} characters"}


@dataclass(frozen=True)
class Field:
    name: str
    control: Control
    text: str
    """What the control holds at first. Empty if the argument is not given."""
    required: bool
    hint: str
    options: dict[str, str]
    """For a choice: each value as JSON, and how it reads."""
    whole: bool
    prefix: str = "arg"

    @property
    def key(self) -> str:
        """An argument's own name could be any text, or that of another of the form's fields."""
        return f"{self.prefix}-{version_of(self.name)}"


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Sees through a local `$ref`, and through "this or null"."""
    for _ in range(_MOST_HOPS):
        if not isinstance(schema, dict):
            return {}
        inner: Any = root
        branches = [
            branch
            for word in ("anyOf", "oneOf", "allOf")
            for branch in schema.get(word, ())
            if branch != {"type": "null"}
        ]
        if str(schema.get("$ref")).startswith("#/"):
            for name in schema["$ref"].split("/")[1:]:
                inner = inner.get(name) if isinstance(inner, dict) else None
        elif len(branches) == 1:
            inner = branches[0]
        else:
            return schema
        own = {word: part for word, part in schema.items() if word not in ("$ref", "anyOf", "oneOf", "allOf")}
        schema = (inner if isinstance(inner, dict) else {}) | own
    return {}


def _type_of(schema: dict[str, Any]) -> str | None:
    declared = schema.get("type")
    types = [each for each in (declared if isinstance(declared, list) else [declared]) if each != "null"]
    return types[0] if len(types) == 1 else None


def _survives_a_text_box(value: Any) -> bool:
    """A browser changes some characters, and would hide others from whoever edits."""
    return isinstance(value, str) and reveal(value, lambda _: "", exact=True) == value


def _field(name: str, schema: dict[str, Any], required: bool, value: Any) -> Field:
    kind, text = _type_of(schema), "" if value is None else exact_json(value)
    choices = [True, False] if kind == "boolean" else schema.get("enum", ())
    options = {
        exact_json(each): str(each) if each and _survives_a_text_box(each) else exact_json(each)
        for each in choices
        if each is not None
    }
    control: Control = "json"
    if options and (value is None or text in options):
        control, hint = "choice", ""
    elif kind == "string" and (value is None or _survives_a_text_box(value)):
        control, text, hint = "text", value or "", ""
    elif kind in ("integer", "number"):
        control, hint = "number", _HINTS[kind]
    else:
        text, hint = text and exact_json(value, indent=2), _HINTS.get(kind or "", "as JSON")
    limits = [wording.format(schema[word]) for word, wording in _LIMITS.items() if word in schema]
    terms = ", ".join(filter(None, [hint, *limits]))
    about = str(schema.get("description", "")).strip().rstrip(".")
    sentences = (about, terms[:1].upper() + terms[1:], "" if required else "Optional")
    return Field(
        name,
        control,
        text,
        required,
        " ".join(f"{each}." for each in sentences if each),
        options,
        kind == "integer",
    )


def fields_of(schema: dict[str, Any], args: Mapping[str, Any]) -> list[Field]:
    whole = _resolved(schema, schema) if "properties" not in schema else schema
    properties, required = whole.get("properties", {}), whole.get("required", ())
    return [
        _field(name, _resolved(properties.get(name), schema), name in required, args.get(name))
        for name in dict.fromkeys([*properties, *args])
    ]


def answer_fields(schema: dict[str, Any] | None) -> list[Field]:
    """For a job whose `output` is an object."""
    return [replace(field, prefix="out") for field in fields_of(schema or {}, {})]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def parse_json(text: str, problem: str) -> Any:
    try:
        value = loads(text, parse_constant=_finite)
    except (ValueError, RecursionError):
        raise InvalidRequest(problem) from None
    if too_deep(value):
        raise InvalidRequest(f"A value is nested over {MAX_DEPTH} levels deep. Flatten it.")
    return value


def _value(field: Field, typed: str) -> Any:
    if field.control == "text":
        return typed or None
    if not typed.strip():
        return None
    # To a schema 20.00 is a whole number. To whoever typed it into `cents`, it is twenty dollars.
    if field.control == "number" and field.whole and not re.fullmatch(r"\s*-?(0|[1-9][0-9]*)\s*", typed):
        raise InvalidRequest(
            f"{field.name} takes a whole number, such as 1900, with no point, comma or unit."
        )
    if field.control == "number":
        return parse_json(typed, f"{field.name} is not a number. Write it like 1900 or 19.5, with no unit.")
    return parse_json(typed, f'{field.name} is not JSON. Write it like "text", [1, 2] or {{"key": true}}.')


def changes(fields: list[Field], form: Mapping[str, str]) -> dict[str, Any]:
    """Only what a person changed, so that all else stays exactly as it was. None removes an argument."""
    return {
        field.name: _value(field, form[field.key])
        for field in fields
        if form.get(field.key, field.text) != field.text
    }
