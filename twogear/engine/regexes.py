"""Running the regular expressions that users write. One that backtracks without end is stopped."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

Match: TypeAlias = "regex.Match[str]"
Found = TypeVar("Found")

SECONDS = 0.25
_SECONDS_PER_CHARACTER = 5e-7
"""Ample for a pattern that reads its text once, so that only the pattern can be at fault."""


class TooSlow(Exception):
    """A pattern ran out of time. Whether it matches is not known."""

    def __init__(self, pattern: str) -> None:
        super().__init__(f"the pattern {pattern!r} takes too long on this text. Simplify its repeats")


@lru_cache(maxsize=2048)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern)


def fault(pattern: str) -> str | None:
    """Why this is no regular expression, if it is none."""
    try:
        _compiled(pattern)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        return str(error)
    return None


class Matcher:
    """Matches patterns under one shared limit of CPU time, for texts of about `characters` in all."""

    def __init__(self, characters: int = 0) -> None:
        self._left = SECONDS + characters * _SECONDS_PER_CHARACTER
        self._gave_up: TooSlow | None = None

    def require_time_left(self) -> None:
        """Raises `TooSlow` again, for callers whose own callers swallow it."""
        if self._gave_up:
            raise self._gave_up

    def search(self, pattern: str, text: str) -> bool:
        compiled = _compiled(pattern)
        return bool(self._run(pattern, lambda left: compiled.search(text, concurrent=False, timeout=left)))

    def fullmatch(self, pattern: str, text: str) -> bool:
        compiled = _compiled(pattern)
        return bool(self._run(pattern, lambda left: compiled.fullmatch(text, concurrent=False, timeout=left)))

    def find_all(self, pattern: str, text: str) -> list[Match]:
        compiled = _compiled(pattern)
        return self._run(pattern, lambda left: list(compiled.finditer(text, concurrent=False, timeout=left)))

    def _run(self, pattern: str, match: Callable[[float], Found]) -> Found:
        # The library counts the CPU time of the whole process, so a busy neighbour can trip it early.
        while self._left > 0:
            began = time.thread_time()
            try:
                return match(self._left)
            except TimeoutError:
                continue
            finally:
                self._left -= time.thread_time() - began
        self._gave_up = self._gave_up or TooSlow(pattern)
        raise self._gave_up
