"""A call that hands a task to a remote harness. It stays `claimed` for as long as the task is open there."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Delegation:
    accepted_at: float = 0.0
    """When the harness first took the task."""
    turn: int = 0
    """How many remote responses have ended. Each one has an idempotency key of its own."""
    response: str | None = None
    """The one that is running, or that asked `request`."""
    session: str | None = None
    reported: int = 0
    """How many of its output items are on record."""
    request: str | None = None
    prompt: str = ""
    answer: str | None = None

    def follow(self, event: str, content: dict[str, Any]) -> None:
        """The transition of a `delegated` record."""
        if event == "accepted":
            self.response, self.session = content["response"], content["session"]
            self.reported, self.request, self.answer = 0, None, None
        elif event == "progress":
            self.reported += 1
        elif event == "question":
            self.turn, self.request, self.answer = self.turn + 1, content["request"], None
            self.prompt = content.get("prompt", "")
        else:
            self.turn, self.response, self.request = self.turn + 1, None, None
