"""`${NAME}` references. They are expanded in parsed values, so a variable cannot add YAML."""

import os
import re
from typing import Any

from twogear.agentfile.document import Document, KeyPath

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
        return os.environ.get(name) or default
    if name not in os.environ:
        raise document.error(
            path,
            f"the environment variable {name} is not set. Set it, or give a default: ${{{name}:-value}}",
        )
    return os.environ[name]
