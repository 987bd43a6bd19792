"""The safetensors format: a length, a JSON header, and the arrays' bytes. Reading it runs no code."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_TYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for kind, widths in {"f": (16, 32, 64), "i": (8, 16, 32, 64), "u": (8, 16, 32, 64)}.items()
    for bits in widths
}


def pack(arrays: Arrays, metadata: dict[str, str]) -> bytes:
    names = {dtype: name for name, dtype in _TYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    chunks, end = [], 0
    # The widest types come first, so that every array is aligned.
    for key, array in sorted(arrays.items(), key=lambda entry: (-entry[1].itemsize, entry[0])):
        offsets = [end, end := end + array.nbytes]
        header[key] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
        chunks.append(array.tobytes())
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *chunks])


def unpack(data: bytes) -> tuple[Arrays, dict[str, str]]:
    """Raises ValueError, KeyError or TypeError if the data is damaged."""
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = dict(json.loads(data[8:start])), memoryview(data)[start:]
    metadata = header.pop("__metadata__", {})
    arrays = {
        key: np.frombuffer(body[slice(*entry["data_offsets"])], _TYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for key, entry in header.items()
    }
    return arrays, metadata
