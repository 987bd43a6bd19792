"""Reading a text that may be longer than the encoder's window."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twogear.system1.encoder import Encoder, Floats
from twogear.system1.masking import encoder_text


@dataclass(frozen=True)
class Passages:
    """Nothing is computed until it is needed, and nothing twice."""

    encoder: Encoder
    text: str

    @cached_property
    def texts(self) -> list[str]:
        return list(self._split(" ".join(self.text.split())))

    @cached_property
    def masked(self) -> list[str]:
        """As the encoder reads them."""
        return [encoder_text(text) for text in self.texts]

    @cached_property
    def layers(self) -> Floats:
        return self.encoder.layers(self.masked)

    @cached_property
    def whole(self) -> Floats:
        """The layers of the whole text: the direction of its passages' mean."""
        total = self.layers.sum(axis=0)
        return np.asarray(total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-12))

    @cached_property
    def tokens(self) -> int:
        return sum(map(self.encoder.count_tokens, self.masked))

    def _split(self, text: str) -> Iterator[str]:
        if self.encoder.fits(text):
            yield text
            return
        middle = len(text) // 2
        ends = (text.rfind(mark, middle // 2, middle + middle // 2) for mark in (". ", " "))
        cut = next((end + 1 for end in ends if end > 0), middle)
        yield from self._split(text[:cut].strip())
        yield from self._split(text[cut:].strip())
