"""What an outside agent is told of its call."""

from typing import Any, Literal

from twogear.schemas.api import View

CallStatus = Literal["ok", "failed", "blocked", "waiting", "running"]


class CallState(View):
    id: str
    job: str
    status: CallStatus
    result: Any = None
    """What the tool returned, once the status is `ok`."""
    message: str | None = None
    """Why the status is not `ok`, and what an approver changed, in words that can be passed to a model."""

    @property
    def ended(self) -> bool:
        return self.status not in ("waiting", "running")
