"""JSON that keeps every digit of a number, one byte form for each value, and digests of it."""

import hashlib
import json
import math
import operator
import secrets
from collections.abc import Callable
from contextlib import suppress
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, Self

import rfc8785

if TYPE_CHECKING:
    from pydantic import BaseModel

_UNROUNDED = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_SORTED = json.JSONEncoder(ensure_ascii=False, check_circular=False, sort_keys=True, separators=(",", ":"))


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[["ExactNumber", object], bool]:
    def method(self: "ExactNumber", other: object) -> bool:
        if isinstance(other, float) and math.isfinite(other):
            return compare(Decimal(self.text), exact_decimal(other))
        return compare(Decimal(self.text), other)

    return method


class ExactNumber(float):
    """A JSON number with more digits than a float holds. It prints and compares by all of them.

    It is a float, so that code which only needs its size takes it as one. `json.dumps` and pydantic's
    JSON mode round it, so arguments and results are written with `dumps`.
    """

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self.text = text
        return self

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return ExactNumber, (self.text,)

    def __hash__(self) -> int:
        return hash(Decimal(self.text))

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def number(text: str) -> float:
    """The number that a JSON literal with a fraction or an exponent names: a plain float, if that loses nothing."""
    value = float(text)
    if repr(value) == text or not math.isfinite(value):
        return value
    try:
        return value if Decimal(text) == Decimal(repr(value)) else ExactNumber(text)
    except InvalidOperation:
        raise ValueError("a number's exponent is out of range") from None


def loads(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, keeping every digit."""
    return json.loads(text, parse_float=number, **options)


def dumps(value: Any, *, default: Callable[[Any], Any] | None = None, **options: Any) -> str:
    """`json.dumps`, keeping every digit."""
    marks = Marks()
    hook = None if default is None else lambda part: marks.put(default(part))
    return marks.remove(json.dumps(marks.put(value), default=hook, **options))


def json_of(model: "BaseModel", **options: Any) -> Any:
    """`model_dump(mode="json")`, keeping every digit."""
    if holds_exact_number(dumped := model.model_dump(**options)):
        from pydantic_core import to_jsonable_python  # `--help` does without pydantic.

        return loads(dumps(dumped, default=to_jsonable_python))
    return model.model_dump(mode="json", **options)


class Marks:
    """Carries exact numbers through an encoder that has no hook for floats, as strings with a random prefix."""

    def __init__(self, digits: Callable[[ExactNumber], str] = repr) -> None:
        self._digits = digits
        self._prefix = ""

    def put(self, value: Any) -> Any:
        if not holds_exact_number(value):
            return value
        self._prefix = self._prefix or secrets.token_hex(16)
        return self._marked(value)

    def _marked(self, part: Any) -> Any:
        if isinstance(part, dict):
            return {key: self._marked(each) for key, each in part.items()}
        if isinstance(part, list | tuple):
            return [self._marked(each) for each in part]
        return self._prefix + self._digits(part) if isinstance(part, ExactNumber) else part

    def remove(self, text: str) -> str:
        if not self._prefix:
            return text
        first, *rest = text.split(f'"{self._prefix}')
        return first + "".join(piece.replace('"', "", 1) for piece in rest)


def exact_decimal(value: float) -> Decimal:
    """The decimal that a JSON number names, such as 19.99, rather than the nearest binary fraction."""
    return Decimal(str(value))


def holds_exact_number(value: Any) -> bool:
    """Whether `json.dumps` would round something in the value."""
    pending, seen = [[value]], set()
    while pending:
        for part in pending.pop():
            if (kind := type(part)) is str or kind is int:
                continue
            if kind is ExactNumber:
                return True
            if isinstance(part, (dict, list, tuple)) and id(part) not in seen:
                seen.add(id(part))
                pending.append(part.values() if isinstance(part, dict) else part)  # type: ignore[arg-type]
    return False


def canonical(value: Any) -> bytes:
    """RFC 8785, or sorted ASCII JSON for what it cannot write: huge integers and lone surrogates.

    A number that RFC 8785 would round is written with all its digits.
    """
    with suppress(TypeError, UnicodeError, RecursionError):
        return _SORTED.encode(_plain(value)).encode()
    marks = Marks(lambda exact: str(Decimal(exact.text).normalize(_UNROUNDED)))
    value = marks.put(value)
    try:
        text = rfc8785.dumps(value).decode()
    except (rfc8785.CanonicalizationError, UnicodeError):
        text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return marks.remove(text).encode()


def _plain(value: Any) -> Any:
    """The value as `json`, which is many times quicker, will write in RFC 8785 form. TypeError if it cannot."""
    kind = type(value)
    if kind is dict and "".join(value).isascii():
        return {key: part if type(part) is str else _plain(part) for key, part in value.items()}
    if kind is str or value is None or kind is bool or (kind is int and abs(value) < 2**53):
        return value
    if kind is list or kind is tuple:
        return [*map(_plain, value)]
    if kind is float and (value == 0 or 1e-4 <= abs(value) < 2**53):  # Neither writes an exponent here.
        return int(value) if value.is_integer() else value
    raise TypeError


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def version_of(value: Any) -> str:
    """A digest short enough to read, for naming catalogs, policies and models."""
    return digest(value)[:16]
