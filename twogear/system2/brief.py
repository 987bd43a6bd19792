"""What the planner is given, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from twogear.engine.job.transcript import Exchange, Message, Turn
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Candidate
from twogear.system2.toolset import Toolset


@dataclass(frozen=True)
class Brief:
    instructions: str
    goal: str
    context: dict[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] | None = ()
    """None offers no tool at all, not even the one for questions."""
    turns: Sequence[Turn] = ()
    omitted_turns: int = 0
    """How many turns came before those in `turns`."""
    escalation_reason: str | None = None
    candidates: Sequence[Candidate] = ()
    earlier: Sequence[Message] = ()
    """The conversation before this job."""
    earlier_calls: Sequence[Exchange] = ()
    """The calls that the conversation's earlier jobs made."""
    caller_instructions: str = ""
    now: datetime | None = None
    output: dict[str, Any] | None = None
    """The JSON Schema that the answer must fit."""


@dataclass(frozen=True)
class Request:
    brief: Brief = field(repr=False)
    body: dict[str, Any] = field(repr=False)
    """Complete but for the output cap, which depends on the budget that is left."""
    input_tokens: int
    """An estimate: a quarter of the body's bytes."""
    toolset: Toolset = field(repr=False)
    used_ids: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class Reply:
    """Exactly one of `exchanges`, `answer` and `malformed` is set."""

    exchanges: list[Exchange] = field(default_factory=list)
    answer: str | None = None
    value: Any = None
    """The answer as data that fits the brief's `output`, or else as text."""
    malformed: str | None = None
    """What was wrong, in words for the planner."""
    native: Any = None
    """JSON, to come back as `Turn.native`."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """With reasoning. None if the provider reported no believable count."""
    cached_tokens: int = 0
    """How many of the input tokens came from the provider's cache."""
    request: Request | None = None
    """What was answered, which is not what was prepared if the provider asked for another form."""
