"""A text as the span tagger sees it: tokens, and hashed features of each."""

import re
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from twogear.engine.values.words import Span, overlaps
from twogear.system1.crf import Features
from twogear.system1.masking import sensitive_spans

_TOKEN = re.compile(r"\w+(?:(?:[-./:@+'’]|(?<=\d),(?=\d))\w+)*|\S")


@dataclass(frozen=True)
class Spelling:
    spans: list[Span]
    features: Features

    @classmethod
    def of(cls, text: str) -> Self:
        spans = [match.span() for match in _TOKEN.finditer(text)]
        hidden = [(start, end) for start, end, _ in sensitive_spans(text)]
        shapes = [_shape(text[start:end]) for start, end in spans]
        # A short hash is easily reversed, so of a sensitive token or an id only the shape is kept.
        words = [
            shape
            if overlaps(span, hidden)
            else re.sub(r"\d{2,}", lambda d: "0" * len(d[0]), text[slice(*span)].casefold())
            for span, shape in zip(spans, shapes, strict=True)
        ]
        words, shapes = ["<"] * 3 + words + [">"] * 3, ["<"] * 3 + shapes + [">"] * 3
        rows = [_features(words[at : at + 7], shapes[at + 2 : at + 5]) for at in range(len(spans))]
        return cls(spans, np.array(rows, dtype=np.uint32))


def _shape(token: str) -> str:
    classes = ("9" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in token)
    return re.sub(r"(.)\1+", r"\1", "".join(classes))


def _features(words: list[str], shapes: list[str]) -> list[int]:
    """Takes the seven words and the three shapes around a token."""
    word = words[3]
    parts = [
        "",
        *words,
        *(" ".join(words[at : at + 2]) for at in range(1, 5)),
        *shapes,
        " ".join(shapes),
        " ".join(shapes[:2]),
        " ".join(shapes[1:]),
        f"{words[2]} {shapes[1]}",
        f"{shapes[1]} {words[4]}",
        f"{word} {shapes[1]}",
        f"{words[2]} {words[4]}",
        word[:3],
        word[:5],
        word[-2:],
        word[-3:],
    ]
    return [zlib.crc32(part.encode(errors="replace"), place) for place, part in enumerate(parts)]
