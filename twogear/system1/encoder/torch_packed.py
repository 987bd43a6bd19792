"""The torch back end: texts end to end with no padding between them, and a CUDA graph for each pack size."""

import inspect
import threading
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from twogear.system1.encoder.interface import (
    GPU_BATCH,
    PACK_SIZES,
    Floats,
    Pack,
    Reading,
    Texts,
    Unusable,
    concatenated,
    most_texts,
    packs,
    rounded_up,
    threads_a_pass,
)
from twogear.system1.encoder.network import Affine, Attention, Network
from twogear.system1.encoder.tokens import WINDOW

Tensor = Any
"""torch is an extra, so the type checker may not have it."""

_RUNS_BEFORE_CAPTURE = 3


class Weights:
    """A network's arrays on a device. Each is copied at its first use, which is before any capture."""

    def __init__(self, network: Network, device: str, dtype: Any) -> None:
        self.network, self._device, self._dtype = network, device, dtype
        self._tensors: dict[int, Tensor] = {}
        self._rotations: dict[float, list[Tensor]] = {}

    def of(self, array: Floats | None, *, transposed: bool = False) -> Tensor:
        if array is not None and id(array) not in self._tensors:
            self._tensors[id(array)] = self._copy(array.T if transposed else array)
        return self._tensors.get(id(array))

    def rotation(self, theta: float) -> list[Tensor]:
        if theta not in self._rotations:
            self._rotations[theta] = [self._copy(table) for table in self.network.rotation(theta)]
        return self._rotations[theta]

    def _copy(self, array: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device, dtype=self._dtype)


class PackedPass:
    """One forward pass over a pack. On a GPU nothing in it reads a value back, so it can be captured."""

    def __init__(self, weights: Weights, pack: Pack, numbers: Tensor) -> None:
        self._weights, self._network, self._size = weights, weights.network, pack.size
        self._ids, self._positions, self._owners, self._starts = numbers.tensor_split(pack.ends[:-1])
        self._rotations: dict[float, list[Tensor]] = {}

    def run(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():
            return self._network.forward(self)

    def embed(self, words: Floats, positions: Floats | None) -> Tensor:
        hidden = functional.embedding(self._ids, self._weights.of(words))
        if positions is None:
            return hidden
        return hidden + functional.embedding(self._positions, self._weights.of(positions))

    def project(self, hidden: Tensor, by: Affine) -> Tensor:
        return functional.linear(
            hidden, self._weights.of(by.weight, transposed=True), self._weights.of(by.bias)
        )

    def normalize(self, hidden: Tensor, by: Affine) -> Tensor:
        weight, bias = self._weights.of(by.weight), self._weights.of(by.bias)
        return functional.layer_norm(hidden, weight.shape, weight, bias, self._network.epsilon)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def gelu(self, hidden: Tensor) -> Tensor:
        return functional.gelu(hidden)

    def gated_gelu(self, hidden: Tensor) -> Tensor:
        values, gates = hidden.chunk(2, dim=-1)
        return functional.gelu(values) * gates

    def attend(self, joined: Tensor, how: Attention) -> Tensor:
        heads = joined.view(self._size, 3, -1, self._network.head_size)
        query, key = (self._rotated(heads[:, :2], how.theta) if how.theta else heads[:, :2]).unbind(1)
        attention = _flash_attention if joined.is_cuda else _attention_by_text
        return attention(query, key, heads[:, 2], self._starts, how.reach).reshape(self._size, -1)

    def pool(self, layers: list[Tensor]) -> Tensor:
        # A product, since atomic adds would sum in another order each time.
        texts = torch.arange(most_texts(self._size), device=self._owners.device)
        sums = (texts[:, None] == self._owners).float() @ torch.cat(layers, dim=1).float()
        return sums.view(len(texts), len(layers), -1)

    def _rotated(self, heads: Tensor, theta: float) -> Tensor:
        if theta not in self._rotations:
            tables = self._weights.rotation(theta)
            self._rotations[theta] = [functional.embedding(self._positions, t)[:, None, None] for t in tables]
        cosines, sines = self._rotations[theta]
        return torch.addcmul(heads * cosines, heads.roll(self._network.head_size // 2, dims=-1), sines)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, starts: Tensor, reach: int | None) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    longest = min(len(query), WINDOW)
    window = (-1, -1) if reach is None else (reach, reach)
    return varlen_attn(query, key, value, starts, starts, longest, longest, window_size=window)


def _attention_by_text(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, reach: int | None
) -> Tensor:
    attended = []
    for start, end in pairwise(starts.unique().tolist()):
        places = torch.arange(end - start)
        seen = None if reach is None else (places[:, None] - places).abs() <= reach
        own = (part[None, start:end].transpose(1, 2) for part in (query, key, value))
        attended.append(functional.scaled_dot_product_attention(*own, attn_mask=seen)[0].transpose(0, 1))
    return torch.cat(attended)


def reading_of(texts: Texts, sums: Tensor, last: Tensor) -> Reading:
    """Copies a pack's outputs from the device."""
    ends = np.cumsum([len(text) for text in texts])
    tokens = last[: int(ends[-1])].float().cpu().numpy()
    return Reading(sums[: len(texts)].cpu().numpy(), np.split(tokens, ends[:-1]))


class TorchOnCpu:
    name, device, precision, batch_size = "torch", "cpu", "fp32", 1

    def __init__(self, network: Network) -> None:
        torch.set_num_threads(threads_a_pass())
        self._weights = Weights(network, "cpu", torch.float32)

    def read(self, texts: Texts) -> Reading:
        # One text a pass: the size of a product decides the order of its sums, and so their last bits.
        readings = []
        for text in texts:
            pack = Pack(len(text))
            numbers = torch.from_numpy(pack.numbers([text]))
            readings.append(reading_of([text], *PackedPass(self._weights, pack, numbers).run()))
        return concatenated(readings)


class TorchOnCuda:
    name, device, precision, batch_size = "torch", "cuda", "fp16", GPU_BATCH

    def __init__(self, network: Network) -> None:
        _check_support()
        self._weights = Weights(network, "cuda", torch.float16)
        self._lock = threading.Lock()
        self._graphs: dict[int, tuple[Any, Tensor, tuple[Tensor, Tensor]]] = {}
        # The graphs share their memory, which is safe as one runs at a time and its result is copied at once.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for pack in map(Pack, reversed(PACK_SIZES)):
            filled = [[0] * min(WINDOW, pack.size - start) for start in range(0, pack.size, WINDOW)]
            numbers = torch.from_numpy(pack.numbers(filled)).cuda()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_RUNS_BEFORE_CAPTURE):
                    PackedPass(self._weights, pack, numbers).run()
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            # Another encoder may be serving from another thread.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                outputs = PackedPass(self._weights, pack, numbers).run()
            graph.replay()
            self._graphs[pack.size] = graph, numbers, outputs

    def read(self, texts: Texts) -> Reading:
        return concatenated([self._run(members) for members in packs(texts)])

    def _run(self, texts: Texts) -> Reading:
        pack = Pack(rounded_up(sum(map(len, texts)), PACK_SIZES))
        given = torch.from_numpy(pack.numbers(texts))
        graph, numbers, outputs = self._graphs[pack.size]
        with self._lock:
            numbers.copy_(given)
            graph.replay()
            return reading_of(texts, *outputs)


def _check_support() -> None:
    if not torch.cuda.is_available():
        raise Unusable(f"torch {torch.__version__} cannot use CUDA")
    if torch.cuda.get_device_capability()[0] < 8:
        raise Unusable("fused attention needs an Ampere GPU or a newer one")
    try:
        from torch.nn.attention.varlen import varlen_attn

        inspect.signature(varlen_attn).parameters["window_size"]
    except (ImportError, KeyError):
        raise Unusable(f"torch {torch.__version__} is too old for attention on unpadded input") from None
