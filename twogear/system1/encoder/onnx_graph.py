"""A network as an ONNX graph for a GPU, where the int8 graph's operators would fall back to the CPU.

It computes no shapes, since a CUDA graph needs every node on the device.
"""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from twogear.system1.encoder.interface import Floats
from twogear.system1.encoder.network import Affine, Attention, Network
from twogear.system1.encoder.tokens import WINDOW

_UNSEEN = -10_000.0
"""Two of these add up within fp16's range."""
_IR_VERSION, _OPSET = 8, 17


def graph_of(network: Network, dtype: DTypeLike) -> bytes:
    """Takes `ids` and `mask`, rows by tokens, and `positions`. Gives each row's sums in fp32, and its tokens."""
    ops = _Operations(network, dtype)
    sums, last = network.forward(ops)
    ops.graph.output.append(_described(sums, np.float32, ["rows", network.depth, network.width]))
    ops.graph.output.append(_described(ops.exact(last), np.float32, ["rows", "tokens", network.width]))
    versions: dict[str, Any] = {"ir_version": _IR_VERSION, "opset_imports": [helper.make_opsetid("", _OPSET)]}
    return bytes(helper.make_model(ops.graph, **versions).SerializeToString())


def _type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, dtype: DTypeLike, shape: list[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type_code(dtype), shape)


class _Operations:
    def __init__(self, network: Network, dtype: DTypeLike) -> None:
        self.graph, self._network, self._dtype = onnx.GraphProto(name="encoder"), network, dtype
        self._ids = self._input("ids", np.int64, ["rows", "tokens"])
        self._mask = self._input("mask", np.float32, ["rows", "tokens"])
        self._positions = self._input("positions", np.int64, ["tokens"])
        padding = self._node("Sub", self._floats(1), self._node("Cast", self._mask, to=_type_code(dtype)))
        unseen = self._reshaped(self._node("Mul", padding, self._floats(_UNSEEN)), 0, 1, 1, -1)
        self._biases: dict[int | None, str] = {None: unseen}
        self._rotations: dict[float, list[str]] = {}

    def embed(self, words: Floats, positions: Floats | None) -> str:
        hidden = self._node("Gather", self._floats(words), self._ids)
        return hidden if positions is None else self.add(hidden, self._by_position(positions))

    def project(self, hidden: str, by: Affine) -> str:
        product = self._node("MatMul", hidden, self._floats(by.weight))
        return product if by.bias is None else self.add(product, self._floats(by.bias))

    def normalize(self, hidden: str, by: Affine) -> str:
        bias = np.zeros_like(by.weight) if by.bias is None else by.bias
        weights = self._floats(by.weight), self._floats(bias)
        return self._node("LayerNormalization", hidden, *weights, axis=-1, epsilon=self._network.epsilon)

    def add(self, left: str, right: str) -> str:
        return self._node("Add", left, right)

    def gelu(self, hidden: str) -> str:
        # The form that ONNX Runtime fuses into one kernel.
        erf = self._node("Erf", self._node("Div", hidden, self._floats(math.sqrt(2))))
        return self._node("Mul", self._node("Mul", hidden, self.add(erf, self._floats(1))), self._floats(0.5))

    def gated_gelu(self, hidden: str) -> str:
        values, gates = self._node_of_several("Split", 2, hidden, axis=2)
        return self._node("Mul", self.gelu(values), gates)

    def attend(self, joined: str, how: Attention) -> str:
        size = self._network.head_size
        heads = self._node("Transpose", self._reshaped(joined, 0, 0, -1, size), perm=[0, 2, 1, 3])
        query, key, value = self._node_of_several("Split", 3, heads, axis=1)
        if how.theta:
            query, key = self._rotated(query, how.theta), self._rotated(key, how.theta)
        query = self._node("Mul", query, self._floats(size**-0.5))
        scores = self._node("MatMul", query, self._node("Transpose", key, perm=[0, 1, 3, 2]))
        shares = self._node("Softmax", self.add(scores, self._bias(how.reach)), axis=-1)
        attended = self._node("Transpose", self._node("MatMul", shares, value), perm=[0, 2, 1, 3])
        return self._reshaped(attended, 0, 0, self._network.width)

    def pool(self, layers: list[str]) -> str:
        mask = self._reshaped(self._mask, 0, 1, -1)
        return self._node(
            "Concat", *(self._node("MatMul", mask, self.exact(each)) for each in layers), axis=1
        )

    def exact(self, value: str) -> str:
        return self._node("Cast", value, to=_type_code(np.float32))

    def _rotated(self, heads: str, theta: float) -> str:
        if theta not in self._rotations:
            self._rotations[theta] = [self._by_position(table) for table in self._network.rotation(theta)]
        cosines, sines = self._rotations[theta]
        swapped = self._node("Concat", *self._node_of_several("Split", 2, heads, axis=3)[::-1], axis=3)
        return self.add(self._node("Mul", heads, cosines), self._node("Mul", swapped, sines))

    def _bias(self, reach: int | None) -> str:
        if reach is not None and reach not in self._biases:
            far = np.abs(np.subtract.outer(np.arange(WINDOW), np.arange(WINDOW))) > reach
            band = self._node("Gather", self._by_position(far * _UNSEEN), self._positions, axis=1)
            self._biases[reach] = self.add(self._biases[None], band)
        return self._biases[reach]

    def _by_position(self, table: Any) -> str:
        return self._node("Gather", self._floats(table), self._positions)

    def _reshaped(self, value: str, *shape: int) -> str:
        """0 keeps a size."""
        return self._node("Reshape", value, self._constant(np.array(shape, dtype=np.int64)))

    def _floats(self, values: Any) -> str:
        return self._constant(np.asarray(values, dtype=self._dtype))

    def _input(self, name: str, dtype: DTypeLike, shape: list[int | str]) -> str:
        self.graph.input.append(_described(name, dtype, shape))
        return name

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self._node_of_several(op, 1, *inputs, **attributes)[0]

    def _node_of_several(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [f"{op}{len(self.graph.node)}_{index}" for index in range(count)]
        self.graph.node.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return outputs
