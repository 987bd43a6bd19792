"""What an encoder needs of a back end, and the fixed shapes that CUDA graphs are recorded for."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder.tokens import WINDOW

Floats = NDArray[np.float32]
Texts = Sequence[Sequence[int]]
"""The token ids of each text."""

GPU_BATCH = 64


@dataclass(frozen=True)
class Reading:
    """What one pass gives. Nothing in it is normalized, and nobody may change it."""

    pooled: Floats
    """For each text the mean or sum of its tokens, in the last layer and then the middle one."""
    tokens: list[Floats]
    """For each text the last layer's vector of each token. One row, if the graph shows no tokens."""


class Backend(Protocol):
    """Safe to share between threads."""

    name: str

    @property
    def device(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def batch_size(self) -> int:
        """How many waiting requests it pays to read together."""

    def read(self, texts: Texts) -> Reading: ...


def concatenated(readings: Sequence[Reading]) -> Reading:
    tokens = [text for reading in readings for text in reading.tokens]
    return Reading(np.concatenate([reading.pooled for reading in readings]), tokens)


class Unusable(Exception):
    """Why a back end cannot run this encoder here, as a clause."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_a_pass() -> int:
    """On a CPU. Several passes run at once, and threads that outnumber the cores mostly wait for each other."""
    return max(1, min(4, cores() // 2))


LENGTHS = (8, 16, 24, 32, 48, 64, 128, WINDOW)
ROWS = (1, 2, 4, 8, 16, 32, GPU_BATCH)
PACK_SIZES = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1280, 1536, 1792, 2048)
"""At most a window apart, so that the spare tokens of a pack are no longer than one text."""


def rounded_up(size: int, sizes: Sequence[int]) -> int:
    return next(each for each in sizes if each >= size)


def buckets(texts: Texts) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Shapes, each with the indices of its texts. A text's length is never rounded up to a batch-mate's."""
    by_length = defaultdict(list)
    for index, text in enumerate(texts):
        by_length[rounded_up(len(text), LENGTHS)].append(index)
    for length, indices in by_length.items():
        for first in range(0, len(indices), GPU_BATCH):
            members = indices[first : first + GPU_BATCH]
            yield (rounded_up(len(members), ROWS), length), members


def packs(texts: Texts) -> Iterator[Texts]:
    """Runs of texts that fit the largest pack."""
    first = tokens = 0
    for index, text in enumerate(texts):
        if tokens + len(text) > PACK_SIZES[-1] or index - first == most_texts(PACK_SIZES[-1]):
            yield texts[first:index]
            first, tokens = index, 0
        tokens += len(text)
    if texts:
        yield texts[first:]


def most_texts(size: int) -> int:
    return min(size, GPU_BATCH)


@dataclass(frozen=True)
class Pack:
    """Texts end to end. The spare tokens are one more text, as attention leaves what is in none undefined."""

    size: int

    @property
    def ends(self) -> tuple[int, int, int, int]:
        """Where each part of `numbers` ends."""
        return self.size, 2 * self.size, 3 * self.size, 3 * self.size + most_texts(self.size) + 2

    def numbers(self, texts: Texts) -> NDArray[np.int32]:
        """One array, for one copy to the device: each token's id, position and text, then where texts begin."""
        numbers = np.zeros(self.ends[-1], dtype=np.int32)
        ids, positions, owners, starts = np.split(numbers, self.ends[:-1])
        lengths = [len(text) for text in texts]
        ids[: sum(lengths)] = list(chain.from_iterable(texts))
        lengths.append(self.size - sum(lengths))
        owners[:] = np.repeat(np.arange(len(lengths)), lengths)
        starts[1:] = self.size
        starts[1 : len(lengths) + 1] = np.cumsum(lengths)
        positions[:] = np.arange(self.size) - starts[owners]
        return numbers
