"""Where a value came from, found by comparing it with what the job has seen."""

import re
import unicodedata
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, get_args

from twogear.engine.canonical import exact_decimal
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Origin

_MOST_CHARACTERS_SEARCHED = 10**9
"""Many values times much text is quadratic. Past this, the values that are left count as untrusted."""
_COST_OF_A_CANDIDATE = 1000
_VALUES_INDEXED_QUICKLY = 5000
"""About 10 ms of work."""

_WORD = re.compile(r"\w+")
_TOKEN_START = re.compile(r"(?<![\w@])(?<!\w[.,-])")
_TOKEN_END = re.compile(r"(?![\w@])(?![.,-]\w)")


def least_trusted(origins: Iterable[Origin]) -> Origin:
    return max(origins, key=get_args(Origin).index)


def _skeleton(text: str) -> str:
    """Letters and digits alone, so that respacing or recasing a value does not change its origin."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


_skeleton_of_result = lru_cache(1024)(_skeleton)
"""Each call of a session searches the same results."""


class _OutOfWork(Exception):
    pass


class _Allowance:
    """Counted in characters rather than seconds, so that a replay comes to the same origins."""

    def __init__(self) -> None:
        self._left = _MOST_CHARACTERS_SEARCHED

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise _OutOfWork


class _UserText:
    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _words(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for word in _WORD.finditer(self._text):
            places.setdefault(word[0], []).append(word.start())
        return places

    def has(self, span: str, allowance: _Allowance) -> bool:
        """Whole tokens only: `50` is not in `19.50`, nor `corp.com` in `ann@corp.com`."""
        text = self._text
        for start in self._candidates(span, allowance) if len(span) <= len(text) else ():
            allowance.spend(_COST_OF_A_CANDIDATE + len(span))
            is_there = start >= 0 and text.startswith(span, start)
            if is_there and _TOKEN_START.match(text, start) and _TOKEN_END.match(text, start + len(span)):
                return True
        return False

    def _candidates(self, span: str, allowance: _Allowance) -> Iterator[int]:
        allowance.spend(_COST_OF_A_CANDIDATE)
        rarest = min(_WORD.finditer(span), key=lambda word: len(self._words.get(word[0], ())), default=None)
        if rarest:
            yield from (place - rarest.start() for place in self._words.get(rarest[0], ()))
            return
        allowance.spend(len(self._text))
        start = -1
        while (start := self._text.find(span, start + 1)) >= 0:
            yield start


def _key(value: Any, parts: list[int | None]) -> Hashable:
    """Equal for equal JSON values. A container is named by the numbers of its parts, so it is read once."""
    if isinstance(value, dict):
        return frozenset(zip(value, parts, strict=True))
    if isinstance(value, list):
        return "list", *parts
    if isinstance(value, float):
        exact = exact_decimal(value)
        return "scalar", str(int(exact) if exact.is_finite() and exact == int(exact) else exact)
    return value if isinstance(value, str) else ("scalar", str(value))


def _parts(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


class Provenance:
    """Adding costs next to nothing. Values are indexed when an origin is first asked for, or by `index`."""

    def __init__(self, remembered_results: int) -> None:
        self._unindexed: list[tuple[Any, Origin]] = []
        self._numbers: dict[Hashable, int] = {}
        self._origins: dict[int | None, Origin] = {}
        self._user_texts: list[_UserText] = []
        self._tool_texts: deque[str] = deque(maxlen=remembered_results)

    def add_context(self, context: dict[str, Any]) -> None:
        self._unindexed += [(value, "context") for value in context.values()]

    def add_trusted(self, fields: dict[str, Any]) -> None:
        self._unindexed += [(value, "trusted") for value in fields.values()]

    def add_user_text(self, text: str) -> None:
        self._user_texts.append(_UserText(text))

    def add_tool_text(self, text: str) -> None:
        self._tool_texts.append(text)

    def origin_of(self, value: Any) -> Origin:
        return self.origins_of({"": value})[""]

    def origins_of(self, args: Mapping[str, Any]) -> dict[str, Origin]:
        """The origin of each argument, under one limit of work for all of them."""
        self.index()
        allowance = _Allowance()
        return {name: self._trace(value, allowance)[1] for name, value in args.items()}

    def has_much_to_index(self) -> bool:
        """Quick at any size: it stops counting at the limit."""
        found = [value for value, _ in self._unindexed]
        for value in found:
            found += islice(_parts(value), _VALUES_INDEXED_QUICKLY)
            if len(found) > _VALUES_INDEXED_QUICKLY:
                return True
        return False

    def index(self) -> None:
        while self._unindexed:
            self._index(*self._unindexed.pop())

    def _index(self, value: Any, origin: Origin) -> int:
        key = _key(value, [self._index(part, origin) for part in _parts(value)])
        number = self._numbers.setdefault(key, len(self._numbers))
        if self._origins.get(number) != "context":
            self._origins[number] = origin
        return number

    def _trace(self, value: Any, allowance: _Allowance) -> tuple[int | None, Origin]:
        traced = [self._trace(part, allowance) for part in _parts(value)]
        number = self._numbers.get(_key(value, [number for number, _ in traced]))
        origins = {origin for _, origin in traced}
        if number in self._origins:
            return number, self._origins[number]
        if isinstance(value, dict):
            # Its keys are somebody's choice too, so trusted values alone do not make it trusted.
            return None, "untrusted" if "untrusted" in origins else "generated"
        if origins:
            return None, least_trusted(origins)
        try:
            return None, self._search(as_text(value), allowance)
        except _OutOfWork:
            return None, "untrusted"

    def _search(self, text: str, allowance: _Allowance) -> Origin:
        if text.strip() and any(said.has(text, allowance) for said in self._user_texts):
            return "user"
        skeleton = _skeleton(text)
        for seen in map(_skeleton_of_result, self._tool_texts) if skeleton else ():
            allowance.spend(len(seen) + 100)
            if skeleton in seen:
                return "untrusted"
        return "generated"
