"""Whether a tool's examples account for everything in a request.

An embedding gives "cancel it" and "I forbid you to cancel it" nearly one vector, and no list of negations is
complete. So the question is put the other way round: is there anything here that the examples lack?

For a read, each token needs a close match in context. For a write that is not enough, since "cancel the
cancellation" has no new token. There the words must also stand in an order that the examples show.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, Self

import numpy as np

from twogear.engine.arguments.words import Span
from twogear.system1.courtesy import as_imperative, without_courtesy
from twogear.system1.data.masking import encoder_text
from twogear.system1.data.negatives import BACKGROUND, NAMES, NOT_NAMES
from twogear.system1.encoder.model import Encoder, Floats, TokenVectors
from twogear.system1.tensors import Arrays

_WORST_MATCH, _LIKENESS = 0.5, 0.85
"""Likeness is halfway between the tokens' mean match and the whole request's cosine to its nearest example."""
NEAR_AN_EXAMPLE = 2 * _LIKENESS - 1
"""A request that is further than this from every example is not worth comparing token by token."""
_SAME_TOKEN = 0.97
_MOST_ROWS_OF_A_READ = 100
_MOST_WORDS_CHANGED = 2
_LONGEST_CLAUSE = 60

_SHAPES = {"¶": r"\w{3}[.!?;]\s+\w|\n", "‡": r"[,:;]\s|\s[-–—(]", "†": r"\s"}
"""Marks for a value of several sentences, of several clauses, and of several words."""
# Scripts from U+2E80 on put no spaces between words.
_WORD = re.compile(r"[^\W\u2e80-\U0010ffff]+(?:['-][^\W\u2e80-\U0010ffff]+)*|#+|\S")
_PAUSES = frozenset(",;:-–—、")
_FULL_STOPS = frozenset(".!?。")

Clause = tuple[str, ...]
Wording = tuple[Clause, ...]
_Gap = tuple[Clause, Clause]


def without_values(text: str, values: Sequence[Span], *, write: bool) -> str:
    """The request with a placeholder for each argument's value, and without courtesy."""
    for start, end in sorted(set(values), reverse=True):
        value = text[start:end]
        if encoder_text(value) not in ("#", "email"):
            # A greedy pattern may have taken "unless it rains" too, so a write's placeholder keeps the shape.
            marks = (f" {mark}" for mark, shape in _SHAPES.items() if write and re.search(shape, value))
            text = f"{text[:start]}#{next(marks, '')}{text[end:]}"
    return without_courtesy(text)


def wording_of(text: str) -> Wording:
    """Takes what `without_values` gives. Every sign but a pause counts as a word, quotation marks too."""
    plain = encoder_text(text.replace("\n", ". ")).casefold().replace("’", "'")
    clauses: list[list[str]] = [[]]
    opening = ""
    for word in _WORD.findall(as_imperative(plain)):
        if word == "?":  # "Cancel it?" must not pass for the end of "Can I cancel it?".
            clauses[-1].append(f"{opening}?")
        if word in _PAUSES or word in _FULL_STOPS:
            clauses.append([])
            opening = opening if word in _PAUSES else ""
        else:
            clauses[-1].append(word.replace("##", "#"))
            opening = opening or word
    return tuple(tuple(clause) for clause in clauses if clause)


def _pairs(wording: Wording) -> Iterator[tuple[str, str, str]]:
    """Neighbouring words, each pair with the first word of its clause, since that sets the mood.

    The text's end is a word too: "I changed my mind" is a reason before a request, and takes it back after one.
    """
    for at, clause in enumerate(wording):
        words = ["," if at else "", *clause, "," if at < len(wording) - 1 else ""]
        yield from ((clause[0], *pair) for pair in pairwise(words))


def _gaps(clause: Clause) -> Iterator[tuple[_Gap, Clause]]:
    """Each way to take out up to two words after the first: what stands around them, and the words."""
    for start in range(1, len(clause) + 1):
        for end in range(start, min(start + _MOST_WORDS_CHANGED, len(clause)) + 1):
            yield (clause[:start], clause[end:]), clause[start:end]


def _with_simpler_values(wording: Wording) -> Iterator[Wording]:
    """An example vouches for values of its own shapes, and of any simpler one."""
    marks = [*_SHAPES, ""]
    for at, mark in enumerate(marks):
        capped = ([mark if word in marks[:at] else word for word in clause] for clause in wording)
        yield tuple(words for clause in capped if (words := tuple(filter(None, clause)))) or wording


def _labels_in(examples: Sequence[Wording]) -> set[str]:
    """Words that only say what a value is. "Cancel order #" beside "cancel #" shows that "order" is one."""
    before = {c[:at] for wording in examples for c in wording for at in range(1, len(c)) if c[at] == "#"}
    verbs = {wording[0][0] for wording in examples if len(wording) == 1 and wording[0][1:] == ("#",)}
    last = {words[-1] for words in before}
    return {words[-1] for words in before if len(words) > 1 and words[-2] in last} - verbs - {"#"}


class _Wordings:
    """The examples of one write."""

    def __init__(self, examples: Sequence[Wording]) -> None:
        examples = [*{simpler for wording in examples for simpler in _with_simpler_values(wording)}]
        self._labels = _labels_in(examples)
        examples = [*map(self._without_labels, examples)]
        self._pairs = {pair for wording in examples for pair in _pairs(wording)}
        self._stands = {(clause, at > 0) for wording in examples for at, clause in enumerate(wording)}
        self._fillings: dict[_Gap, set[Clause]] = defaultdict(set)
        self._places: dict[Clause, set[_Gap]] = defaultdict(set)
        self._opened_by: dict[Clause, list[Wording]] = defaultdict(list)
        for wording in examples:
            self._opened_by[wording[0]].append(wording)
            for clause in wording:
                for gap, words in _gaps(clause):
                    self._fillings[gap].add(words)
                    self._places[words].add(gap)

    def _without_labels(self, wording: Wording) -> Wording:
        clauses = []
        for clause in wording:
            words: list[str] = []
            for word in clause:
                while word == "#" and words and words[-1] in self._labels:
                    words.pop()
                words.append(word)
            clauses.append(tuple(words))
        return tuple(clauses)

    def _saying_the_same(self, clause: Clause) -> set[Clause]:
        """The examples' clauses that become this one by an exchange which two other examples show.

        "Cancel # now" beside "cancel #" shows that "now" may be added. Nothing shows that "don't need" may
        stand for "want". And no exchange shortens a clause, or "I want # cancelled" would vouch for "I want #".
        """
        return {
            (*gap[0], *known, *gap[1])
            for gap, words in _gaps(clause)
            for known in self._fillings.get(gap, ())
            if len(known) <= len(words) and not self._places[known].isdisjoint(self._places.get(words, ()))
        }

    def account_for(self, wording: Wording) -> bool:
        wording = self._without_labels(wording)
        if not wording or not self._pairs.issuperset(_pairs(wording)):
            return False
        # Known pairs alone would let a reason run into a request: "I no longer need / order # cancelled".
        near = [*map(self._saying_the_same, wording)]
        # What examples say only at their start may take a request back if it comes after one.
        if not all(any((known, at > 0) in self._stands for known in each) for at, each in enumerate(near)):
            return False
        found = set().union(*near)
        # And a reason by itself asks for nothing, so all of some example must be there.
        whole = (example for clause in found for example in self._opened_by.get(clause, ()))
        return any(map(found.issuperset, whole))


@dataclass(frozen=True)
class Familiarity:
    wordings: Mapping[str, Sequence[Wording]]
    """Of each write's examples."""
    tokens: Mapping[str, Floats]
    """Of each read's examples, as unit vectors."""
    centre: Floats
    """What any two tokens have in common, which in some encoders is most of their length."""

    @classmethod
    def fit(
        cls, encoder: Encoder, reads: Mapping[str, Sequence[str]], writes: Mapping[str, Sequence[str]]
    ) -> Self:
        """Takes each tool's examples as `without_values` gives them."""
        centre = np.zeros(encoder.dimensions, dtype=np.float32)
        if reads:
            centre = _tokens_of(encoder, BACKGROUND).mean(axis=0)
        tokens = {}
        for tool, rows in sorted(reads.items()):
            texts = sorted({encoder_text(row) for row in rows}, key=_digest)[:_MOST_ROWS_OF_A_READ]
            vectors = _directions(_tokens_of(encoder, texts), centre)
            repeated = np.tril(vectors @ vectors.T >= _SAME_TOKEN, -1).any(axis=1)
            tokens[tool] = vectors[~repeated].astype(np.float16).astype(np.float32)
        wordings = {
            tool: sorted(w for w in set(map(wording_of, rows)) if w and max(map(len, w)) <= _LONGEST_CLAUSE)
            for tool, rows in sorted(writes.items())
        }
        return cls(wordings, tokens, centre)

    @property
    def tools(self) -> list[str]:
        return sorted({*self.wordings, *self.tokens})

    def knows_write(self, tool: str, text: str) -> bool:
        return tool in self.wordings and self._of_writes[tool].account_for(wording_of(text))

    def know_reads(
        self, tools: Sequence[str], requests: Sequence[TokenVectors], nearest: Sequence[float | None]
    ) -> list[bool]:
        """Whether each request is familiar to its tool. With no cosine to an example, its tokens alone decide."""
        usable = [each.readable and bool(each.spoken) for each in requests]
        usable = [ok and len(self.tokens.get(tool, ())) > 0 for ok, tool in zip(usable, tools, strict=True)]
        if not any(usable):
            return usable
        asked = [*compress(requests, usable)]
        counts = np.array([len(each.spoken) for each in asked])
        starts = np.cumsum(counts) - counts
        vectors = np.concatenate([each.vectors.take(each.spoken, axis=0) for each in asked])
        vectors -= self.centre
        best = np.empty(len(vectors), dtype=np.float32)
        for tool, start, end in zip(
            compress(tools, usable), starts.tolist(), (starts + counts).tolist(), strict=True
        ):
            (vectors[start:end] @ self._columns[tool]).max(axis=1, out=best[start:end])
        best /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors) + 1e-12)
        worst, mean = np.minimum.reduceat(best, starts), np.add.reduceat(best, starts) / counts
        close = (
            least >= _WORST_MATCH and (usual + (usual if whole is None else whole)) / 2 >= _LIKENESS
            for least, usual, whole in zip(
                worst.tolist(), mean.tolist(), compress(nearest, usable), strict=True
            )
        )
        return [ok and next(close) for ok in usable]

    @cached_property
    def _columns(self) -> dict[str, Floats]:
        """In this layout a small product needs no copy, which halves its time."""
        return {tool: np.ascontiguousarray(vectors.T) for tool, vectors in self.tokens.items()}

    @cached_property
    def _of_writes(self) -> dict[str, _Wordings]:
        return {tool: _Wordings(examples) for tool, examples in self.wordings.items()}

    def to_parts(self) -> tuple[dict[str, Any], Arrays]:
        vectors = np.vstack([np.empty((0, len(self.centre))), *self.tokens.values()]).astype(np.float16)
        counts = [[tool, len(own)] for tool, own in self.tokens.items()]
        return {"wordings": self.wordings, "tokens": counts}, {"tokens": vectors, "centre": self.centre}

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: Arrays) -> Self:
        counts = dict(facts["tokens"])
        parts = np.split(arrays["tokens"].astype(np.float32), np.cumsum([*counts.values()], dtype=int))
        wordings = {tool: [tuple(map(tuple, w)) for w in own] for tool, own in facts["wordings"].items()}
        return cls(wordings, dict(zip(counts, parts, strict=False)), arrays["centre"])


def _tokens_of(encoder: Encoder, texts: Sequence[str]) -> Floats:
    return np.vstack([each.vectors[each.spoken] for each in encoder.token_vectors(texts)])


def _directions(vectors: Floats, centre: Floats) -> Floats:
    centred = vectors - centre
    return np.asarray(centred / np.sqrt(np.einsum("ij,ij->i", centred, centred) + 1e-12)[:, None])


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


_SURELY_A_NAME = 0.3


class NameDetector:
    """Tells the "Maria" of "Thanks, Maria" from the "Tomorrow" of "Thanks, Tomorrow"."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def is_name(self, signature: str) -> bool:
        words = re.split("[ -]", signature)
        return bool((self._vectors(words) @ self._direction >= _SURELY_A_NAME).all())

    def _vectors(self, words: Sequence[str]) -> Floats:
        layers = self._encoder.layers([f"Thanks, {word}" for word in words]).reshape(len(words), -1)
        return np.column_stack([layers, np.ones(len(words), dtype=np.float32)])

    @cached_property
    def _direction(self) -> Floats:
        """Ridge regression, on the first signature that a model meets."""
        vectors, targets = self._vectors([*NAMES, *NOT_NAMES]), [1] * len(NAMES) + [-1] * len(NOT_NAMES)
        return np.asarray(
            np.linalg.solve(vectors @ vectors.T + 0.1 * np.eye(len(targets)), targets) @ vectors
        )
