"""The tool head with its calibration and bound, and what it makes of a text."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from numpy.typing import NDArray

from twogear.system1.encoder.model import Encoder, Floats
from twogear.system1.heads.calibration import Calibration
from twogear.system1.heads.threshold import Bound
from twogear.system1.heads.tools import Head

CLOSE_RUNNER_UP = 0.5
"""The share of the best tool's probability from which the second is a rival."""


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


@dataclass(frozen=True)
class Prediction:
    """Another model's choice of a first tool, and that model's bound. The first four are as in a `Reading`."""

    tool: str | None
    confidence: float
    ranking: list[tuple[str, float]]
    close: bool
    threshold: float
    certified: bool

    def reading(self, vector: Floats) -> Reading:
        return Reading(self.tool, self.confidence, self.ranking, self.close, vector)


@dataclass(frozen=True)
class ToolClassifier:
    tools: list[str]
    """In the order of the head's classes."""
    risks: list[str]
    measured: list[str]
    """The tools that have labelled rows. The bound says nothing of the others."""
    head: Head
    calibration: Calibration
    bound: Bound

    def read(self, encoder: Encoder, text: str, ranked: int | None = None) -> Reading:
        """Takes masked text. One encoder pass. Ranks every tool, or only so many."""
        return self.read_layers(encoder.layers([text]), ranked)

    def read_layers(self, layers: Floats, ranked: int | None = None) -> Reading:
        if not self.tools:
            return Reading(None, 0.0, [], False, layers[0, 0])
        choices = self.head.choose(layers)
        label = int(choices.label[0])
        confidence = float(self.calibration.confidence(choices.evidence, [self.risks[label]])[0])
        raw = choices.probabilities[0].astype(float) + 1e-30
        # The others share what doubt is left, but never overtake the best.
        rest = raw[:label].sum() + raw[label + 1 :].sum()
        shares = raw * min((1 - confidence) / rest, confidence / raw[label])
        others = [other for other in (-raw[:-1]).argsort(kind="stable")[:ranked].tolist() if other != label]
        ranking = [(self.tools[label], confidence)]
        ranking += [(self.tools[other], min(float(shares[other]), confidence)) for other in others]
        close = bool(others and raw[others[0]] >= CLOSE_RUNNER_UP * raw[label])
        return Reading(
            self.tools[label] if choices.fits[0] else None, confidence, ranking, close, layers[0, 0]
        )

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        facts = {"tools": self.tools, "risks": self.risks, "measured": self.measured}
        facts_of_fit = {"calibration": asdict(self.calibration), "bound": asdict(self.bound)}
        return facts | facts_of_fit, {part.name: getattr(self.head, part.name) for part in fields(self.head)}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        calibration, bound = Calibration(**facts["calibration"]), Bound(**facts["bound"])
        return cls(facts["tools"], facts["risks"], facts["measured"], Head(**arrays), calibration, bound)
