"""Reading and writing the parts of an ONNX file. The numbers are those of the fields in onnx.proto."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read(data: memoryview) -> defaultdict[int, list[Any]]:
    """The values of each field: numbers, or views of `data`."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _read_number(data, at)
        kind, values = key & 7, fields[key >> 3]
        if kind == _NUMBER:
            number, at = _read_number(data, at)
            values.append(number)
        else:
            size, at = _read_number(data, at) if kind == _BYTES else (_FIXED_SIZES[kind], at)
            values.append(data[at : at + size])
            at += size
    return fields


def numbers(values: list[Any]) -> list[int]:
    """Those of a repeated field, whether or not it was packed."""
    found = []
    for value in values:
        if isinstance(value, int):
            found.append(value)
            continue
        at = 0
        while at < len(value):
            number, at = _read_number(value, at)
            found.append(number)
    return found


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _number(number << 3 | _NUMBER) + _number(value)
    body = value.encode() if isinstance(value, str) else value
    return _number(number << 3 | _BYTES) + _number(len(body)) + body


def _read_number(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value - (value >> 63 << 64), at


def _number(value: int) -> bytes:
    value, written = value % 2**64, bytearray()
    while value >= 0x80:
        written.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*written, value])


_TYPES = {1: "<f4", 2: "u1", 3: "i1", 6: "<i4", 7: "<i8", 10: "<f2"}
_IR_VERSION, _OPSET = 8, 17

Attribute = int | float | list[int]


@dataclass(frozen=True)
class Node:
    op: str
    inputs: list[str]
    output: str
    """The first."""


def read_graph(model: bytes) -> tuple[list[Node], dict[str, NDArray[Any]]]:
    """The nodes in order, and every constant by name."""
    graph = read(read(memoryview(model))[7][0])
    nodes, constants = [], {}
    for tensor in map(read, graph[5]):
        if (array := _array(tensor)) is not None:
            constants[str(tensor[8][0], "utf-8")] = array
    for entry in map(read, graph[1]):
        op, output, *inputs = (str(text, "utf-8") for text in (entry[4][0], entry[2][0], *entry[1]))
        if op == "Constant":
            tensors = read(entry[5][0])[5]
            if tensors and (array := _array(read(tensors[0]))) is not None:
                constants[output] = array
        elif op in ("Identity", "Transpose") and inputs[0] in constants:
            constants[output] = constants[inputs[0]].T if op == "Transpose" else constants[inputs[0]]
        else:
            nodes.append(Node(op, inputs, output))
    return nodes, constants


def _array(tensor: dict[int, list[Any]]) -> NDArray[Any] | None:
    if (dtype := _TYPES.get(tensor[2][0])) is None:
        return None
    if chunks := tensor[9] or tensor[4]:
        values = np.frombuffer(chunks[0] if len(chunks) == 1 else b"".join(chunks), dtype)
    else:
        whole = np.array(numbers(tensor[5] or tensor[7]))
        values = whole.astype("<u2").view(dtype) if dtype == "<f2" else whole.astype(dtype)
    return values.reshape(numbers(tensor[1]))


def type_code(dtype: DTypeLike) -> int:
    return next(code for code, name in _TYPES.items() if np.dtype(name) == np.dtype(dtype))


class GraphWriter:
    """Values are known by their names."""

    def __init__(self) -> None:
        self._parts = [field(2, "encoder")]

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._parts.append(field(11, _described(name, dtype, shape)))
        return name

    def constant(self, array: NDArray[Any]) -> str:
        name = f"constant{len(self._parts)}"
        header = [*(field(1, size) for size in array.shape), field(2, type_code(array.dtype)), field(8, name)]
        self._parts.append(field(5, b"".join([*header, field(9, array.tobytes())])))
        return name

    def node(self, op: str, *inputs: str, **attributes: Attribute) -> str:
        return self.node_of_several(op, 1, *inputs, **attributes)[0]

    def node_of_several(self, op: str, count: int, *inputs: str, **attributes: Attribute) -> list[str]:
        outputs = [f"{op}{len(self._parts)}_{index}" for index in range(count)]
        parts = [*(field(1, name) for name in inputs), *(field(2, name) for name in outputs)]
        parts += [field(3, outputs[0]), field(4, op)]
        parts += [field(5, _attribute(name, value)) for name, value in attributes.items()]
        self._parts.append(field(1, b"".join(parts)))
        return outputs

    def model(self, output: str, shape: Sequence[int | str]) -> bytes:
        graph = b"".join([*self._parts, field(12, _described(output, np.float32, shape))])
        return b"".join([field(1, _IR_VERSION), field(8, field(1, "") + field(2, _OPSET)), field(7, graph)])


def _described(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> bytes:
    sizes = b"".join(field(1, field(1 if isinstance(size, int) else 2, size)) for size in shape)
    return field(1, name) + field(2, field(1, field(1, type_code(dtype)) + field(2, sizes)))


def _attribute(name: str, value: Attribute) -> bytes:
    if isinstance(value, float):
        return field(1, name) + bytes([2 << 3 | 5]) + struct.pack("<f", value) + field(20, 1)
    if isinstance(value, int):
        return field(1, name) + field(3, value) + field(20, 2)
    return field(1, name) + b"".join(field(8, each) for each in value) + field(20, 7)
