"""What the planner is given, and what it answers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.canonical import digest
from twogear.engine.job.transcript import Exchange, Message, Turn
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Candidate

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


@dataclass(frozen=True)
class Brief:
    instructions: str
    goal: str
    context: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    turns: Sequence[Turn] = ()
    omitted_turns: int = 0
    """How many turns came before those in `turns`."""
    escalation_reason: str | None = None
    candidates: Sequence[Candidate] = ()
    earlier: Sequence[Message] = ()
    """The conversation before this job."""
    caller_instructions: str = ""


@dataclass(frozen=True)
class Request:
    body: dict[str, Any] = field(repr=False)
    """Complete but for the output cap, which depends on the budget that is left."""
    input_tokens: int
    """An estimate: a quarter of the body's bytes."""
    names: ToolNames = field(repr=False)
    used_ids: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class Reply:
    """Exactly one of `exchanges`, `answer` and `malformed` is set."""

    exchanges: list[Exchange] = field(default_factory=list)
    answer: str | None = None
    malformed: str | None = None
    """What was wrong, in words for the planner."""
    native: Any = None
    """JSON, to come back as `Turn.native`."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """None if the provider reported no believable count."""
