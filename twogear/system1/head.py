"""The tool head: which tool a vector asks for, and the evidence for that choice."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from twogear.system1.encoder import Floats
from twogear.system1.logistic import Labels, fit_weights, log_softmax


@dataclass(frozen=True)
class Choices:
    """One entry for each vector that was scored."""

    label: Labels
    probabilities: Floats
    margin: Floats
    """The chosen class's logit, less the runner-up's."""
    similarity: Floats
    """The cosine to the chosen class's nearest row. A softmax cannot tell that every class is far away."""
    lead: Floats
    """That cosine, less the one to the nearest row of any other class."""


@dataclass(frozen=True)
class Head:
    """Classes are the tools in order of name, then "none"."""

    weights: Floats
    vectors: Floats
    labels: Labels

    @classmethod
    def fit(cls, vectors: Floats, labels: Labels, classes: int) -> Self:
        return cls(fit_weights(vectors, labels, classes), vectors, labels)

    def choose(self, vectors: Floats) -> Choices:
        log_p = log_softmax(vectors @ self.weights)
        label = log_p.argmax(axis=1)
        best_two = np.sort(log_p, axis=1)[:, -2:]
        cosines, own = vectors @ self.vectors.T, self.labels == label[:, None]
        similarity = cosines.max(axis=1, where=own, initial=0)
        lead = similarity - cosines.max(axis=1, where=~own, initial=0)
        return Choices(label, np.exp(log_p), best_two[:, -1] - best_two[:, 0], similarity, lead)
