"""Text to unit vectors, on ONNX Runtime."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twogear.engine.errors import ConfigError
from twogear.system1.download import ONNX_FILES, NoGraph, model_folder
from twogear.system1.tokens import Tokens

Floats = NDArray[np.float32]

MIDDLE_OUTPUT = "middle_hidden_state"
_BERT_LAYER = re.compile(rb"/encoder/layer\.(\d+)/output/LayerNorm/Add_1_output_0")


class Encoder:
    """Mean-pools a transformer's layers. Safe to share between threads."""

    device = "cpu"

    def __init__(self, graph: Path, tokenizer: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library is imported.
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        self.graph, self.tokenizer = graph, tokenizer
        weights, vocabulary = graph.read_bytes(), tokenizer.read_bytes()
        self.identity = hashlib.sha256(hashlib.sha256(weights).digest() + vocabulary).hexdigest()
        self.precision = "int8" if b"MatMulInteger" in weights or b"QuantizeLinear" in weights else "fp32"

        self._tokens = Tokens(vocabulary.decode())

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _threads()
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights, middle = _with_middle_layer(weights)
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        outputs = [entry.name for entry in self._session.get_outputs()]
        self._outputs = [outputs[0], *(name for name in outputs[1:] if name == middle)]
        self.depth, self.dimensions = self._layers("a").shape

    def fits(self, text: str) -> bool:
        """Whether `encode` reads all of this text."""
        return self._tokens.fits(text)

    def encode(self, texts: Sequence[str]) -> Floats:
        """A unit vector for each text, from the last layer."""
        return np.ascontiguousarray(self.layers(texts)[:, 0])

    def layers(self, texts: Sequence[str]) -> Floats:
        """For each text, that vector and then the middle layer's, if the graph shows one."""
        # One text a run: int8 scales are computed over the whole batch, so batch-mates would move a
        # vector and break replay. On a CPU, padding costs about what batching gains.
        vectors = [self._layers(text) for text in texts]
        return np.array(vectors, dtype=np.float32).reshape(len(texts), self.depth, self.dimensions)

    def _layers(self, text: str) -> Floats:
        ids = np.array([self._tokens.window(text)], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        outputs = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})
        pooled = np.array([output[0].mean(axis=0) if output.ndim == 3 else output[0] for output in outputs])
        lengths = np.linalg.norm(pooled, axis=1, keepdims=True)
        return np.asarray(pooled / np.maximum(lengths, 1e-12), dtype=np.float32)


def _with_middle_layer(graph: bytes) -> tuple[bytes, str]:
    """The graph, with its middle layer among the outputs where that can be found, and that output's name."""
    layers = {int(found[1]): found[0] for found in _BERT_LAYER.finditer(graph)}
    # The last layer has another name, so it is not among these.
    if (name := layers.get((len(layers) - 1) // 2)) is None:
        return graph, MIDDLE_OUTPUT
    # Protocol buffers merge when they are joined, so this adds `graph {output {name}}` without the onnx package.
    addition = name
    for field in (1, 12, 7):
        addition = bytes([field << 3 | 2, len(addition)]) + addition
    return graph + addition, name.decode()


def load_encoder(name_or_folder: str | None, cache: Path) -> Encoder:
    """None is all-MiniLM-L6-v2. A named model is downloaded once; after that no network is used."""
    folder = model_folder(name_or_folder, cache)
    if folder.is_relative_to(cache):
        return encoder_in(folder, "Delete the folder to download it again")
    return encoder_in(folder)


def encoder_in(folder: Path, remedy: str = "Put the files there") -> Encoder:
    graph = next((folder / file for file in ONNX_FILES if (folder / file).is_file()), None)
    tokenizer = folder / "tokenizer.json"
    if graph is None or not tokenizer.is_file():
        missing = "tokenizer.json" if graph else "model.onnx or model_quantized.onnx"
        raise (NoGraph if (folder / "config.json").is_file() else ConfigError)(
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
