"""What the planner is given, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.catalog import Tool
from twogear.engine.contracts import Candidate
from twogear.engine.task import Message
from twogear.engine.transcript import Exchange, Turn
from twogear.system2.names import ToolNames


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
