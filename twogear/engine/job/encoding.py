"""Records as frozen types, and the JSON that they are stored as.

A record's fields go to its `data`, which is kept for good and holds only names, versions, digests and
figures. Fields marked `Content` go to its `content`, of which the chain holds only a salted digest, so that
it can be erased. A field at its default is left out, unless it is marked `Always`.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, dataclass_transform, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

T = TypeVar("T")

Content = Annotated[T, "content"]
Always = Annotated[T, "always"]
Json = dict[str, Any]

_KINDS: dict[str, type["Record"]] = {}


class Unreadable(Exception):
    """A stored record is damaged, or comes from a newer release."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Part:
    """A record, or an object inside one."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Record(Part):
    KIND: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind:
            cls.KIND, _KINDS[kind] = kind, cls


@dataclass(frozen=True)
class _Field:
    name: str
    is_content: bool
    default: Any
    """MISSING for a field that is always written."""
    blank: Any
    """Makes the value of required content that is erased."""


def _layout_of(cls: Any) -> list[_Field]:
    layout = []
    for each in fields(cls):
        marks = getattr(each.type, "__metadata__", ())
        default = each.default if each.default_factory is MISSING else each.default_factory()
        kind: Any = getattr(each.type, "__origin__", None)
        kind = get_origin(kind) or kind
        blank = (kind if kind in (str, list, dict) else type(None)) if default is MISSING else None
        layout.append(_Field(each.name, "content" in marks, MISSING if "always" in marks else default, blank))
    return layout


_layout: Callable[[Any], list[_Field]] = cache(_layout_of)
_adapter: Callable[[Any], TypeAdapter[Record]] = cache(TypeAdapter)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return encode(value)[0]
    if isinstance(value, list) and value and is_dataclass(value[0]):
        return [encode(part)[0] for part in value]
    return value


def encode(record: Any) -> tuple[Json, Json]:
    """The record's data, and its content."""
    data: Json = {}
    content: Json = {}
    for each in _layout(record.__class__):
        value = getattr(record, each.name)
        if each.default is MISSING or value != each.default:
            (content if each.is_content else data)[each.name] = _plain(value)
    return data, content


def decode(kind: str, data: Json, content: Json | None) -> Record:
    """With no `content`, as when it is erased or was not read, those fields are empty."""
    if (cls := _KINDS.get(kind)) is None:
        raise Unreadable(f"this release knows no record of the kind {kind!r}")
    if content is None:
        content = {each.name: each.blank() for each in _layout(cls) if each.is_content and each.blank}
    try:
        record: Record = _adapter(cls).validate_python(content | data)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"][:1]))
        raise Unreadable(
            f"this release cannot read the field {place!r} of a record of the kind {kind}"
        ) from None
    return record
