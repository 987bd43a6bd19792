"""What passes between the learning workflow and its activities: names and outcomes, never a label."""

from dataclasses import dataclass
from typing import Literal

LEARNING_WORKFLOW = "twogear.learning"

Training = Literal["trained", "unchanged", "no_labels", "in_canary"]


@dataclass(frozen=True)
class LearningTask:
    do: Literal["retrain", "judge", "check_drift"]
    tenant: str | None
    """None: every tenant that has labels."""
    by: str
