"""What System 1 learns from examples besides the first tool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from twogear.engine.catalog import Tool
from twogear.system1.compiler import is_follow_up
from twogear.system1.encoder import Encoder
from twogear.system1.examples import Example

RECIPE = 1
"""Part of a bundle's version, with every field of every example and each tool's schema."""


@dataclass(frozen=True)
class Skills:
    follow_ups: int

    @classmethod
    def fit(
        cls, encoder: Encoder, tools: Sequence[Tool], examples: Sequence[Example], max_error: float
    ) -> Self:
        """Takes all the examples, first steps and follow-ups."""
        return cls(sum(map(is_follow_up, examples)))

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        return {"follow_ups": self.follow_ups}, {}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        return cls(facts["follow_ups"])
