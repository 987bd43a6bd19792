"""Where a value came from, found by comparing it with what the job has seen."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from twogear.engine.canonical import digest
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Origin


def least_trusted(origins: Iterable[Origin]) -> Origin:
    return max(origins, key=get_args(Origin).index)


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _parts(part)


def _skeleton(text: str) -> str:
    """Letters and digits alone, so that respacing or recasing a value does not change its origin."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def _has_span(text: str, span: str) -> bool:
    """Whole tokens only: `50` is not in `19.50`, nor `corp.com` in `ann@corp.com`."""
    if span not in text:
        return False
    return bool(re.search(rf"(?<![\w@])(?<!\w[.,-]){re.escape(span)}(?![\w@])(?![.,-]\w)", text))


class Provenance:
    def __init__(self, remembered_results: int) -> None:
        self._context: set[str] = set()
        self._trusted: set[str] = set()
        self._user_texts: list[str] = []
        self._tool_texts: deque[str] = deque(maxlen=remembered_results)

    def add_context(self, context: dict[str, Any]) -> None:
        self._context.update(digest(part) for value in context.values() for part in _parts(value))

    def add_trusted(self, fields: dict[str, Any]) -> None:
        self._trusted.update(digest(part) for value in fields.values() for part in _parts(value))

    def add_user_text(self, text: str) -> None:
        self._user_texts.append(text)

    def add_tool_text(self, text: str) -> None:
        self._tool_texts.append(_skeleton(text))

    def origin_of(self, value: Any) -> Origin:
        key = digest(value)
        if key in self._context:
            return "context"
        if key in self._trusted:
            return "trusted"
        if isinstance(value, list) and value:
            return least_trusted(map(self.origin_of, value))
        if isinstance(value, dict):
            # Its keys are somebody's choice too, so trusted values alone do not make it trusted.
            return "untrusted" if "untrusted" in map(self.origin_of, value.values()) else "generated"
        text = as_text(value)
        if text.strip() and any(_has_span(said, text) for said in self._user_texts):
            return "user"
        skeleton = _skeleton(text)
        return "untrusted" if skeleton and any(skeleton in seen for seen in self._tool_texts) else "generated"
