"""`{{dotted.path}}` references. They look values up and do nothing else."""

import re
from collections.abc import Mapping
from typing import Any

from twogear.engine.canonical import dumps

EXCERPT_CHARACTERS = 16_000
_REFERENCE = re.compile(r"\{\{\s*([^{}\s]+)\s*\}\}")


class MissingValue(LookupError):
    """A reference names nothing. The message is the reference."""


def references(template: Any) -> list[str]:
    if isinstance(template, str):
        return _REFERENCE.findall(template)
    if isinstance(template, Mapping):
        template = list(template.values())
    return [path for part in template for path in references(part)] if isinstance(template, list) else []


def look_up(path: str, scope: Any) -> Any:
    value = scope
    for key in path.split("."):
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            raise MissingValue(path)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value, ensure_ascii=False)


def excerpt(text: str, limit: int = EXCERPT_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 3 // 4], text[-limit // 4 :]
    return f"{head}\n[... truncated: this is an excerpt of {len(text):,} characters ...]\n{tail}"


def render(template: Any, scope: Mapping[str, Any]) -> Any:
    """Fill a template in. A string that is one reference and nothing else keeps the value's type."""
    if isinstance(template, Mapping):
        return {key: render(part, scope) for key, part in template.items()}
    if isinstance(template, list):
        return [render(part, scope) for part in template]
    if not isinstance(template, str):
        return template
    if whole := _REFERENCE.fullmatch(template):
        return look_up(whole[1], scope)
    return _REFERENCE.sub(lambda found: as_text(look_up(found[1], scope)), template)
