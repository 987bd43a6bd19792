"""Dotted paths into JSON, such as `order.items.0.sku` and `methods.*.id`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any


class MissingValue(LookupError):
    """A path names nothing. The message is the path."""


class ThroughNull(MissingValue):
    """A path goes on past a null, such as the result of a step that was skipped."""


def look_up(path: str, value: Any) -> Any:
    """The value at a path. `*`, and a name that meets a list, give a list of what each element has there.

    Elements that have nothing there, or null, are left out. It is an error if every element lacks the rest.
    """
    try:
        return _follow(path.split("."), value)
    except MissingValue as error:
        raise type(error)(path) from None


def _follow(keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(value, Mapping):
        if key == "*":
            return _from_each(rest, list(value.values()))
        if key in value:
            return _follow(rest, value[key])
    elif isinstance(value, list):
        if not key.isdecimal():
            return _from_each(rest if key == "*" else keys, value)
        if int(key) < len(value):
            return _follow(rest, value[int(key)])
    raise ThroughNull if value is None else MissingValue


def _from_each(keys: Sequence[str], elements: list[Any]) -> list[Any]:
    found = []
    for element in elements:
        try:
            found.append(_follow(keys, element))
        except ThroughNull:
            found.append(None)
        except MissingValue:
            pass
    if elements and not found:
        raise MissingValue
    return [each for each in found if each is not None]


def select(paths: Iterable[str], value: Any) -> dict[str, Any]:
    """What each path names, under that path. Paths that name nothing, or null, are left out."""
    found = {}
    for path in paths:
        with suppress(MissingValue):
            found[path] = look_up(path, value)
    return {path: each for path, each in found.items() if each is not None}


def flatten(values: Mapping[str, Any], prefix: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Every path through nested objects that names a value, with that value."""
    for key, value in values.items():
        if value is not None:
            yield f"{prefix}.{key}", value
        if isinstance(value, Mapping) and depth:
            yield from flatten(value, f"{prefix}.{key}", depth - 1)
