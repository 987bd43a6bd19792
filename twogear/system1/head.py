"""The tool head: which tool a text asks for, and the evidence for that choice."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder import Floats
from twogear.system1.logistic import Labels, fit_weights, log_softmax

# The middle layer keeps wording that the last one, trained for paraphrase, has thrown away.
_LAYER_WEIGHTS = np.array([1.0, 0.8], dtype=np.float32)
_NEAREST_ROW_WEIGHT = 3.0
_MIN_SIMILARITY = 0.3
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Choices:
    """One entry for each text that was scored."""

    label: Labels
    """The best tool, even where "none" is better still."""
    fits: NDArray[np.bool_]
    """False where "none" wins, or nothing like the text has been seen."""
    probabilities: Floats
    evidence: Floats
    """Three columns. The tool's log odds; the cosine to its nearest row, since a softmax cannot tell that
    every class is far away; and that cosine less the one to the nearest row of any other class."""


@dataclass(frozen=True)
class Head:
    """A logistic regression, and each class's nearest row. Classes are the tools by name, then "none"."""

    weights: Floats
    vectors: Floats
    labels: Labels
    """Ascending."""

    @classmethod
    def fit(cls, layers: Floats, labels: Labels, classes: int) -> Self:
        order = np.argsort(labels, kind="stable")
        return cls(fit_weights(_joined(layers), labels, classes), layers[order, 0], labels[order])

    def choose(self, layers: Floats) -> Choices:
        """Needs at least one tool."""
        nearest = self._nearest(layers[:, 0])
        log_p = log_softmax(_joined(layers) @ self.weights + _NEAREST_ROW_WEIGHT * nearest)
        label = log_p[:, :-1].argmax(axis=1)
        own = np.arange(log_p.shape[1]) == label[:, None]
        log_odds = log_p[own] - np.logaddexp.reduce(np.where(own, -np.inf, log_p), axis=1)
        similarity = nearest[own]
        lead = similarity - nearest.max(axis=1, where=~own, initial=0)
        fits = (log_p[own] > log_p[:, -1]) & (similarity >= _MIN_SIMILARITY)
        return Choices(label, fits, np.exp(log_p), np.column_stack([log_odds, similarity, lead]))

    def _nearest(self, vectors: Floats) -> Floats:
        present, starts = np.unique(self.labels, return_index=True)
        nearest = np.zeros((len(vectors), self.weights.shape[1]), dtype=np.float32)
        for first in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            nearest[rows, present] = np.maximum.reduceat(vectors[rows] @ self.vectors.T, starts, axis=1)
        return nearest


def _joined(layers: Floats) -> Floats:
    weights = _LAYER_WEIGHTS[: layers.shape[1]]
    scaled = layers * (weights / np.linalg.norm(weights))[:, None]
    return np.asarray(scaled.reshape(len(layers), layers.shape[1] * layers.shape[2]))
