"""Turns whatever a tool returns into plain JSON."""

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from twogear.engine.limits import MAX_DEPTH

# Python refuses to write an integer of more than 4,300 decimal digits.
_MAX_INTEGER_BITS = 14_000


def plain_json(value: Any) -> Any:
    """Never raises: the tool has run, and a result that is hard to write down must not hide that."""
    return _convert(value, set())


def _convert(value: Any, ancestors: set[int]) -> Any:
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:
        return value if value.bit_length() <= _MAX_INTEGER_BITS else hex(value)
    if kind is float:
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if id(value) in ancestors:
        return "[circular reference]"
    if len(ancestors) >= MAX_DEPTH:
        return "[nested too deeply]"
    ancestors.add(id(value))
    try:
        simple = _simplify(value)
        if isinstance(simple, dict):
            return {_key(key): _convert(part, ancestors) for key, part in simple.items()}
        if isinstance(simple, list):
            return [_convert(part, ancestors) for part in simple]
        return _convert(simple, ancestors)
    except Exception:
        return f"[{kind.__name__} that cannot be written as JSON]"
    finally:
        ancestors.remove(id(value))


def _simplify(value: Any) -> Any:
    """One step towards JSON. The parts of what it returns may need more."""
    if isinstance(value, dict | list):
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return bytes(value).decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, BaseModel):
        try:
            return value.model_dump(mode="json", by_alias=True, warnings=False)
        except ValueError:
            return value.model_dump(by_alias=True, warnings=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping) or hasattr(value, "keys"):  # Database rows are seldom Mappings.
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, tuple | deque | range | ValuesView | Iterator):
        return list(value)
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return value.tolist()
    for base in (float, int):
        if isinstance(value, base):
            return base(value)
    return to_jsonable_python(value, fallback=str)


def _key(key: Any) -> str:
    return key if type(key) is str else str(plain_json(key))
