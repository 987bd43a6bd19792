"""BERT and ModernBERT, written once for every back end that builds its own forward pass."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from twogear.system1.encoder.interface import Floats
from twogear.system1.encoder.tokens import WINDOW

Value = TypeVar("Value")

# As in both published sizes of ModernBERT. A model that differs fails the check against its own graph.
_GLOBAL_EVERY = 3
_GLOBAL_THETA, _LOCAL_THETA = 160_000.0, 10_000.0
_LOCAL_REACH = 64


@dataclass(frozen=True)
class Affine:
    """A projection, whose weight is inputs by outputs, or a layer norm."""

    weight: Floats
    bias: Floats | None = None


@dataclass(frozen=True)
class Layer:
    attention_in: Affine
    """Queries, keys and values, side by side."""
    attention_out: Affine
    attention_norm: Affine | None
    widen: Affine
    narrow: Affine
    feed_forward_norm: Affine


@dataclass(frozen=True)
class Attention:
    theta: float | None = None
    """The base of the rotary positions, if there are any."""
    reach: int | None = None
    """How many tokens to each side are seen. None is all."""


class Operations(Protocol[Value]):
    def embed(self, words: Floats, positions: Floats | None) -> Value: ...
    def project(self, hidden: Value, by: Affine) -> Value: ...
    def normalize(self, hidden: Value, by: Affine) -> Value: ...
    def add(self, left: Value, right: Value) -> Value: ...
    def gelu(self, hidden: Value) -> Value: ...
    def gated_gelu(self, hidden: Value) -> Value: ...
    def attend(self, joined: Value, how: Attention) -> Value: ...
    def pool(self, layers: list[Value]) -> Value: ...


@dataclass(frozen=True)
class Network:
    words: Floats
    positions: Floats | None
    """BERT's, with the first token type added. ModernBERT has none."""
    embedding_norm: Affine
    layers: list[Layer]
    final_norm: Affine | None
    head_size: int
    depth: int
    """1 for the last layer alone, 2 with the middle one."""

    @property
    def width(self) -> int:
        return int(self.words.shape[1])

    @property
    def epsilon(self) -> float:
        return 1e-5 if self.positions is None else 1e-12

    def forward(self, ops: Operations[Value]) -> tuple[Value, Value]:
        """Each text's sums, and each token's vector in the last layer."""
        states = [ops.normalize(ops.embed(self.words, self.positions), self.embedding_norm)]
        for index, layer in enumerate(self.layers):
            if self.positions is not None:
                states.append(_bert_layer(ops, states[-1], layer))
            else:
                local = index % _GLOBAL_EVERY
                how = Attention(_LOCAL_THETA, _LOCAL_REACH) if local else Attention(_GLOBAL_THETA)
                states.append(_modern_layer(ops, states[-1], layer, how))
        last = ops.normalize(states[-1], self.final_norm) if self.final_norm else states[-1]
        return ops.pool([last, states[len(states) // 2]][: self.depth]), last

    def rotation(self, theta: float) -> tuple[Floats, Floats]:
        """For each position, the factors of a head and of that head with its halves swapped."""
        angles = np.outer(np.arange(WINDOW), theta ** -(np.arange(0, self.head_size, 2) / self.head_size))
        cosines, sines = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return np.hstack([cosines, cosines]), np.hstack([-sines, sines])


def _bert_layer(ops: Operations[Value], hidden: Value, layer: Layer) -> Value:
    assert layer.attention_norm
    attended = ops.attend(ops.project(hidden, layer.attention_in), Attention())
    hidden = ops.normalize(ops.add(ops.project(attended, layer.attention_out), hidden), layer.attention_norm)
    wide = ops.gelu(ops.project(hidden, layer.widen))
    return ops.normalize(ops.add(ops.project(wide, layer.narrow), hidden), layer.feed_forward_norm)


def _modern_layer(ops: Operations[Value], hidden: Value, layer: Layer, how: Attention) -> Value:
    normal = ops.normalize(hidden, layer.attention_norm) if layer.attention_norm else hidden
    attended = ops.attend(ops.project(normal, layer.attention_in), how)
    hidden = ops.add(ops.project(attended, layer.attention_out), hidden)
    wide = ops.gated_gelu(ops.project(ops.normalize(hidden, layer.feed_forward_norm), layer.widen))
    return ops.add(ops.project(wide, layer.narrow), hidden)
