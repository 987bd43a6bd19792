"""Configuration as plain data that remembers where each value was written."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.errors import ConfigError, SpecError

KeyPath = tuple[str | int, ...]

_MOST_CHOICES_LISTED = 15


@dataclass
class Document:
    origin: str
    """What a message begins with: the file's path, or the Python call."""
    data: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    """How numbers and booleans were typed, so that `1.10` stays `1.10` where text is wanted."""
    expanded: dict[KeyPath, tuple[str, str]] = field(default_factory=dict)
    """For each value that read the environment: what was written, and what it became."""

    def error(self, path: KeyPath, message: str) -> ConfigError:
        if path in self.expanded:  # Any variable may hold a secret.
            written, value = self.expanded[path]
            message = message.replace(repr(value), f"the value of {written}")
        ancestors = (path[:length] for length in range(len(path), -1, -1))
        line = next((self.lines[ancestor] for ancestor in ancestors if ancestor in self.lines), None)
        parts = (self.origin if line is None else f"{self.origin}:{line}", _dotted(path), message.rstrip("."))
        return ConfigError(": ".join(filter(None, parts)) + ".")

    @contextmanager
    def locating(self, *section: str | int) -> Iterator[None]:
        """Give each `SpecError` raised inside its file and line. Its path starts at `section`."""
        try:
            yield
        except SpecError as error:
            raise self.error((*section, *error.path), error.message) from None


def _dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def suggestion(wrong: str, choices: Collection[str], *, otherwise: str = "Remove it") -> str:
    """The remedy for a name that is not among the choices."""
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(wrong.casefold(), folded, n=1):
        return f"Did you mean `{folded[nearest[0]]}`? Correct the spelling"
    if not choices:
        return otherwise
    listed = ", ".join(list(choices)[:_MOST_CHOICES_LISTED])
    return f"{otherwise}, or use one of: {listed}{' and more' if len(choices) > _MOST_CHOICES_LISTED else ''}"
