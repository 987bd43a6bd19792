"""Kernel ridge regression onto the classes. It follows the single examples that a linear head averages away."""

import numpy as np

from twogear.system1.encoder import Floats
from twogear.system1.logistic import Labels, balanced_shares

_SHARPNESS = 2.5
_RIDGE = 0.2
_MAX_LANDMARKS = 2500
_ROWS_AT_ONCE = 2048


def kernel_of(cosines: Floats) -> Floats:
    return np.asarray(np.exp(_SHARPNESS * (cosines - 1)))


def fit_kernel(vectors: Floats, labels: Labels, classes: int) -> tuple[Labels, Floats]:
    """The rows that serve as landmarks, and each one's weight for each class. Labels must ascend."""
    shares, targets = balanced_shares(labels), np.eye(classes)[labels]
    if len(labels) <= _MAX_LANDMARKS:
        system = kernel_of(vectors @ vectors.T) + np.diag(_RIDGE / shares)
        return np.arange(len(labels)), np.linalg.solve(system, targets).astype(np.float32)

    # The exact solution costs the cube of the rows. Instead the classes take turns to give a landmark.
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
    spread = np.random.default_rng(0).random(len(labels))
    shuffled = np.lexsort((spread, labels))
    landmarks = np.sort(shuffled[np.argsort(place_in_class, kind="stable")[:_MAX_LANDMARKS]])
    marks = vectors[landmarks]
    normal = _RIDGE * (kernel_of(marks @ marks.T).astype(np.float64) + 1e-3 * np.eye(len(marks)))
    moments = np.zeros((len(marks), classes))
    for first in range(0, len(labels), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        root = np.sqrt(shares[rows, None], dtype=np.float64)
        block = kernel_of(vectors[rows] @ marks.T) * root
        normal += block.T @ block
        moments += block.T @ (targets[rows] * root)
    return landmarks, np.linalg.solve(normal, moments).astype(np.float32)
