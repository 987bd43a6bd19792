"""From the head's evidence to the probability that its choice is right."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.head import Choices

Doubles = NDArray[np.float64]

# Weights of margin, similarity, lead and a constant. They were fitted on 120 small agents drawn from
# CLINC150 and BANKING77, on validation requests of which a sixth had no tool. A few dozen examples
# with no mistake among them cannot show where mistakes begin, so an agent starts from these.
_PRIOR = np.array([0.87, 3.0, 6.4, -2.43])
_PRIOR_STRENGTH = 2.0


@dataclass(frozen=True)
class Calibration:
    """Platt scaling of the prior's score."""

    slope: float = 1.0
    shift: float = 0.0

    @classmethod
    def fit(cls, scores: Doubles, right: NDArray[np.bool_]) -> Self:
        features = np.column_stack([scores, np.ones(len(scores))])
        centre, pull = np.array([1.0, 0.0]), np.diag([4 * _PRIOR_STRENGTH, _PRIOR_STRENGTH])
        # This bound on the Hessian makes every step an improvement, so no line search is needed.
        inverse = np.linalg.inv(features.T @ features / 4 + pull)
        point = centre
        for _ in range(500):
            point = point - inverse @ (
                features.T @ (_sigmoid(features @ point) - right) + pull @ (point - centre)
            )
        # A negative slope would put the worst guesses first.
        return cls(max(float(point[0]), 0.05), float(point[1]))

    def confidence(self, scores: Doubles) -> Doubles:
        return _sigmoid(self.slope * scores + self.shift)


def scores_of(choices: Choices) -> Doubles:
    evidence = np.column_stack([choices.margin, choices.similarity, choices.lead])
    return np.asarray(evidence @ _PRIOR[:3] + _PRIOR[3])


def _sigmoid(values: Doubles) -> Doubles:
    return np.asarray(1 / (1 + np.exp(-np.clip(values, -30, 12))))
