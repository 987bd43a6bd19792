"""Tool names as the API allows them: letters, digits, `_` and `-`, 64 at most."""

import re
from collections.abc import Iterable

from twogear.engine.canonical import digest

_MAX_LENGTH = 64


class ToolNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._wire = {name: _allowed_form(name) for name in names}
        self._real = {wire: name for name, wire in self._wire.items()}

    def on_wire(self, name: str) -> str:
        return self._wire.get(name) or _allowed_form(name)

    def real(self, wire_name: str) -> str:
        """A name that was not offered stays as it is, for the gate to refuse."""
        return self._real.get(wire_name, wire_name)


def _allowed_form(name: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if readable == name and 0 < len(name) <= _MAX_LENGTH:
        return name
    # The digest keeps `a.b` apart from `a_b`, whichever other tools come and go.
    return f"{readable[: _MAX_LENGTH - 9]}_{digest(name)[:8]}"
