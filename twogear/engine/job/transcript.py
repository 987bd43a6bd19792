"""A job as the planner sees it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from typing_extensions import TypedDict

from twogear.engine.job.encoding import Part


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
    message: str | None = None
    """What the user sent while the job ran. The source is then `user`."""
    answer: str | None = None
    """A final answer that such a message overtook."""


WAIT = "wait"
ASK_USER = "ask_user"
"""The planner's tool for questions. The exchange has `args["question"]`, and the answer as its outcome."""


class Message(TypedDict):
    role: Literal["user", "assistant"]
    text: str


class Task(Part):
    """What a job is given beside its goal."""

    earlier: list[Message] = field(default_factory=list)
    """The conversation so far: the user and the assistant in turn, and the assistant last."""
    instructions: str = ""
    files: list[str] = field(default_factory=list)
    """The workspace paths of what was attached."""
    output: dict[str, Any] | None = None
    """The caller's own JSON Schema for the job's result."""
