"""From the head's evidence to the probability that its choice is right."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder.model import Floats

Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Weights of the evidence, and a constant. They were fitted on 120 small agents drawn from CLINC150 and
# BANKING77, on validation requests of which a sixth had no tool. A few dozen examples with no mistake
# among them cannot show where mistakes begin, so an agent starts from these.
_PRIOR = np.array([0.48, -0.72, 3.28, 1.4, -0.43, 0.43, 0.93, -0.01, 0.0, 0.0, -0.91])
_PULL_ON_WEIGHTS = np.array([20.0, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 20.0, 0.1, 0.1, 1.0])
_PULL_ON_SCALE = np.array([8.0, 2.0])
_ROWS_FOR_OWN_SCALE = 100


@dataclass(frozen=True)
class Calibration:
    """A score that weighs the evidence, and a temperature and a shift for it (Platt scaling)."""

    weights: list[float]
    scale: list[float]
    by_risk: dict[str, list[float]]
    """The scales of the risk classes that have enough rows for one of their own."""

    @classmethod
    def fit(cls, evidence: Floats, right: Flags, risks: Sequence[str], emphasis: Doubles) -> Self:
        """`emphasis` gives each row its share of the traffic. It shapes the ranking, and not the scale."""
        features = _with_constant(evidence)
        weights = regress(features, right, emphasis, _PRIOR, _PULL_ON_WEIGHTS)
        scores = _with_constant(features @ weights)

        def scale_of(rows: Flags, start: Doubles) -> list[float]:
            slope, shift = regress(scores[rows], right[rows], np.ones(rows.sum()), start, _PULL_ON_SCALE)
            # A negative slope would put the worst guesses first.
            return [max(float(slope), 0.05), float(shift)]

        scale = scale_of(np.ones(len(right), dtype=bool), np.array([1.0, 0.0]))
        classes = {risk: np.array(risks) == risk for risk in sorted(set(risks))}
        by_risk = {
            risk: scale_of(rows, np.array(scale))
            for risk, rows in classes.items()
            if _ROWS_FOR_OWN_SCALE <= rows.sum() < len(rows)
        }
        return cls(weights.tolist(), scale, by_risk)

    def confidence(self, evidence: Floats, risks: Sequence[str]) -> Doubles:
        slope, shift = np.array([self.by_risk.get(risk, self.scale) for risk in risks]).reshape(-1, 2).T
        return sigmoid(slope * (evidence @ self._slopes + self.weights[-1]) + shift)

    @cached_property
    def _slopes(self) -> Doubles:
        return np.array(self.weights[:-1])


def fit_scale(log_odds: Doubles, right: Flags) -> list[float]:
    """A temperature and a shift for another model's log odds, drawn towards leaving them as they are."""
    start, rows = np.array([1.0, 0.0]), np.ones(len(right))
    slope, shift = regress(_with_constant(log_odds), right, rows, start, _PULL_ON_SCALE)
    return [max(float(slope), 0.05), float(shift)]


def scaled(log_odds: Doubles, scale: Sequence[float]) -> Doubles:
    return sigmoid(scale[0] * log_odds + scale[1])


def regress(features: Doubles, right: Flags, emphasis: Doubles, start: Doubles, pull: Doubles) -> Doubles:
    """Logistic regression that is drawn towards `start`."""
    weighted = features * emphasis[:, None]
    # This bound on the Hessian makes every step an improvement, so no line search is needed.
    inverse = np.linalg.inv(weighted.T @ features / 4 + np.diag(pull))
    point = start
    for _ in range(500):
        point = point - inverse @ (weighted.T @ (sigmoid(features @ point) - right) + pull * (point - start))
    return point


def _with_constant(columns: Floats | Doubles) -> Doubles:
    return np.column_stack([columns, np.ones(len(columns))])


def sigmoid(values: Doubles) -> Doubles:
    return np.asarray(1 / (1 + np.exp(-np.minimum(np.maximum(values, -30), 12))))
