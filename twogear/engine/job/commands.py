"""What passes between workflows and their activities, and so all that Temporal stores."""

import re
from dataclasses import dataclass, field
from typing import Literal

WORKFLOW = "twogear.job"
WAKE_SIGNAL = "wake"
FAULT = "Fault"
"""The type of an activity's failure that waiting will not cure."""

Activity = Literal["decide", "plan", "gate", "execute", "record"]


@dataclass(frozen=True)
class JobRef:
    tenant: str
    uid: str
    """Ours and random."""
    id: str = field(default="", compare=False)
    """The caller's own, for people who read Temporal's UI."""
    records: int = field(default=0, compare=False)
    """The length of the chain when the workflow last saw it."""

    @property
    def workflow_id(self) -> str:
        return f"twogear/{self.tenant}/{self.uid}"

    @staticmethod
    def of_workflow(workflow_id: str) -> "JobRef | None":
        found = re.fullmatch(r"twogear/([\w.-]+)/([0-9a-f-]{36})", workflow_id)
        return JobRef(found[1], found[2]) if found else None


@dataclass(frozen=True)
class Outcome:
    """A workflow's result. It keeps the chain's head in a second place."""

    status: str
    stop_reason: str | None
    records: int
    chain_head: str


@dataclass(frozen=True)
class Command:
    do: Activity
    after: float | None = 0.0
    """Seconds to wait first, unless a signal comes sooner. None: until a signal comes."""
    timeout: float = 60.0
    queue: str | None = None
    """Only in the histories of release 0.1, whose decision workers had a task queue."""
    heartbeat_timeout: float = 5.0
    summary: str = ""
    waits_for: str = ""
    records: int = 0
    outcome: Outcome | None = None
    """Set once the job has ended; there is nothing more to do."""


@dataclass(frozen=True)
class Abandon:
    job: JobRef
    status: Literal["failed", "cancelled"]
    reason: str


def task_queue(agent: str) -> str:
    return f"twogear/{agent}"


def decision_queue(agent: str) -> str:
    return f"twogear/{agent}/decisions"


LEARNING_WORKFLOW = "twogear.learning"

Training = Literal["trained", "unchanged", "no_labels", "in_canary"]


@dataclass(frozen=True)
class LearningTask:
    do: Literal["retrain", "judge", "check_drift"]
    tenant: str | None
    """None: every tenant that has labels."""
    by: str
