"""The tool head with its calibration, and what it makes of a text."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder.model import Floats
from twogear.system1.heads.calibration import Calibration, Doubles
from twogear.system1.heads.threshold import Certificate
from twogear.system1.heads.tools import Head
from twogear.system1.tensors import Arrays

CLOSE_RUNNER_UP = 0.5
"""The share of the best tool's probability from which the second is a rival."""
_DIGITS = 4
"""Further digits of a probability depend on the size of the batch."""


@dataclass(frozen=True)
class Reading:
    tool: str | None
    """None: no tool fits."""
    confidence: float
    """The probability that the first of `ranking` is right."""
    ranking: list[tuple[str, float]]
    """Tools and their calibrated probabilities, best first."""
    close: bool
    """Whether the second tool rivals the first."""
    vector: Floats
    """What `Encoder.encode` gives for this text, so that other heads need no pass of their own."""
    nearest: float | None = None
    """The cosine to the tool's nearest example, where that is known."""


@dataclass(frozen=True)
class Opinion:
    """Another model's choice of a first tool. The first four are as in a `Reading`."""

    tool: str | None
    confidence: float
    ranking: list[tuple[str, float]]
    close: bool
    certificate: Certificate | None = None
    """That model's own."""

    def reading(self, vector: Floats) -> Reading:
        return Reading(self.tool, self.confidence, self.ranking, self.close, vector)


@dataclass(frozen=True)
class ToolClassifier:
    tools: list[str]
    """In the order of the head's classes."""
    risks: list[str]
    head: Head
    calibration: Calibration

    def read(self, layers: Floats, ranked: int | None = None) -> list[Reading]:
        """Takes what `Encoder.layers` gives. Ranks every tool, or only so many."""
        if not self.tools or not len(layers):
            return [Reading(None, 0.0, [], False, each[0]) for each in layers]
        choices, rows = self.head.choose(layers), np.arange(len(layers))[:, None]
        labels = choices.label.tolist()
        confidence = self.calibration.confidence(choices.evidence, [self.risks[label] for label in labels])
        confidence = np.minimum(confidence.round(_DIGITS), 1 - 10**-_DIGITS)[:, None]
        raw = choices.probabilities.astype(float) + 1e-30
        best = raw[rows, choices.label[:, None]]
        raw[rows, choices.label[:, None]] = 0
        others = _largest(raw[:, :-1], rows, min(ranked or len(self.tools), len(self.tools)) - 1)
        rivals = raw[rows, others]
        # The others share what doubt is left, but never overtake the best.
        scale = np.minimum((1 - confidence) / raw.sum(axis=1, keepdims=True), confidence / best)
        shares = np.concatenate(
            [confidence, np.minimum(rivals * scale, confidence).round(_DIGITS)], 1
        ).tolist()
        close = (rivals[:, :1] >= CLOSE_RUNNER_UP * best).any(axis=1).tolist()
        names = self._names[np.concatenate([choices.label[:, None], others], 1)].tolist()
        rest = zip(close, layers[:, 0], choices.evidence[:, 1].tolist(), strict=True)
        return [
            Reading(own[0] if fits else None, share[0], [*zip(own, share, strict=True)], *more)
            for own, share, fits, more in zip(names, shares, choices.fits.tolist(), rest, strict=True)
        ]

    @cached_property
    def _names(self) -> NDArray[np.object_]:
        return np.array(self.tools, dtype=object)

    def to_parts(self) -> tuple[dict[str, Any], Arrays]:
        facts = {"tools": self.tools, "risks": self.risks, "calibration": asdict(self.calibration)}
        return facts, {part.name: getattr(self.head, part.name) for part in fields(self.head)}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: Arrays) -> Self:
        return cls(facts["tools"], facts["risks"], Head(**arrays), Calibration(**facts["calibration"]))


def _largest(values: Doubles, rows: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """Each row's columns with the largest values, largest first."""
    negated = -values
    columns = negated.argpartition(count, axis=1)[:, :count]
    return np.asarray(columns[rows, negated[rows, columns].argsort(axis=1, kind="stable")])
