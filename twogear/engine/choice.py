"""System 1's answer to a playbook's pick or question."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    index: int | None
    """None if System 1 is in doubt."""
    confidence: float
    probabilities: list[float]
