"""Text to unit vectors."""

import copy
import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twogear.engine.errors import ConfigError
from twogear.system1.encoder.download import ONNX_FILES, NoGraph, model_folder
from twogear.system1.encoder.interface import Backend
from twogear.system1.encoder.interface import Floats as Floats
from twogear.system1.encoder.onnx_cpu import MIDDLE_OUTPUT as MIDDLE_OUTPUT
from twogear.system1.encoder.onnx_cpu import OnnxOnCpu
from twogear.system1.encoder.tokens import Tokens

_FIXED_LISTS = 256


@dataclass(frozen=True)
class TokenVectors:
    vectors: Floats
    """The last layer's, for each token of a text."""
    spoken: list[int]
    """The rows that are no punctuation or marker."""
    readable: bool
    """False if the vocabulary lacks a part of the text, or the graph shows no tokens."""


@dataclass(frozen=True)
class Encoded:
    layers: Floats
    """For each text a unit vector from the last layer, and then the middle layer's if the graph shows one."""
    tokens: Callable[[int], TokenVectors]
    """Those of the text at this index."""


class Encoder:
    """Mean-pools a transformer's layers. Safe to share between threads. It starts on the CPU."""

    def __init__(self, graph: Path, tokenizer: Path) -> None:
        self.graph, self.tokenizer = graph, tokenizer
        weights, vocabulary = graph.read_bytes(), tokenizer.read_bytes()
        self.digest = digest_of(weights, vocabulary)
        self.identity = self.digest
        """What a calibration is bound to: the files, and the back end if that computes other numbers."""
        self._tokens = Tokens(vocabulary.decode())
        self._use(OnnxOnCpu(weights))
        self.depth, self.dimensions = self._computed(["a"]).layers[0].shape

    def on(self, backend: Backend) -> Self:
        """The same files on another back end."""
        moved = copy.copy(self)
        moved._use(backend)
        moved.identity = f"{self.digest}:{backend.name}-{backend.device}-{backend.precision}"
        return moved

    @property
    def batch_size(self) -> int:
        return self.runner.batch_size

    def fits(self, text: str) -> bool:
        """Whether `encode` reads all of this text."""
        return self._tokens.fits(text)

    def count_tokens(self, text: str) -> int:
        return self._tokens.count(text)

    def encode(self, texts: Sequence[str]) -> Floats:
        """A unit vector for each text, from the last layer."""
        return np.ascontiguousarray(self.layers(texts)[:, 0])

    def encode_fixed(self, texts: Sequence[str]) -> Floats:
        """The same for texts that come again and again, such as a question's options."""
        return self._fixed(tuple(texts))

    def layers(self, texts: Sequence[str]) -> Floats:
        held = getattr(self._held, "layers", {})
        if texts and all(text in held for text in texts):
            return np.array([held[text] for text in texts])
        return self.read(texts).layers

    @contextmanager
    def holding(self, layers: Mapping[str, Floats]) -> Iterator[None]:
        """Meanwhile `layers` gives this thread these, which were read in a batch, for their texts."""
        self._held.layers = layers
        try:
            yield
        finally:
            del self._held.layers

    def token_vectors(self, texts: Sequence[str]) -> list[TokenVectors]:
        return [*map(self.read(texts).tokens, range(len(texts)))]

    def read(self, texts: Sequence[str]) -> Encoded:
        """One call of the back end."""
        if not texts:
            return Encoded(np.empty((0, self.depth, self.dimensions), dtype=np.float32), [].__getitem__)
        return self._computed(texts)

    def _use(self, backend: Backend) -> None:
        self.runner, self._held = backend, threading.local()
        self._fixed = lru_cache(_FIXED_LISTS)(self.encode)
        self.backend, self.device, self.precision = backend.name, backend.device, backend.precision

    def _computed(self, texts: Sequence[str]) -> Encoded:
        ids = [self._tokens.window(text) for text in texts]
        reading, vocabulary = self.runner.read(ids), self._tokens
        lengths = np.sqrt((reading.pooled * reading.pooled).sum(axis=2, keepdims=True))
        if not lengths.max() < np.inf:
            raise FloatingPointError(f"The encoder overflowed in {self.precision}. Run it on the CPU.")

        def tokens(index: int) -> TokenVectors:
            own, vectors = ids[index], reading.tokens[index]
            if len(vectors) != len(own):
                return TokenVectors(vectors, [0], readable=False)
            spoken = [at for at, token in enumerate(own) if token not in vocabulary.silent]
            return TokenVectors(vectors, spoken, vocabulary.unknown.isdisjoint(own))

        return Encoded(np.asarray(reading.pooled / np.maximum(lengths, 1e-12), dtype=np.float32), tokens)


def digest_of(graph: bytes, tokenizer: bytes) -> str:
    return hashlib.sha256(hashlib.sha256(graph).digest() + tokenizer).hexdigest()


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
        self._known_tokens: dict[bytes, TokenVectors] = getattr(encoder, "_known_tokens", {})
        self._read: set[bytes] = set()
        if stored:
            self._known.update(zip(map(bytes, stored["digests"]), stored["layers"], strict=True))

    def read(self, texts: Sequence[str]) -> Encoded:
        digests = [hashlib.sha256(text.encode(errors="replace")).digest() for text in texts]
        new = {digest: text for digest, text in zip(digests, texts, strict=True) if digest not in self._known}
        for digest in self._progress("Encoding", list(new)) if len(new) > 100 else new:
            self._remember(digest, new[digest])
        self._read.update(digests)

        def tokens(index: int) -> TokenVectors:
            if digests[index] not in self._known_tokens:  # They are too large to store.
                self._remember(digests[index], texts[index])
            return self._known_tokens[digests[index]]

        return Encoded(self._stacked(digests), tokens)

    def _remember(self, digest: bytes, text: str) -> None:
        encoded = self._computed([text])
        self._known[digest], self._known_tokens[digest] = encoded.layers[0], encoded.tokens(0)

    def stored(self, *, unread: bool = False) -> dict[str, NDArray[Any]]:
        """By default only what this fit has read, so that a deleted example leaves no vector behind."""
        digests = sorted(self._known if unread else self._read)
        table = np.frombuffer(b"".join(digests), dtype=np.uint8).reshape(len(digests), 32)
        return {"digests": table, "layers": self._stacked(digests)}

    def _stacked(self, digests: list[bytes]) -> Floats:
        layers = np.array([self._known[digest] for digest in digests], dtype=np.float32)
        return layers.reshape(len(digests), self.depth, self.dimensions)
