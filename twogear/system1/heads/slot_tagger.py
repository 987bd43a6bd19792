"""Learning from labelled `args` which words of a request are which argument."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twogear.engine.arguments.dates import today_of
from twogear.engine.arguments.forms import Unfit
from twogear.engine.arguments.mentions import mentions_in
from twogear.engine.arguments.parameters import Parameter, parameter_of
from twogear.engine.arguments.words import Span, overlaps
from twogear.engine.spec.catalog import Tool
from twogear.system1.compiler import MAX_CHARACTERS, compile_example
from twogear.system1.data.examples import Example
from twogear.system1.data.masking import sensitive_spans
from twogear.system1.heads.crf import Chain, Features, Tags

_TOKEN = re.compile(r"\w+(?:(?:[-./:@+'’]|(?<=\d),(?=\d))\w+)*|\S")


@dataclass(frozen=True)
class TokenFeatures:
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


Found = dict[str, list[Span]]


@dataclass(frozen=True)
class _Row:
    tokens: TokenFeatures
    found: Found
    lost: set[str]
    """The labelled parameters whose value is not in the text."""


@dataclass(frozen=True)
class SlotTagger:
    parameters: dict[str, list[str]]
    """For each tool, the parameters that are tagged."""
    chains: dict[str, Chain]

    @classmethod
    def fit(cls, tools: Sequence[Tool], examples: Sequence[Example]) -> Self:
        parameters, chains = {}, {}
        labelled: dict[str | None, list[Example]] = {}
        for example in examples:
            if example.args is not None:
                labelled.setdefault(example.tool, []).append(example)
        for tool in sorted(tools, key=lambda tool: tool.name):
            rows = (
                _rows(tool, labelled[tool.name]) if any(e.args for e in labelled.get(tool.name, ())) else []
            )
            # A value that is seldom in the text comes from somewhere else.
            names = sorted({name for row in rows for name in row.found})
            names = [n for n in names if sum(n in r.found for r in rows) >= sum(n in r.lost for r in rows)]
            if names and (chain := _fit(rows, names)):
                parameters[tool.name], chains[tool.name] = names, chain
        return cls(parameters, chains)

    def find(self, tool: str, text: str) -> tuple[Found, float]:
        """Where the text gives each tagged parameter, and the probability that all of that is right."""
        if tool not in self.chains or not text.strip():
            return {}, 1.0
        return _find(self.chains[tool], self.parameters[tool], TokenFeatures.of(text))

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        chains = enumerate(self.chains[tool] for tool in sorted(self.chains))
        arrays = {f"{index}.{key}": array for index, chain in chains for key, array in vars(chain).items()}
        return {"parameters": self.parameters}, arrays

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        chains = {
            tool: Chain(*(arrays[f"{index}.{key}"] for key in ("keys", "weights", "moves")))
            for index, tool in enumerate(sorted(facts["parameters"]))
        }
        return cls(facts["parameters"], chains)


def _rows(tool: Tool, examples: Sequence[Example]) -> list[_Row]:
    labelled = {compile_example(example).words: example for example in sorted(examples, key=repr)}
    rows = []
    for text in sorted(labelled, key=lambda text: hashlib.sha256(text.encode(errors="replace")).digest()):
        if text.strip() and len(text) <= MAX_CHARACTERS:
            tokens = TokenFeatures.of(text)
            rows.append(_Row(tokens, *_align(tool, labelled[text], text, tokens)))
    return rows


def _align(tool: Tool, example: Example, text: str, tokens: TokenFeatures) -> tuple[Found, set[str]]:
    values = [
        (name, part)
        for name, value in (example.args or {}).items()
        if not _is_declared(tool, name)
        for part in (value if isinstance(value, list) else [value])
        if type(part) in (str, int, float)
    ]
    starts, ends = {start for start, _ in tokens.spans}, {end for _, end in tokens.spans}
    found: Found = {}
    lost, taken = set(), list[Span]()
    # Long values first: "Show" may be part of a title, and also the kind of work.
    for name, value in sorted(values, key=lambda item: (-len(str(item[1])), item[0])):
        places = _places(parameter_of(name, tool.descriptor.input_schema), value, text, example)
        span = next((s for s in places if s[0] in starts and s[1] in ends and not overlaps(s, taken)), None)
        if span:
            taken.append(span)
            found[name] = sorted([*found.get(name, []), span])
        else:
            lost.add(name)
    return found, lost


def _is_declared(tool: Tool, name: str) -> bool:
    """A value that the agent file or the schema spells out is not inferred, and so needs no certificate."""
    parameter = parameter_of(name, tool.descriptor.input_schema)
    return bool(name in tool.rules.args or parameter.options or parameter.pattern)


def _places(parameter: Parameter, value: Any, text: str, example: Example) -> Iterator[Span]:
    if literal := re.escape(str(value).strip()):
        yield from (match.span() for match in re.finditer(literal, text))
        yield from (match.span() for match in re.finditer(literal.replace("_", "[_ -]"), text, re.I))
    today = today_of(example.state.context) if example.state else None
    for mention in mentions_in(text) if parameter.is_typed else ():
        with suppress(Unfit):
            if parameter.could_take(mention) and parameter.value_of(mention, today) in (value, [value]):
                yield mention.span


def _tags(row: _Row, names: list[str]) -> Tags:
    tags = np.zeros(len(row.tokens.spans), dtype=np.intp)
    for kind, name in enumerate(names):
        for span in row.found.get(name, ()):
            inside = [at for at, token in enumerate(row.tokens.spans) if overlaps(token, [span])]
            tags[inside], tags[inside[0]] = 2 * kind + 2, 2 * kind + 1
    return tags


def _fit(rows: list[_Row], names: list[str]) -> Chain | None:
    rows = [row for row in rows if row.lost.isdisjoint(names)]
    tags = [_tags(row, names) for row in rows]
    return Chain.fit([row.tokens.features for row in rows], tags, len(names)) if rows else None


def _find(chain: Chain, names: list[str], tokens: TokenFeatures) -> tuple[Found, float]:
    tags, confidence = chain.tag(tokens.features)
    found: Found = {name: [] for name in names}
    for tag, (start, end) in zip(tags, tokens.spans, strict=True):
        if tag:
            spans = found[names[(tag - 1) // 2]]
            spans.append((start if tag % 2 or not spans else spans.pop()[0], end))
    return found, confidence
