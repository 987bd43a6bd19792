"""The wire format of protocol buffers: enough to read and write ONNX, so that serving needs no onnx package."""

from collections import defaultdict
from typing import Any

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
