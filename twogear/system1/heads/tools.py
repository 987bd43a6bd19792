"""The tool head: which tool a text asks for, and the evidence for that choice."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder.model import Floats
from twogear.system1.heads.regression import (
    Labels,
    balanced_shares,
    fit_kernel,
    fit_weights,
    kernel_of,
    log_softmax,
)

EVIDENCE = 10
# The middle layer keeps wording that the last one, trained for paraphrase, has thrown away.
_LAYER_WEIGHTS = np.array([1.0, 0.8], dtype=np.float32)
# Its vectors also lie much closer together, so under one penalty for both layers it would be drowned out.
_STRETCH_IN_FITTING = np.array([0.9, 2.4], dtype=np.float32)
_KERNEL_WEIGHT = 8.0
_LONE_ROW_WEIGHT = 15.0
_FEW_ROWS = 20
_MIN_SIMILARITY = 0.3
_ROWS_AT_ONCE = 512
# Past this, reading every row and kernel weight takes about as long as the encoder does.
_MOST_CLASSES_COMPARED = 256
_SHORTLIST = 24
_LEAST_RIVALS = np.array([[0], [0], [0], [-np.inf]], dtype=np.float32)


@dataclass(frozen=True)
class Choices:
    """One entry for each text that was scored."""

    label: Labels
    """The best tool, even where "none" is better still."""
    fits: NDArray[np.bool_]
    """False where "none" wins, or nothing like the text has been seen."""
    probabilities: Floats
    evidence: Floats
    """The tool's log odds. Since a softmax cannot tell that every class is far away: the cosine to its nearest
    row, its kernel score and the cosine to its centre, each followed by its lead over the other classes.
    The logistic regression's own lead. Last, how tight and how crowded the tool's class is."""


@dataclass(frozen=True)
class Head:
    """A logistic and a kernel regression, added up. Classes are the tools by name, then "none"."""

    weights: Floats
    vectors: Floats
    labels: Labels
    """Ascending."""
    landmarks: Labels
    landmark_weights: Floats
    centres: Floats
    traits: Floats

    @classmethod
    def fit(cls, layers: Floats, labels: Labels, classes: int, least_for_none: float = 0.0) -> Self:
        """Every class weighs the same, however few rows it has, but no row of "none" under `least_for_none`."""
        order, shares = np.argsort(labels, kind="stable"), balanced_shares(labels)
        np.maximum(shares, least_for_none, out=shares, where=labels == classes - 1)
        stretch = np.repeat(_STRETCH_IN_FITTING if layers.shape[1] > 1 else np.float32(1), layers.shape[2])
        weights = fit_weights(_joined(layers) * stretch, labels, shares, classes) * stretch[:, None]
        vectors, labels = layers[order, 0], labels[order]
        return cls(
            weights,
            vectors,
            labels,
            *fit_kernel(vectors, labels, shares[order], classes),
            *_shapes(vectors, labels, classes),
        )

    def choose(self, layers: Floats) -> Choices:
        """Needs at least one tool."""
        # The nearest row, the kernel, the centre and the logit, in one array so that each step is one call.
        scores = np.zeros((4, len(layers), self.weights.shape[1]), dtype=np.float32)
        nearest, kernel, central, logits = scores
        np.matmul(layers[:, 0], self.centres.T, out=central)
        np.matmul(_joined(layers), self.weights, out=logits)
        lone, usage = self._priors
        if len(lone) <= _MOST_CLASSES_COMPARED:
            self._compare(layers[:, 0], nearest, kernel)
        else:
            nearest[:] = central
            for row, vector in enumerate(layers[:, 0]):
                rankings = logits[row] + lone * central[row] + usage, central[row]
                self._compare_likeliest(vector, rankings, nearest[row], kernel[row])
        log_p = log_softmax(logits + _KERNEL_WEIGHT * kernel + lone * nearest + usage)
        rows, label = np.arange(len(layers)), log_p[:, :-1].argmax(axis=1)
        probabilities, best, own = np.exp(log_p), log_p[rows, label], scores[:, rows, label]
        fits = (best > log_p[:, -1]) & (own[0] >= _MIN_SIMILARITY)

        log_p[rows, label] = scores[:, rows, label] = -np.inf
        leads = own - np.maximum(scores.max(axis=2), _LEAST_RIVALS)
        evidence = np.empty((len(layers), EVIDENCE), dtype=np.float32)
        evidence[:, 0] = best - np.logaddexp.reduce(log_p, axis=1)
        evidence[:, 1:7:2], evidence[:, 2:7:2], evidence[:, 7] = own[:3].T, leads[:3].T, leads[3]
        evidence[:, 8:] = self.traits[label]
        return Choices(label, fits, probabilities, evidence)

    @cached_property
    def _priors(self) -> tuple[Floats, Floats]:
        # A description does not sound like a request, so the regressions give requests to any class that
        # has some. A tool with little but its description is judged more by plain similarity.
        rows = np.bincount(self.labels, minlength=self.weights.shape[1]).clip(min=1)
        lone = np.append(_LONE_ROW_WEIGHT / rows[:-1] ** 2, 0).astype(np.float32)
        # The regressions weigh every tool the same. Where rows are many, their counts tell of the traffic.
        usage = np.log(rows[:-1].clip(min=_FEW_ROWS), dtype=np.float32)
        return lone, np.append(usage - np.median(usage), np.float32(0))

    @cached_property
    def _first_rows(self) -> tuple[Labels, Labels]:
        """The classes that have rows, and where each one's begin."""
        return np.unique(self.labels, return_index=True)

    def _compare(self, vectors: Floats, nearest: Floats, kernel: Floats) -> None:
        """Sets, for each class, the cosine to its nearest row, and its kernel score."""
        classes, starts = self._first_rows
        marks = self.landmarks if len(self.landmarks) < len(self.vectors) else slice(None)  # Spares a copy.
        for first in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            cosines = vectors[rows] @ self.vectors.T
            nearest[rows, classes] = np.maximum.reduceat(cosines, starts, axis=1)
            kernel[rows] = kernel_of(cosines[:, marks]) @ self.landmark_weights

    def _compare_likeliest(
        self, vector: Floats, rankings: tuple[Floats, ...], nearest: Floats, kernel: Floats
    ) -> None:
        """The same for one text, but only for "none" and the first classes of each ranking."""
        marks, weights_by_class, bounds = self._by_class
        firsts = (np.argpartition(ranking, -_SHORTLIST)[-_SHORTLIST:] for ranking in rankings)
        listed = np.unique(np.concatenate([*firsts, [len(nearest) - 1]]))
        kernel[listed] = weights_by_class[listed] @ kernel_of(marks @ vector)
        listed = listed[bounds[listed] < bounds[listed + 1]]
        counts = bounds[listed + 1] - bounds[listed]
        starts = np.cumsum(counts) - counts
        rows = np.arange(counts.sum()) + np.repeat(bounds[listed] - starts, counts)
        nearest[listed] = np.maximum.reduceat(self.vectors[rows] @ vector, starts)

    @cached_property
    def _by_class(self) -> tuple[Floats, Floats, Labels]:
        """The landmarks, each class's kernel weights, and where each class's rows begin."""
        bounds = np.searchsorted(self.labels, np.arange(self.weights.shape[1] + 1))
        return self.vectors[self.landmarks], np.ascontiguousarray(self.landmark_weights.T), bounds


def _shapes(vectors: Floats, labels: Labels, classes: int) -> tuple[Floats, Floats]:
    """Each class's direction; and, against the average, how alike its rows are and how near its neighbour is."""
    sums = np.zeros((classes, vectors.shape[1]), dtype=np.float32)
    np.add.at(sums, labels, vectors)
    lengths, counts = np.linalg.norm(sums, axis=1), np.bincount(labels, minlength=classes)
    centres = sums / np.maximum(lengths, 1e-12)[:, None]
    # The mean cosine between different rows, which does not favour a class for having few.
    several = counts > 1
    tight = (lengths**2 - counts) / np.maximum(counts * (counts - 1), 1)
    tight = np.where(several, tight - tight.sum(where=several) / max(several.sum(), 1), 0)
    crowded = (centres @ centres.T).max(axis=1, where=~np.eye(classes, dtype=bool), initial=0)
    return centres, np.column_stack([tight, crowded - crowded.mean()]).astype(np.float32)


@cache
def _layer_shares(depth: int) -> Floats:
    weights = _LAYER_WEIGHTS[:depth]
    return np.asarray((weights / np.linalg.norm(weights))[:, None])


def _joined(layers: Floats) -> Floats:
    scaled = layers * _layer_shares(layers.shape[1])
    return np.asarray(scaled.reshape(len(layers), layers.shape[1] * layers.shape[2]))
