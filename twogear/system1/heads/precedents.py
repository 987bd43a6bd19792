"""The learned part of the risk head: requests like those that a person labelled riskier than their tool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twogear.engine.policy.risk import higher
from twogear.engine.spec.agent import Risk
from twogear.engine.spec.catalog import Tool
from twogear.system1.compiler import example_text
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import Encoder, Floats

_MIN_SIMILARITY = 0.6


@dataclass(frozen=True)
class Precedents:
    labels: list[tuple[str, Risk]]
    """The tool and class of each row. Only tools with a raised row have any."""
    vectors: Floats

    @classmethod
    def fit(cls, encoder: Encoder, tools: Sequence[Tool], examples: Sequence[Example]) -> Self:
        declared = {tool.name: tool.rules.risk for tool in tools if tool.rules.effect != "read"}
        rated = [
            (e.tool, higher(e.risk, declared[e.tool]), e) for e in examples if e.tool in declared and e.tool
        ]
        raised = {tool for tool, risk, _ in rated if risk != declared[tool]}
        rows = sorted(
            {(tool, risk, example_text(example)) for tool, risk, example in rated if tool in raised}
        )
        return cls([(tool, risk) for tool, risk, _ in rows], encoder.encode([text for _, _, text in rows]))

    def risk_of(self, tool: str, vector: Floats) -> Risk | None:
        """The class of this tool's nearest example."""
        rows = [at for at, (name, _) in enumerate(self.labels) if name == tool]
        if not rows:
            return None
        cosines = self.vectors[rows] @ vector
        return self.labels[rows[int(np.argmax(cosines))]][1] if cosines.max() >= _MIN_SIMILARITY else None

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        return {"labels": [list(label) for label in self.labels]}, {"vectors": self.vectors}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        return cls([(tool, risk) for tool, risk in facts["labels"]], arrays["vectors"])
