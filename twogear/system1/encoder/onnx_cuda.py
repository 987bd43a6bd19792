"""ONNX Runtime with inputs and outputs bound to fixed buffers, one set and one CUDA graph for each shape."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from itertools import product
from typing import Any

import numpy as np

from twogear.system1.encoder.interface import (
    GPU_BATCH,
    LENGTHS,
    ROWS,
    Floats,
    Reading,
    Texts,
    Unusable,
    buckets,
)
from twogear.system1.encoder.network import Network
from twogear.system1.encoder.onnx_cpu import onnx_runtime, session_options
from twogear.system1.encoder.onnx_graph import graph_of

_RUNS_TO_CAPTURE = 3
# Without CUDA's libraries, all that the error speaks of is nodes that were left to the CPU.
_SIGN_OF_NO_PROVIDER = "fallback to CPU EP"
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider", {}),
    "cuda": ("CUDAExecutionProvider", {"enable_cuda_graph": "1"}),
}


class OnnxOnCuda:
    """On a CPU it runs the same graph, which gives a GPU's numbers up to rounding."""

    name = "onnx"

    def __init__(self, network: Network, device: str, precision: str) -> None:
        self.device, self.precision = device, precision
        self.batch_size = GPU_BATCH if device == "cuda" else 1
        self._vector_shape = network.depth, network.width
        self._bindings: dict[tuple[int, int], _Binding] = {}
        # ONNX Runtime keeps captured graphs by thread, and the buffers serve one run at a time.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="onnx")
        graph = graph_of(network, np.float16 if precision == "fp16" else np.float32)
        self._thread.submit(self._start, graph).result()

    def read(self, texts: Texts) -> Reading:
        return self._thread.submit(self._read, texts).result()

    def _start(self, graph: bytes) -> None:
        runtime, options = onnx_runtime(), session_options(1)
        providers = [_PROVIDERS[self.device]]
        wanted = providers[0][0]
        if wanted not in runtime.get_available_providers():
            raise Unusable(f"this build of ONNX Runtime has no {wanted}")
        with redirect_stdout(sys.stderr):  # The library prints its troubles.
            if self.device == "cuda":
                runtime.preload_dlls()
                options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            try:
                self._session = runtime.InferenceSession(
                    graph, options, providers=providers, enable_fallback=0
                )
            except Exception as error:  # The library's errors share no narrower base.
                if _SIGN_OF_NO_PROVIDER not in str(error):
                    raise
                raise Unusable(
                    f"ONNX Runtime could not use its {wanted}, most often for want of NVIDIA's libraries; "
                    "its own lines on stderr say which"
                ) from None
        # A provider that fails to load is dropped with no more than a log line.
        if self._session.get_providers()[0] != wanted:
            raise Unusable(f"ONNX Runtime could not load its {wanted}")
        if self.device == "cuda":
            # Largest first, so that the arena has its full size before the first capture.
            for rows, tokens in product(ROWS[::-1], LENGTHS[::-1]):
                for _ in range(_RUNS_TO_CAPTURE):
                    self._read([[0] * tokens] * rows)

    def _read(self, texts: Texts) -> Reading:
        sums = np.empty((len(texts), *self._vector_shape), dtype=np.float32)
        tokens: dict[int, Floats] = {}
        for shape, members in buckets(texts):
            if shape not in self._bindings:
                self._bindings[shape] = _Binding(self._session, self.device, shape, self._vector_shape)
            reading = self._bindings[shape].run([texts[index] for index in members])
            sums[members] = reading.pooled
            tokens.update(zip(members, reading.tokens, strict=True))
        return Reading(sums, [tokens[index] for index in range(len(texts))])


class _Binding:
    def __init__(
        self, session: Any, device: str, shape: tuple[int, int], vector_shape: tuple[int, int]
    ) -> None:
        runtime, (rows, tokens) = onnx_runtime(), shape
        self._session, self._shape = session, shape
        first = {
            "ids": np.zeros(shape, dtype=np.int64),
            "mask": np.zeros(shape, dtype=np.float32),
            "positions": np.arange(tokens, dtype=np.int64),
        }
        self._inputs = {name: runtime.OrtValue.ortvalue_from_numpy(first[name], device, 0) for name in first}
        self._outputs = [
            runtime.OrtValue.ortvalue_from_shape_and_type(each, np.float32, device, 0)
            for each in ([rows, *vector_shape], [rows, tokens, vector_shape[1]])
        ]
        self._binding = session.io_binding()
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for output, value in zip(session.get_outputs(), self._outputs, strict=True):
            self._binding.bind_ortvalue_output(output.name, value)
        self._options = runtime.RunOptions()
        graph_id = 1 + ROWS.index(rows) * len(LENGTHS) + LENGTHS.index(tokens)
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def run(self, texts: Texts) -> Reading:
        ids, mask = np.zeros(self._shape, dtype=np.int64), np.zeros(self._shape, dtype=np.float32)
        for row, text in enumerate(texts):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        self._inputs["ids"].update_inplace(ids)
        self._inputs["mask"].update_inplace(mask)
        # The copies are on another stream than the graph.
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding, self._options)
        self._binding.synchronize_outputs()
        sums, last = (output.numpy() for output in self._outputs)
        # On a CPU these are views of the buffers.
        return Reading(sums[: len(texts)], [last[row, : len(text)].copy() for row, text in enumerate(texts)])
