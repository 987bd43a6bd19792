"""Arrays as bytes, in the safetensors format. Reading it runs no code."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

Arrays = dict[str, NDArray[Any]]


def pack(arrays: Arrays, metadata: dict[str, str]) -> bytes:
    # The library writes an array's memory as it lies, whatever its strides.
    return save({key: np.asarray(array, order="C") for key, array in arrays.items()}, metadata or None)


def unpack(data: bytes) -> tuple[Arrays, dict[str, str]]:
    """Raises ValueError or KeyError if the data is damaged."""
    try:
        arrays = load(data)
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    # The library gives the metadata of a file, but not of bytes.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return arrays, header.get("__metadata__") or {}


def prefixed(name: str, arrays: Arrays) -> Arrays:
    return {f"{name}.{key}": array for key, array in arrays.items()}


def unprefixed(name: str, arrays: Arrays) -> Arrays:
    return {key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{name}.")}
