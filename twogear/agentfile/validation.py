"""Checking plain data against the spec's types, with one plain message for the first mistake."""

from collections.abc import Callable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from twogear.agentfile.document import Document, KeyPath, suggestion
from twogear.engine.spec.fields import NAME_PATTERN

Model = TypeVar("Model", bound=BaseModel)

_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_BOUNDS = {
    "greater_than": ("gt", "more than"),
    "greater_than_equal": ("ge", "at least"),
    "less_than": ("lt", "less than"),
    "less_than_equal": ("le", "at most"),
}


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation


def _is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _describe(kind: Any) -> str:
    if _is_model(kind):
        return f"a mapping with keys from: {', '.join(_keys(kind))}"
    if get_origin(kind) is Literal:
        return " or ".join(f"`{choice}`" for choice in get_args(kind))
    if get_origin(kind) is list:
        return "a list, like [a, b]"
    return "a mapping, like {key: value}" if get_origin(kind) is dict else _WORDS.get(kind, "a value")


def _wanted(kinds: list[Any]) -> str:
    return "; or ".join(_describe(kind) for kind in kinds if kind is not NoneType)


def _misfit(document: Document, path: KeyPath, found: str, kinds: list[Any]) -> Exception:
    return document.error(path, f"{found} does not fit here. Write {_wanted(kinds)}")


def conform(document: Document, annotation: Any, value: Any, path: KeyPath) -> Any:
    """Check keys and shapes, which needs no environment. Returns the value as `validate` wants it."""
    kinds = list(_alternatives(annotation))
    if Any in kinds or (value is None and NoneType in kinds):
        return value
    if callable(value) and any(get_origin(kind) is Callable for kind in kinds):
        return value
    if value is None and len(kinds) == 1:  # A section whose lines are all commented out.
        value = [] if get_origin(kinds[0]) is list else {}
        if get_origin(kinds[0]) not in (list, dict) and not _is_model(kinds[0]):
            raise _misfit(document, path, "an empty value", kinds)
    for kind in kinds:
        if isinstance(value, dict) and _is_model(kind):
            return _conform_section(document, kind, value, path)
        if isinstance(value, dict) and get_origin(kind) is dict:
            return {key: conform(document, get_args(kind)[1], value[key], (*path, key)) for key in value}
        if isinstance(value, list) and get_origin(kind) is list:
            return [conform(document, get_args(kind)[0], part, (*path, i)) for i, part in enumerate(value)]
    return _conform_scalar(document, kinds, value, path)


def _conform_section(
    document: Document, model: type[BaseModel], section: dict[str, Any], path: KeyPath
) -> dict[str, Any]:
    keys = _keys(model)
    for key in section:
        if key in keys:
            continue
        name, colon, _ = key.partition(":")
        if colon:  # What follows the colon was meant as a value, and may be a secret.
            raise document.error(path, f"`{name}:` lacks a space after its colon. Add one")
        remedy = suggestion(key, keys, otherwise="Indent it correctly, remove it")
        raise document.error((*path, key), f"unknown key. {remedy}")
    return {key: conform(document, keys[key], part, (*path, key)) for key, part in section.items()}


def _conform_scalar(document: Document, kinds: list[Any], value: Any, path: KeyPath) -> Any:
    takes_text = any(kind is str or get_origin(kind) is Literal for kind in kinds)
    if isinstance(value, str):
        # It may hold a reference, or a number with a unit, so its content is judged later.
        fits = takes_text or any(kind in _WORDS for kind in kinds)
    elif isinstance(value, bool):
        fits = bool in kinds
    else:
        fits = isinstance(value, int | float) and (int in kinds or float in kinds)
    if fits:
        return value
    if takes_text and isinstance(value, int | float):
        return document.spellings.get(path, str(value))
    words = {**_WORDS, dict: "a mapping", list: "a list", NoneType: "an empty value"}
    raise _misfit(document, path, words.get(type(value), f"a {type(value).__name__}"), kinds)


def validate(document: Document, model: type[Model], value: Any, path: KeyPath) -> Model:
    """`value` has been through `conform`."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        faults = [(_key_path(fault, value), fault) for fault in error.errors()]
    # Each member of a union gives a fault. The deepest comes from the member that was meant.
    first = faults[0][0]
    related = [(where, fault) for where, fault in faults if where[: len(first)] == first]
    where, fault = max(
        related,
        key=lambda pair: (len(pair[0]), pair[1]["type"] == "value_error", pair[1]["type"] != "model_type"),
    )
    raise document.error((*path, *where), _explain(fault, list(_alternatives(_annotation(model, where)))))


def _key_path(fault: ErrorDetails, value: Any) -> KeyPath:
    """The fault's location, without the names that pydantic adds for the members of unions."""
    path = []
    for key in fault["loc"]:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            path.append(key)
            value = value[key]  # type: ignore[index]
    return (*path, fault["loc"][-1]) if fault["type"] == "missing" else tuple(path)


def _annotation(annotation: Any, path: KeyPath) -> Any:
    for key in path:
        kind = next(k for k in _alternatives(annotation) if _is_model(k) or get_origin(k) in (list, dict))
        annotation = _keys(kind)[str(key)] if _is_model(kind) else get_args(kind)[-1]
    return annotation


def _explain(fault: ErrorDetails, kinds: list[Any]) -> str:
    """Only values that cannot be secrets are quoted: choices, numbers, durations and patterns."""
    kind, given, details = fault["type"], fault["input"], fault.get("ctx", {})
    wanted = _wanted(kinds)
    if kind == "missing":
        return f"this key is required. Add it, and give it {wanted}"
    if kind == "value_error":
        message = str(details["error"])
        return message if ". " in message else f"{message}. Correct it"
    if kind in _BOUNDS:
        name, words = _BOUNDS[kind]
        return f"{given!r} is out of range. Write a number that is {words} {details[name]:g}"
    if kind == "string_pattern_mismatch" and details["pattern"] == NAME_PATTERN:
        return (
            f"{given!r} is not a usable name. "
            "Use up to 64 letters, digits and `_.-`, beginning with a letter or a digit"
        )
    if kind == "string_pattern_mismatch":
        return f"this value has the wrong form. Write one that matches {details['pattern']}"
    if kind in ("too_short", "string_too_short"):
        return f"this value is too short. Give it a length of at least {details['min_length']}"
    if kind.startswith(("literal", "int", "float", "bool", "finite")):
        digits = ", in plain digits with `.` as the decimal point" if float in kinds else ""
        return f"{given!r} does not fit here. Write {wanted}{digits}"
    return f"{fault['msg']}. Write {wanted}"
