"""Multinomial logistic regression, by L-BFGS."""

from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder import Floats

Labels = NDArray[np.intp]

_PENALTY = 0.02
_MAX_STEPS = 200
_TOLERANCE = 1e-4


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def balanced_shares(labels: Labels) -> Floats:
    """Row weights that average 1, and add up to the same for every class."""
    counts = np.bincount(labels)
    return np.asarray(len(labels) / np.count_nonzero(counts) / counts[labels], dtype=np.float32)


def fit_weights(vectors: Floats, labels: Labels, classes: int) -> Floats:
    """Every class weighs the same, however few rows it has. No intercept, for the same reason."""
    share = balanced_shares(labels)
    rows = np.arange(len(labels))

    def loss(weights: Floats) -> tuple[float, Floats]:
        log_p = log_softmax(vectors @ weights)
        residual = np.exp(log_p)
        residual[rows, labels] -= 1
        value = _PENALTY / 2 * _dot(weights, weights) - _dot(share, log_p[rows, labels])
        return value, vectors.T @ (residual * share[:, None]) + _PENALTY * weights

    return _minimize(loss, np.zeros((vectors.shape[1], classes), dtype=np.float32))


def _dot(left: Floats, right: Floats) -> float:
    return float((left * right).sum())


def _minimize(loss: Callable[[Floats], tuple[float, Floats]], point: Floats) -> Floats:
    value, gradient = loss(point)
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=8)
    for _ in range(_MAX_STEPS):
        step = _newton_step(gradient, history)
        for _ in range(30):
            new_value, new_gradient = loss(point - step)
            if new_value <= value - 1e-4 * _dot(gradient, step):
                break
            step /= 2
        else:
            break
        change = gradient - new_gradient
        if (curvature := _dot(step, change)) > 0:
            history.append((step, change, curvature))
        gain = value - new_value
        point, value, gradient = point - step, new_value, new_gradient
        if gain <= _TOLERANCE * value:
            break
    return point


def _newton_step(gradient: Floats, history: deque[tuple[Floats, Floats, float]]) -> Floats:
    """The two-loop recursion: the gradient times an estimate of the inverse Hessian."""
    direction, alphas = gradient.copy(), []
    for step, change, curvature in reversed(history):
        alphas.append(_dot(step, direction) / curvature)
        direction -= alphas[-1] * change
    if history:
        _, change, curvature = history[-1]
        direction *= curvature / _dot(change, change)
    for (step, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - _dot(change, direction) / curvature) * step
    return direction
