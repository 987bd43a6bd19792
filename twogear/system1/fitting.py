"""Fitting a model: the head on all rows, its calibration and bound on rows that it had not seen."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from twogear.engine.canonical import version_of
from twogear.engine.catalog import Tool
from twogear.engine.errors import ConfigError
from twogear.system1.background import BACKGROUND
from twogear.system1.bound import choose_bound
from twogear.system1.calibration import Calibration, scores_of
from twogear.system1.encoder import Encoder
from twogear.system1.examples import Example
from twogear.system1.head import Head
from twogear.system1.model import Model, names_a_tool
from twogear.system1.request import encoder_text

_RECIPE = 1
"""Raise this whenever the same inputs would give another model, or cached fits outlive the change."""
_MAX_BACKGROUND_SIMILARITY = 0.5


@dataclass(frozen=True)
class TrainingSet:
    """In one order, whichever order the tools and examples came in."""

    tools: list[str]
    descriptions: list[str]
    rows: list[tuple[int, str]]
    """Class and text. The last class is "none"."""

    @classmethod
    def of(cls, tools: Sequence[Tool], examples: Sequence[Example]) -> Self:
        tools = sorted(tools, key=lambda tool: tool.name)
        names = [tool.name for tool in tools]
        classes = {name: label for label, name in enumerate([*names, None])}
        distinct: dict[tuple[int, str], str] = {}
        for example in sorted(examples, key=lambda example: example.text):
            if example.tool not in classes:
                raise ConfigError(
                    f"An example names the tool {example.tool!r}, which the agent lacks. "
                    "Correct the name, or add the tool."
                )
            # A copy of a row is no further evidence.
            distinct.setdefault(
                (classes[example.tool], " ".join(example.text.casefold().split())), example.text
            )
        rows = sorted((label, encoder_text(text)) for (label, _), text in distinct.items())
        return cls(names, [_describe(tool) for tool in tools], rows)

    def version(self, encoder: Encoder, max_error: float) -> str:
        return version_of([_RECIPE, encoder.identity, max_error, self.tools, self.descriptions, self.rows])


def fit_model(encoder: Encoder, training: TrainingSet, max_error: float) -> Model:
    none = len(training.tools)
    vectors = encoder.encode([text for _, text in training.rows] + training.descriptions)
    labels = np.array([label for label, _ in training.rows] + list(range(none)), dtype=np.intp)

    # An agent may well have a tool for the weather or for jokes.
    background = encoder.encode(BACKGROUND)
    nearest = (background @ vectors[labels < none].T).max(axis=1, initial=0)
    background = background[nearest < _MAX_BACKGROUND_SIMILARITY]
    vectors = np.vstack([vectors, background])
    labels = np.concatenate([labels, np.full(len(background), none, dtype=np.intp)])

    scores, right = np.empty(0), np.empty(0, dtype=bool)
    for held_out in _folds(training.rows) if none else ():
        head = Head.fit(np.delete(vectors, held_out, axis=0), np.delete(labels, held_out), none + 1)
        choices = head.choose(vectors[held_out])
        routable = names_a_tool(choices, none)
        scores = np.append(scores, scores_of(choices)[routable])
        right = np.append(right, (choices.label == labels[held_out])[routable])

    calibration = Calibration.fit(scores, right)
    bound = choose_bound(calibration.confidence(scores), right, max_error)
    measured = [training.tools[label] for label in sorted({label for label, _ in training.rows} - {none})]
    return Model(training.tools, measured, Head.fit(vectors, labels, none + 1), calibration, bound)


def _folds(rows: list[tuple[int, str]]) -> Iterator[NDArray[np.intp]]:
    """Deal each class's rows out in turn. Rows that differ only in their values stay together."""
    # More folds leave each head closer to the final one, which matters when rows are few.
    count = 10 if len(rows) <= 2000 else 4
    keys = [(label, " ".join(re.findall(r"\w+", text.casefold()))) for label, text in rows]
    fold_of: dict[str, int] = {}
    for _, words in sorted(keys, key=lambda key: (key[0], hashlib.sha256(key[1].encode()).digest())):
        fold_of.setdefault(words, len(fold_of) % count)
    folds = np.array([fold_of[words] for _, words in keys])
    for fold in np.unique(folds):
        yield np.flatnonzero(folds == fold)


def _describe(tool: Tool) -> str:
    name = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", tool.name).split())
    # Later paragraphs of a docstring are about parameters, not about what a user would ask.
    summary = " ".join(tool.descriptor.description.strip().partition("\n\n")[0].split())
    return summary if name.casefold() in summary.casefold() else f"{name}. {summary}".strip()
