"""What an encoder needs of a back end."""

import os
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Texts = Sequence[Sequence[int]]
"""The token ids of each text."""

GPU_BATCH = 64


class Backend(Protocol):
    """Safe to share between threads."""

    name: str
    device: str
    precision: str
    batch_size: int
    """How many waiting requests it pays to read together."""

    def pooled(self, texts: Texts) -> Floats:
        """For each text the mean or sum of its tokens, in the last layer and then the middle one."""


class Unusable(Exception):
    """Why a back end cannot run this encoder here, as a clause."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_a_pass() -> int:
    """On a CPU. Several passes run at once, and threads that outnumber the cores mostly wait for each other."""
    return max(1, min(4, cores() // 2))
