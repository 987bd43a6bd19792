"""A linear-chain conditional random field over hashed features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.system1.heads.calibration import Doubles

Features = NDArray[np.uint32]
"""For each token of a text, the hashes of its features."""
Tags = NDArray[np.intp]
"""0 is outside any span. A span of kind k begins with 2k + 1 and goes on with 2k + 2."""

_BATCH = 12
_MIN_EPOCHS, _MIN_UPDATES = 10, 250
_RATE = 0.15
_DROPOUT = 0.3
"""Hiding features at random makes a tag rest on its neighbours too, which is all that a new value has."""


@dataclass(frozen=True)
class Chain:
    keys: Features
    """The known features, sorted."""
    weights: NDArray[np.float16]
    moves: Doubles
    """From tag to tag. The last row is from the start of a text."""

    @classmethod
    def fit(cls, texts: Sequence[Features], tags: Sequence[Tags], kinds: int) -> Self:
        """Adagrad on the likelihood, in batches of one length so that nothing is padded."""
        keys, size = np.unique(np.concatenate(texts)), 2 * kinds + 1
        rows = [np.searchsorted(keys, text) for text in texts]
        weights, moves = np.zeros((len(keys), size)), np.zeros((size + 1, size))
        weight_squares, move_squares = np.full_like(weights, 1e-2), np.full_like(moves, 1e-2)
        lengths, draw = np.array([len(text) for text in texts]), np.random.RandomState(0)
        groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
        per_epoch = sum(math.ceil(len(group) / _BATCH) for group in groups)
        for _ in range(max(_MIN_EPOCHS, _MIN_UPDATES // per_epoch)):
            batches = [
                b for g in groups for b in np.array_split(draw.permutation(g), math.ceil(len(g) / _BATCH))
            ]
            for at in draw.permutation(len(batches)):
                features = np.stack([rows[index] for index in batches[at]])
                kept = (draw.random_sample(features.shape) >= _DROPOUT) / (1 - _DROPOUT)
                scores = np.einsum("btfk,btf->btk", weights[features], kept)
                by_token, by_move = _gradients(
                    scores, moves, np.stack([tags[index] for index in batches[at]])
                )
                used, where = np.unique(features, return_inverse=True)
                cells = (where.reshape(-1, 1) * size + np.arange(size)).ravel()
                spread = (by_token[:, :, None] * kept[..., None]).ravel()
                gradient = np.bincount(cells, spread, len(used) * size).reshape(-1, size)
                weight_squares[used] += gradient**2
                weights[used] -= _RATE * gradient / np.sqrt(weight_squares[used])
                move_squares += by_move**2
                moves -= 2 * _RATE * by_move / np.sqrt(move_squares)
        return cls(keys, weights.astype(np.float16), moves)

    def tag(self, text: Features) -> tuple[list[int], float]:
        """The likeliest tags, and the probability that all of them are right."""
        rows = np.searchsorted(self.keys, text).clip(max=len(self.keys) - 1)
        scores = np.einsum("tfk,tf->tk", self.weights[rows].astype(float), self.keys[rows] == text)
        moves = _legal(self.moves)
        best = total = scores[0] + moves[-1]
        trail = []
        for score in scores[1:]:
            paths = best[:, None] + moves[:-1]
            trail.append(paths.argmax(axis=0))
            best = paths.max(axis=0) + score
            total = np.log(np.exp(total - total.max()) @ np.exp(moves[:-1]) + 1e-300) + total.max() + score
        tags = [int(best.argmax())]
        for back in reversed(trail):
            tags.append(int(back[tags[-1]]))
        return tags[::-1], min(1.0, float(np.exp(best.max() - np.logaddexp.reduce(total))))


def _legal(moves: Doubles) -> Doubles:
    """A span can only go on from its own beginning or its own inside."""
    source, target = np.arange(len(moves))[:, None], np.arange(moves.shape[1])
    inside = (target > 0) & (target % 2 == 0)
    return np.where(inside & (source != target) & (source != target - 1), -100.0, moves)


def _gradients(scores: Doubles, moves: Doubles, tags: Tags) -> tuple[Doubles, Doubles]:
    """Expected less observed counts, by the forward-backward algorithm."""
    emitted, steps = np.exp(scores - scores.max(axis=2, keepdims=True)) + 1e-30, np.exp(_legal(moves))
    forward, backward = np.empty_like(emitted), np.ones_like(emitted)
    length, sums = scores.shape[1], np.empty((*tags.shape, 1))
    for at in range(length):
        mass = emitted[:, at] * (forward[:, at - 1] @ steps[:-1] if at else steps[-1])
        sums[:, at] = mass.sum(axis=1, keepdims=True)
        forward[:, at] = mass / sums[:, at]
    for at in range(length - 1, 0, -1):
        backward[:, at - 1] = (emitted[:, at] * backward[:, at] / sums[:, at]) @ steps[:-1].T
    by_token, onward = forward * backward, (emitted * backward / sums)[:, 1:]
    pairs = np.tensordot(forward[:, :-1], onward, axes=([0, 1], [0, 1])) * steps[:-1]
    by_move = np.vstack([pairs, by_token[:, 0].sum(axis=0)])
    np.subtract.at(by_move, (np.column_stack([np.full(len(tags), -1), tags[:, :-1]]), tags), 1)
    return by_token - np.eye(scores.shape[2])[tags], by_move
