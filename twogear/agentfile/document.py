"""Configuration as plain data that remembers where each value was written, and its `${NAME}` references.

References are expanded in parsed values, so a variable cannot add keys to the file.
"""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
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
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What its references may read."""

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


# `${{result.total}}` is a dollar sign before a template, and matches none of these.
_REFERENCE = re.compile(
    r"(?P<escaped>\$\$\{(?!\{))"
    r"|\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\}"
    r"|\$\{ *[A-Za-z_]"
)


def expand(document: Document, value: Any, path: KeyPath) -> Any:
    """A copy of `value`, which lies at `path` in the document, with its references filled in."""
    if isinstance(value, dict):
        return {key: expand(document, part, (*path, key)) for key, part in value.items()}
    if isinstance(value, list):
        return [expand(document, part, (*path, index)) for index, part in enumerate(value)]
    if not isinstance(value, str):
        return value
    text = _REFERENCE.sub(lambda found: _look_up(document, found, path), value)
    if text != value:
        document.expanded[path] = value, text
    return text


def _look_up(document: Document, found: re.Match[str], path: KeyPath) -> str:
    name, default = found["name"], found["default"]
    if found["escaped"]:
        return "${"
    if name is None:
        raise document.error(
            path, "a reference is malformed. Write ${NAME} or ${NAME:-default}, or $${ for a literal ${"
        )
    if default is not None:
        return document.variables.get(name) or default
    if name not in document.variables:
        raise document.error(
            path,
            f"the environment variable {name} is not set. "
            f"Set it, add it to .env beside the agent, or give a default: ${{{name}:-value}}",
        )
    return document.variables[name]
