"""The encoder's own graph on ONNX Runtime's CPU provider. Every other back end is checked against this one."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from twogear.system1.encoder.interface import Floats, Reading, Texts, threads_a_pass


def onnx_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when the library is imported.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def session_options(threads: int) -> Any:
    options = onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


MIDDLE_OUTPUT = "middle_hidden_state"
_BERT_LAYER = re.compile(rb"/encoder/layer\.(\d+)/output/LayerNorm/Add_1_output_0")


class OnnxOnCpu:
    name, device, batch_size = "onnx", "cpu", 1

    def __init__(self, graph: bytes) -> None:
        self.precision = "int8" if b"MatMulInteger" in graph or b"QuantizeLinear" in graph else "fp32"
        graph, middle = _with_middle_layer(graph)
        options = session_options(threads_a_pass())
        self._session = onnx_runtime().InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._inputs = [entry.name for entry in self._session.get_inputs()]
        outputs = [entry.name for entry in self._session.get_outputs()]
        self._outputs = [outputs[0], *(name for name in outputs[1:] if name == middle)]

    def read(self, texts: Texts) -> Reading:
        # One text a run: int8 scales are computed over the whole batch, so batch-mates would move a
        # vector and break replay. On a CPU, padding costs about what batching gains.
        outputs = [self._run(text) for text in texts]
        means = [[layer.sum(axis=0) / len(layer) for layer in layers] for layers in outputs]
        return Reading(np.array(means), [layers[0] for layers in outputs])

    def _run(self, text: Sequence[int]) -> list[Floats]:
        rows = np.array([[text], [[1] * len(text)], [[0] * len(text)]], dtype=np.int64)
        feed = dict(zip(("input_ids", "attention_mask", "token_type_ids"), rows, strict=True))
        outputs = self._session.run(self._outputs, {name: feed[name] for name in self._inputs})
        return [output.reshape(-1, output.shape[-1]) for output in outputs]


def _with_middle_layer(graph: bytes) -> tuple[bytes, str]:
    """The graph, with its middle layer among the outputs where that can be found, and that output's name."""
    layers = {int(found[1]): found[0] for found in _BERT_LAYER.finditer(graph)}
    # The last layer has another name, so it is not among these.
    if (name := layers.get((len(layers) - 1) // 2)) is None:
        return graph, MIDDLE_OUTPUT
    from onnx import GraphProto, ModelProto, ValueInfoProto

    # Protocol buffers merge when they are joined, which spares parsing the weights.
    addition = ModelProto(graph=GraphProto(output=[ValueInfoProto(name=name.decode())]))
    return graph + addition.SerializeToString(), name.decode()
