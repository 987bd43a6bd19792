"""Reading text as the type that a schema asks for."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from twogear.engine.arguments.dates import read_date
from twogear.engine.canonical import number
from twogear.engine.paths import MissingValue, look_up
from twogear.engine.templates import as_text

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


Form = dict[str, Any]

NUMBER_WORDS = {
    word: value
    for value, word in enumerate(
        re.findall(r"\w+", "zero one two three four five six seven eight nine ten eleven twelve")
    )
}
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Fifteen digits are exact in every JSON reader. "1,000" is left out: it is one in half of the world.
_INTEGER = re.compile(r"[-+]?[0-9]{1,15}")
_DECIMAL = re.compile(r"[-+]?[0-9]{0,15}\.[0-9]{1,15}")
_MAX_NESTING = 8


class Unfit(Exception):
    """Why an argument has no value."""

    def __init__(self, code: str, allowed: list[Any] | None = None) -> None:
        self.code = code
        self.allowed = allowed


def forms_of(schema: Any, root: Form, depth: int = 0) -> list[Form]:
    """The alternatives that a property's schema offers, each with at most one type."""
    if not isinstance(schema, dict) or depth > _MAX_NESTING:
        return [{}]
    if str(schema.get("$ref")).startswith("#/"):
        try:
            return forms_of(look_up(schema["$ref"][2:].replace("/", "."), root), root, depth + 1)
        except MissingValue:
            return [{}]
    if isinstance(schema.get("type"), list):
        return [
            form for kind in schema["type"] for form in forms_of(schema | {"type": kind}, root, depth + 1)
        ]
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if branches and "type" not in schema:
        return [form for branch in branches for form in forms_of(branch, root, depth + 1)]
    if schema.get("type") == "array":
        return [schema | {"items": forms_of(schema.get("items"), root, depth + 1)}]
    return [schema | {"enum": [schema["const"]]} if "const" in schema else schema]


def options_of(forms: list[Form]) -> list[Any]:
    return [option for form in forms for option in form.get("enum", [])]


def items_of(forms: list[Form]) -> list[Form]:
    """The forms of the items, if a list is allowed."""
    return [item for form in forms if form.get("type") == "array" for item in form["items"]]


def convert(value: Any, forms: list[Form], today: date | None = None) -> Any:
    """Read text as the schema's type. Other values have a type already, and the schema judges it."""
    if type(value) is int and {form.get("type") for form in forms} - {"null"} == {"string"}:
        value = str(value)
    if not isinstance(value, str):
        return value
    for form in forms:
        if (converted := _read_as(value, form, today)) is not None:
            return converted
    raise Unfit("invalid_argument", options_of(forms) or None)


def _read_as(text: str, form: Form, today: date | None) -> Any:
    if "enum" in form:
        if text in form["enum"]:
            return text
        options = [option for option in form["enum"] if _spelling(as_text(option)) == _spelling(text)]
        return options[0] if len(options) == 1 else None
    match form.get("type", "string"):
        case "string" if form.get("format") == "date":
            day = read_date(text, today)
            return day.isoformat() if day else None
        case "string":
            return text
        case "boolean":
            return TRUTHS.get(text.casefold())
        case "integer" | "number" if _INTEGER.fullmatch(text):
            return int(text)
        case "number" if _DECIMAL.fullmatch(text):
            return number(text)
        case "integer" | "number":
            return NUMBER_WORDS.get(text.casefold())
        case "array":
            return [convert(text, form["items"], today)]
    return None


def _spelling(text: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+", " ", text.casefold())
