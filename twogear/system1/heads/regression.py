"""Kernel ridge regression and multinomial logistic regression."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import OpenBLASController, ThreadpoolController

from twogear.system1.encoder.model import Floats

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


def fit_weights(vectors: Floats, labels: Labels, share: Floats, classes: int) -> Floats:
    """No intercept, so that a class is not chosen for having many rows."""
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


_SHARPNESS = 2.5
_RIDGE = 0.2
_MAX_LANDMARKS = 2500
_ROWS_AT_ONCE = 2048


def kernel_of(cosines: Floats) -> Floats:
    kernel = cosines - 1
    kernel *= _SHARPNESS
    return np.asarray(np.exp(kernel, out=kernel))


def fit_kernel(vectors: Floats, labels: Labels, shares: Floats, classes: int) -> tuple[Labels, Floats]:
    """The rows that serve as landmarks, and each one's weight for each class. Labels must ascend."""
    targets = np.eye(classes)[labels]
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


class _OneThread:
    """Holds BLAS to one thread while any decision is being made, and then gives the process its setting back.

    From about half a million cells BLAS wakes threads of its own. They spin for some milliseconds afterwards,
    on the cores that the encoder's next pass needs.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._libraries: list[Any] | None = None
        self._before: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if self._libraries is None:
                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            if not self._users:
                self._before = [library.num_threads for library in self._libraries]
                self._set([1] * len(self._libraries))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._set(self._before)

    def _set(self, counts: list[int]) -> None:
        for library, threads in zip(self._libraries or (), counts, strict=True):
            library.set_num_threads(threads)
        # Otherwise threadpoolctl ignores every other thread's setting from now on, and says nothing.
        OpenBLASController.clear_controlling_thread()


ONE_THREAD = _OneThread()
