"""Loading a network's weights by the names that transformers gives them, from an encoder's ONNX file."""

import itertools
import re
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from twogear.system1.encoder.interface import Floats, Unusable
from twogear.system1.encoder.network import Affine, Layer, Network
from twogear.system1.encoder.tokens import WINDOW

NOT_KNOWN = "the encoder is neither a BERT nor a ModernBERT"
_ROBERTA_POSITIONS = 514
_WRAPPER = re.compile(r"^.*?\b(?=embeddings\.|encoder\.layer\.|layers\.|final_norm\.)")
_QKV = [f"attention.self.{part}" for part in ("query", "key", "value")]
_BERT = [*_QKV, "attention.output.dense", "intermediate.dense", "output.dense"]
_MODERN = ["attn.Wqkv", "attn.Wo", "mlp.Wi", "mlp.Wo"]


def read_network(model: bytes, depth: int) -> Network:
    """The caller must check the result against the graph itself, since names do not fix the arithmetic."""
    graph = onnx.load_from_string(model).graph
    try:
        return network_of(_weights(graph), _head_size(graph), depth)
    except (LookupError, ValueError):
        raise Unusable(NOT_KNOWN) from None


def network_of(weights: Mapping[str, Floats], head_size: int, depth: int) -> Network:
    """A projection's weight is inputs by outputs."""

    def affine(name: str) -> Affine:
        return Affine(weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def bert_layer(at: str) -> Layer:
        joined = (np.hstack([weights[f"{at}{part}.{kind}"] for part in _QKV]) for kind in ("weight", "bias"))
        out, widen, narrow = (affine(at + part) for part in _BERT[3:])
        first, second = affine(f"{at}attention.output.LayerNorm"), affine(f"{at}output.LayerNorm")
        return Layer(Affine(*joined), out, first, widen, narrow, second)

    def modern_layer(at: str) -> Layer:
        joined, out, widen, narrow = (affine(at + part) for part in _MODERN)
        first = affine(f"{at}attn_norm") if f"{at}attn_norm.weight" in weights else None
        return Layer(joined, out, first, widen, narrow, affine(f"{at}mlp_norm"))

    count = len({found[1] for name in weights if (found := re.search(r"\blayers?\.(\d+)\.", name))})
    if (words := weights.get("embeddings.tok_embeddings.weight")) is not None:
        layers = [modern_layer(f"layers.{index}.") for index in range(count)]
        return Network(words, None, affine("embeddings.norm"), layers, affine("final_norm"), head_size, depth)
    words, positions = (weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position"))
    positions = positions[2 if len(positions) == _ROBERTA_POSITIONS else 0 :][:WINDOW]  # RoBERTa starts at 2.
    if (types := weights.get("embeddings.token_type_embeddings.weight")) is not None:
        positions = positions + types[0]
    layers = [bert_layer(f"encoder.layer.{index}.") for index in range(count)]
    return Network(words, positions, affine("embeddings.LayerNorm"), layers, None, head_size, depth)


def _weights(graph: onnx.GraphProto) -> dict[str, Floats]:
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {}
    for name, values in stored.items():
        if (stem := name.removesuffix("_quantized")) != name:  # ONNX Runtime's quantizer names them so.
            values = (values.astype(np.float32) - stored[f"{stem}_zero_point"]) * stored[f"{stem}_scale"]
        weights[stem] = np.asarray(values, dtype=np.float32)
    modern = any("tok_embeddings" in name for name in stored)
    stack, parts = ("layers", _MODERN) if modern else ("encoder.layer", _BERT)
    # The exports of release 0.1 name no projection, and hold them in this order.
    unnamed = (f"{stack}.{index}.{part}" for index in itertools.count() for part in parts)
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in weights:  # Equal weights are stored once.
            weights[node.output[0]] = weights[node.input[0]]
        elif node.op_type in ("MatMul", "MatMulInteger"):
            stem = node.input[1].removesuffix("_quantized")
            if stem in weights and weights[stem].ndim == 2 and not stem.endswith(".weight"):
                # Graphs on the hub name the node for its module: /encoder/layer.0/output/dense/MatMul.
                module = ".".join(node.name.split("/")[1:-1]) or next(unnamed)
                weights[f"{module}.weight"] = weights[stem]
    return {_WRAPPER.sub("", name): values for name, values in weights.items()}


def _head_size(graph: onnx.GraphProto) -> int:
    """No weight shows it. It is the last size of the first shape that cuts a layer into heads."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    joins = {node.output[0]: list(node.input) for node in graph.node if node.op_type == "Concat"}
    for shape in (node.input[1] for node in graph.node if node.op_type == "Reshape"):
        parts = joins.get(shape, [])
        if (
            len(parts) >= 4
            and parts[-1] in tensors
            and (size := numpy_helper.to_array(tensors[parts[-1]]).item()) > 1
        ):
            return int(size)
    raise LookupError
