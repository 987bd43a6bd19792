"""Encoding each text of a fit once, and not at all if an earlier fit has."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twogear.system1.encoder import Encoder, Floats

Progress = Callable[[str, Sequence[Any]], Iterable[Any]]
"""Takes a title and the steps of some work, and yields those steps."""


def silently(_: str, steps: Sequence[Any]) -> Iterable[Any]:
    return steps


class RememberingEncoder(Encoder):
    """For fitting only: it grows with every new text."""

    def __init__(
        self, encoder: Encoder, stored: dict[str, NDArray[Any]] | None = None, progress: Progress = silently
    ) -> None:
        vars(self).update(vars(encoder))
        self._progress = progress
        self._known: dict[bytes, Floats] = getattr(encoder, "_known", {})
        self._read: set[bytes] = set()
        if stored:
            self._known.update(zip(map(bytes, stored["digests"]), stored["layers"], strict=True))

    def layers(self, texts: Sequence[str]) -> Floats:
        digests = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
        new = {digest: text for digest, text in zip(digests, texts, strict=True) if digest not in self._known}
        for digest in self._progress("Encoding", list(new)) if len(new) > 100 else new:
            self._known[digest] = self._layers(new[digest])
        self._read.update(digests)
        return self._stacked(digests)

    def stored(self, *, unread: bool = False) -> dict[str, NDArray[Any]]:
        """By default only what this fit has read, so that a deleted example leaves no vector behind."""
        digests = sorted(self._known if unread else self._read)
        table = np.frombuffer(b"".join(digests), dtype=np.uint8).reshape(len(digests), 32)
        return {"digests": table, "layers": self._stacked(digests)}

    def _stacked(self, digests: list[bytes]) -> Floats:
        layers = np.array([self._known[digest] for digest in digests], dtype=np.float32)
        return layers.reshape(len(digests), self.depth, self.dimensions)
