"""A job as the planner sees it: what it was given, and each turn since."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from twogear.engine.job.records import Record
from twogear.engine.spec.agent import Budget


@dataclass
class Exchange:
    """A call, and what its proposer is told of it."""

    id: str
    tool: str
    args: dict[str, Any]
    outcome: str | None = None
    """A marked excerpt of the result, or why the call did not run. None until it is settled."""


@dataclass
class Turn:
    """One decision: calls, a question, or a reply that could not be used."""

    source: str
    exchanges: list[Exchange] = field(default_factory=list)
    native: Any = None
    """The planner's reply as its provider needs it back, reasoning fields included."""
    feedback: str | None = None
    """What was wrong with a malformed reply."""


ASK_USER = "ask_user"
"""The planner's tool for questions. The exchange has `args["question"]`, and the answer as its outcome."""


class Message(TypedDict):
    role: Literal["user", "assistant"]
    text: str


@dataclass(frozen=True)
class Task:
    earlier: Sequence[Message] = ()
    """The conversation so far: the user and the assistant in turn, and the assistant last."""
    instructions: str = ""
    files: Sequence[str] = ()
    """The workspace paths of what was attached."""
    rounds: int | None = None
    """The most rounds of calls. Like the other limits, it applies beside the agent's budget."""
    seconds: int | None = None
    output_tokens: int | None = None

    @staticmethod
    def of(started: Record) -> "Task":
        return Task(**started.data.get("limits", {}), **started.content.get("task", {}))

    def as_recorded(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its share of the record's data, and of its content."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name))}
        limits = {name: value for name, value in given.items() if isinstance(value, int)}
        texts = {name: value for name, value in given.items() if name not in limits}
        return {"limits": limits} if limits else {}, {"task": texts} if texts else {}

    def tighten(self, budget: Budget) -> Budget:
        return budget.model_copy(update={"time": min(budget.time, self.seconds)}) if self.seconds else budget
