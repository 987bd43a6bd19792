"""Finding a network's weights in its ONNX graph, so that a bundle's one file serves every back end."""

from collections import defaultdict

import numpy as np

from twogear.system1.encoder.interface import Floats, Unusable
from twogear.system1.encoder.network import Affine, Layer, Network
from twogear.system1.encoder.onnx_format import Node, read_graph
from twogear.system1.encoder.tokens import WINDOW

NOT_KNOWN = "the encoder is neither a BERT nor a ModernBERT"
_ROBERTA_POSITIONS = 514


def read_network(model: bytes, width: int, depth: int) -> Network:
    """Exporters keep no names, so this goes by the order of use. The caller must check the result."""
    try:
        graph = _Graph(model, width)
        tables, projections, norms = graph.tables(), graph.projections(), graph.norms()
        if len(tables) > 1:
            return _bert(tables, projections, norms, graph.head_size(), depth)
        return modern_bert(tables[0], projections, norms, graph.head_size(), depth)
    except (LookupError, ValueError):
        raise Unusable(NOT_KNOWN) from None


def _bert(
    tables: list[Floats], projections: list[Affine], norms: list[Affine], head_size: int, depth: int
) -> Network:
    words, positions, *types = tables
    # RoBERTa counts positions from 2.
    positions = positions[2 if len(positions) == _ROBERTA_POSITIONS else 0 :][:WINDOW]
    layers = []
    for index in range(len(norms) // 2):
        query, key, value, out, widen, narrow = projections[6 * index : 6 * index + 6]
        weights = [part.weight for part in (query, key, value)]
        biases = [np.zeros_like(p.weight[0]) if p.bias is None else p.bias for p in (query, key, value)]
        joined = Affine(np.hstack(weights), np.hstack(biases))
        layers.append(Layer(joined, out, norms[2 * index + 1], widen, narrow, norms[2 * index + 2]))
    positions = positions + types[0][0] if types else positions
    return Network(words, positions, norms[0], layers, None, head_size, depth)


def modern_bert(
    words: Floats, projections: list[Affine], norms: list[Affine], head_size: int, depth: int
) -> Network:
    """Takes the weights in their order of use."""
    layers = []
    for index in range(len(norms) // 2):
        joined, out, widen, narrow = projections[4 * index : 4 * index + 4]
        before = norms[2 * index] if index else None  # The embeddings have just been normalized.
        layers.append(Layer(joined, out, before, widen, narrow, norms[2 * index + 1]))
    return Network(words, None, norms[0], layers, norms[-1], head_size, depth)


class _Graph:
    def __init__(self, model: bytes, width: int) -> None:
        self._nodes, self._constants = read_graph(model)
        self._width = width
        self._makers = {node.output: node for node in self._nodes}
        self._users: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for name in node.inputs:
                self._users[name].append(node)

    def tables(self) -> list[Floats]:
        """The embeddings, largest first: words, positions, token types."""
        names = {node.inputs[0] for node in self._nodes if node.op == "Gather"}
        found = [name for name in names if self._rank(name) == 2]
        tables = [self._floats(name) for name in found if self._constants[name].shape[1] == self._width]
        return sorted(tables, key=len, reverse=True)

    def projections(self) -> list[Affine]:
        return [
            Affine(self._floats(node.inputs[1]), self._bias_after(node))
            for node in self._nodes
            if node.op in ("MatMul", "MatMulInteger") and self._rank(node.inputs[1]) == 2
        ]

    def norms(self) -> list[Affine]:
        found = []
        for node in self._nodes:
            if node.op == "LayerNormalization":
                found.append(Affine(*(self._floats(name) for name in node.inputs[1:] if name)))
            # Before opset 17 a norm is spelled out, and its weight follows the division.
            scales = node.op == "Mul" and "Div" in map(self._op_of, node.inputs)
            if scales and (weight := self._vector_of(node)) is not None:
                found.append(Affine(weight, self._bias_after(node)))
        return found

    def head_size(self) -> int:
        """The last size of the first shape that cuts the width into parts."""
        for shape in (node.inputs[1] for node in self._nodes if node.op == "Reshape"):
            last = self._makers[shape].inputs[-1] if self._op_of(shape) == "Concat" else shape
            size = int(self._constants[last].flat[-1]) if self._rank(last) == 1 else 0
            if 1 < size < self._width and self._width % size == 0:
                return size
        raise LookupError

    def _bias_after(self, node: Node) -> Floats | None:
        # An integer product is first cast and scaled.
        for _ in range(2 if node.op == "MatMulInteger" else 0):
            node = self._users[node.output][0]
        return next((self._vector_of(user) for user in self._users[node.output] if user.op == "Add"), None)

    def _vector_of(self, node: Node) -> Floats | None:
        vectors = (name for name in node.inputs if self._rank(name) == 1 and self._constants[name].size > 1)
        return next(map(self._floats, vectors), None)

    def _floats(self, name: str) -> Floats:
        values = self._constants[name].astype(np.float32)
        if (stem := name.removesuffix("_quantized")) != name:  # ONNX Runtime's quantizer names them so.
            values -= self._constants[f"{stem}_zero_point"]
            values *= self._constants[f"{stem}_scale"]
        return values

    def _rank(self, name: str) -> int | None:
        return self._constants[name].ndim if name in self._constants else None

    def _op_of(self, name: str) -> str | None:
        return self._makers[name].op if name in self._makers else None
