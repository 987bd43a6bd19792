"""Turns whatever a tool returns into plain JSON, and loses none of its values."""

import base64
import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from twogear.engine.canonical import ExactNumber
from twogear.engine.limits import MAX_DEPTH

# Python refuses to write an integer of more than 4,300 decimal digits.
_MAX_INTEGER_BITS = 14_000


def plain_json(value: Any) -> Any:
    """Never raises: the tool has run, and a result that is hard to write down must not hide that."""
    return _convert(value, set())


def _convert(value: Any, ancestors: set[int]) -> Any:
    kind = type(value)
    if value is None or kind is str or kind is bool or kind is ExactNumber:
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
            return {key: _convert(part, ancestors) for key, part in _object(simple.items()).items()}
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
    if type(value).__module__.partition(".")[0] == "pandas" and (simple := _from_pandas(value)) is not value:
        return simple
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
    if isinstance(value, Mapping):
        return _object(value.items())
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, tuple | ValuesView | Iterator):
        return list(value)
    if (row := _from_row(value)) is not None:
        return row
    for method in ("to_dicts", "to_pylist"):  # Tables of Polars and Arrow.
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "fetchall") or (isinstance(value, Sequence) and not isinstance(value, str)):
        return list(value)
    if hasattr(value, "tolist"):  # Arrays and their scalars.
        return value.tolist()
    for base in (float, int):
        if isinstance(value, base):
            return base(value)
    return to_jsonable_python(value, fallback=str)


def _from_row(value: Any) -> dict[str, Any] | None:
    """Database rows are seldom Mappings, and a join may give two columns one name."""
    if (columns := getattr(value, "_fields", None)) and isinstance(value, Sequence):  # SQLAlchemy's.
        return _object(zip(columns, value, strict=True))
    if hasattr(type(value), "__mapper__"):  # Its mapped objects.
        return {column.key: getattr(value, column.key) for column in value.__mapper__.column_attrs}
    if not (hasattr(value, "keys") and hasattr(value, "__getitem__")):
        return None
    names = list(value.keys())
    is_ambiguous = len(set(names)) < len(names)
    return _object((name, value[at if is_ambiguous else name]) for at, name in enumerate(names))


def _from_pandas(value: Any) -> Any:
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind not in ("DataFrame", "Series"):
        return value
    index = value.index
    # Row numbers name nothing, and after `concat` they repeat.
    counts_rows = type(index).__name__ == "RangeIndex" or (index.dtype.kind == "i" and not index.is_unique)
    is_numbered = counts_rows and index.name is None
    if kind == "Series":
        return list(value) if is_numbered else _object(value.items())
    table = value if is_numbered else value.reset_index(allow_duplicates=True)
    return [_object(zip(table.columns, row, strict=True)) for row in table.itertuples(index=False, name=None)]


def _object(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Keys become text. One that would replace another is numbered, as in `id`, `id_2`."""
    named = [(key if type(key) is str else str(plain_json(key)), part) for key, part in pairs]
    if len(plain := dict(named)) == len(named):
        return plain
    distinct: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for key, part in named:
        name = key
        while name in distinct or (name != key and name in plain):
            counts[key] += 1
            name = f"{key}_{counts[key] + 1}"
        distinct[name] = part
    return distinct
