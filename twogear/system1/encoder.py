"""Text to unit vectors, on ONNX Runtime."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twogear.engine.errors import ConfigError
from twogear.system1.download import ONNX_FILES, model_folder

Floats = NDArray[np.float32]

WINDOW = 256
"""The most tokens that are read of one text."""
_MAX_CHARACTERS = 16 * WINDOW


class Encoder:
    """Mean-pools a transformer's last layer. Safe to share between threads."""

    device = "cpu"

    def __init__(self, graph: Path, tokenizer: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library is imported.
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        weights, vocabulary = graph.read_bytes(), tokenizer.read_bytes()
        self.identity = hashlib.sha256(hashlib.sha256(weights).digest() + vocabulary).hexdigest()
        self.precision = "int8" if b"MatMulInteger" in weights or b"QuantizeLinear" in weights else "fp32"

        described = Tokenizer.from_str(vocabulary.decode())
        described.padding = described.truncation = None
        self._tokenizer = described.compile()

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        self.dimensions = len(self._vector("a"))

    def fits(self, text: str) -> bool:
        """Whether `encode` reads all of this text."""
        return len(text) <= _MAX_CHARACTERS and len(self._tokens(text)) <= WINDOW

    def encode(self, texts: Sequence[str]) -> Floats:
        # One text a run: int8 scales are computed over the whole batch, so batch-mates would move a
        # vector and break replay. On a CPU, padding costs about what batching gains.
        vectors = [self._vector(text) for text in texts]
        return np.array(vectors, dtype=np.float32).reshape(len(texts), self.dimensions)

    def _tokens(self, text: str) -> list[int]:
        # The tokenizer refuses lone surrogates, which JSON can carry.
        return list(self._tokenizer.encode(text[:_MAX_CHARACTERS].encode(errors="replace").decode()).ids)

    def _vector(self, text: str) -> Floats:
        tokens = self._tokens(text)
        ids = np.array([tokens[:-1][: WINDOW - 1] + tokens[-1:]], dtype=np.int64)  # Keeps the end marker.
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        output = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        pooled = output.mean(axis=0) if output.ndim == 2 else output
        return np.asarray(pooled / max(np.linalg.norm(pooled), 1e-12), dtype=np.float32)


def load_encoder(name_or_folder: str | None, cache: Path) -> Encoder:
    """None is all-MiniLM-L6-v2. A named model is downloaded once; after that no network is used."""
    folder = model_folder(name_or_folder, cache)
    remedy = (
        "Delete the folder to download it again" if folder.is_relative_to(cache) else "Put the files there"
    )
    graph = next((folder / file for file in ONNX_FILES if (folder / file).is_file()), None)
    tokenizer = folder / "tokenizer.json"
    if graph is None or not tokenizer.is_file():
        missing = "tokenizer.json" if graph else "model.onnx or model_quantized.onnx"
        raise ConfigError(
            f"The encoder folder {folder} has no {missing}. {remedy}, or correct system1.encoder."
        )
    try:
        return Encoder(graph, tokenizer)
    except Exception as error:  # Neither library's errors share a narrower base.
        raise ConfigError(
            f"The files in {folder} are not a text encoder ({' '.join(str(error).split())[:200]}). "
            f"{remedy}, or correct system1.encoder."
        ) from None


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(4, cores // 2))
