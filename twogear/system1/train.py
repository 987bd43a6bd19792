"""Fitting a model: the head on all examples, its calibration and bound on rows that it had not seen."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Tool
from twogear.system1 import wording
from twogear.system1.compiler import compile_example, example_text, is_follow_up
from twogear.system1.data.examples import Example
from twogear.system1.data.negatives import BACKGROUND
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import Encoder, Floats, Progress, silently
from twogear.system1.heads.calibration import Calibration, Doubles, Flags
from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.regression import Labels
from twogear.system1.heads.threshold import Bound, Traffic, choose_bound, choose_bound_for
from twogear.system1.heads.tools import EVIDENCE, Choices, Head

_NEAR_AN_EXAMPLE = 0.5
_NEAR_A_LONE_DESCRIPTION = 0.3


@dataclass(frozen=True)
class Row:
    label: int
    """A tool's place in order of name. The last class is "none"."""
    text: str
    example: Example

    @property
    def words(self) -> str:
        """The same for rows that differ only in their values, letter case or punctuation."""
        return " ".join(re.findall(r"\w+", self.text.casefold()))


def first_steps(tools: Sequence[Tool], examples: Sequence[Example]) -> list[Row]:
    """In one order, whichever order the examples came in. A copy of a row is no further evidence."""
    classes = {name: label for label, name in enumerate([*sorted(tool.name for tool in tools), None])}
    distinct: dict[tuple[int, str], Row] = {}
    for example in sorted(examples, key=lambda example: example.text):
        if not is_follow_up(example):
            row = Row(classes[example.tool], example_text(example), example)
            distinct.setdefault((row.label, " ".join(compile_example(example).words.casefold().split())), row)
    return [distinct[key] for key in sorted(distinct)]


def describe(tool: Tool) -> str:
    name = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", tool.name).split())
    # Later paragraphs of a docstring are about parameters, not about what a user would ask.
    summary = " ".join(tool.descriptor.description.strip().partition("\n\n")[0].split())
    return summary if name.casefold() in summary.casefold() else f"{name}. {summary}".strip()


def fit_model(encoder: Encoder, lessons: TrainingSet, progress: Progress = silently) -> ToolClassifier:
    tools = sorted(lessons.tools, key=lambda tool: tool.name)
    rows, classes = first_steps(tools, lessons.examples), len(tools) + 1
    layers, labels = _training_set(encoder, tools, rows)
    (head,) = (Head.fit(layers, labels, classes) for _ in progress("Fitting", [None]))
    scored = score_held_out(encoder, lessons, head, progress, (layers, labels))
    calibration, bound = _certify(tools, scored, lessons)
    tested = {row.label for held_out, _ in scored for row in held_out}
    measured = [tool.name for label, tool in enumerate(tools) if label in tested]
    names, risks = [tool.name for tool in tools], [str(tool.rules.risk) for tool in tools]
    return ToolClassifier(names, risks, measured, head, calibration, bound)


def score_held_out(
    encoder: Encoder,
    lessons: TrainingSet,
    head: Head,
    progress: Progress = silently,
    training_set: tuple[Floats, Labels] | None = None,
) -> list[tuple[list[Row], Choices]]:
    """The rows that the bound rests on, each scored by a head that has not seen it."""
    tools = sorted(lessons.tools, key=lambda tool: tool.name)
    if not tools:
        return []
    rows = first_steps(tools, lessons.examples)
    if lessons.calibration:
        held_out = _unseen(first_steps(tools, lessons.calibration), rows)
        return [(held_out, head.choose(encoder.layers([row.text for row in held_out])))]
    layers, labels = training_set or _training_set(encoder, tools, rows)
    scored = []
    for fold in progress("Cross-validating", list(folds_of(rows))):
        partial = Head.fit(np.delete(layers, fold, axis=0), np.delete(labels, fold), len(tools) + 1)
        scored.append(([rows[index] for index in fold], partial.choose(layers[fold])))
    return scored


def _training_set(encoder: Encoder, tools: list[Tool], rows: list[Row]) -> tuple[Floats, Labels]:
    """The rows, then each tool's description, then text that no tool fits."""
    none = len(tools)
    layers = encoder.layers([row.text for row in rows] + [describe(tool) for tool in tools])
    labels = np.array([row.label for row in rows] + list(range(none)), dtype=np.intp)
    # An agent may well have a tool for the weather or for jokes.
    background = encoder.layers(BACKGROUND)
    own = labels < none
    limits = np.where(np.bincount(labels)[labels[own]] > 1, _NEAR_AN_EXAMPLE, _NEAR_A_LONE_DESCRIPTION)
    background = background[(background[:, 0] @ layers[own, 0].T < limits).all(axis=1)]
    return np.vstack([layers, background]), np.append(labels, np.full(len(background), none, dtype=np.intp))


def _unseen(calibration: list[Row], examples: list[Row]) -> list[Row]:
    seen = {row.words for row in examples}
    if unseen := [row for row in calibration if row.words not in seen]:
        return unseen
    raise ConfigError(
        "Every calibration row is also an example or a follow-up step, so none can show the error on new "
        "requests. Give other rows, or leave the calibration file out."
    )


def folds_of(rows: list[Row]) -> Iterator[NDArray[np.intp]]:
    """Deal each class's rows out in turn. Rows that differ only in their values stay together."""
    # More folds leave each head closer to the final one, which matters when rows are few.
    count = 10 if len(rows) <= 2500 else 4
    keys = [(row.label, row.words) for row in rows]
    fold_of: dict[str, int] = {}
    for _, words in sorted(keys, key=lambda key: (key[0], hashlib.sha256(key[1].encode()).digest())):
        fold_of.setdefault(words, len(fold_of) % count)
    folds = np.array([fold_of[words] for _, words in keys])
    for fold in np.unique(folds):
        yield np.flatnonzero(folds == fold)


def _certify(
    tools: list[Tool], scored: list[tuple[list[Row], Choices]], lessons: TrainingSet
) -> tuple[Calibration, Bound]:
    rows = [row for held_out, _ in scored for row in held_out]
    chosen = [label for _, choices in scored for label in choices.label.tolist()]
    evidence = np.vstack([np.empty((0, EVIDENCE), np.float32), *(choices.evidence for _, choices in scored)])
    fits = np.array([each for _, choices in scored for each in choices.fits], dtype=bool)
    pairs = list(zip(rows, chosen, strict=True))
    right = np.array([row.label == label for row, label in pairs], dtype=bool)
    in_scope = np.array([row.label < len(tools) for row in rows], dtype=bool)
    risks = np.array([tools[label].rules.risk for label in chosen], dtype=str)
    # A row that escalates whatever its confidence is neither a right route nor a wrong one.
    open_to_route = np.array([not held_back(row.example, tools[label]) for row, label in pairs], dtype=bool)

    share, emphasis = lessons.out_of_scope, np.ones(len(rows))
    if share and in_scope.any() and not in_scope.all():
        emphasis = np.where(in_scope, (1 - share) / in_scope.mean(), share / (1 - in_scope.mean()))
    used = open_to_route
    calibration = Calibration.fit(evidence[used], right[used], risks[used].tolist(), emphasis[used])
    confidence = calibration.confidence(evidence, risks.tolist())
    return calibration, bound_for(lessons, confidence, right, in_scope, open_to_route & fits)


def bound_for(
    lessons: TrainingSet, confidence: Doubles, right: Flags, in_scope: Flags, routable: Flags
) -> Bound:
    """Takes every held-out row. Those that are `routable` would be routed if the confidence allowed it."""
    share = lessons.out_of_scope
    used = routable & (in_scope | (share != 0))
    if not share:
        return choose_bound(confidence[used], right[used], lessons.max_error)
    traffic = Traffic(share, int(in_scope.sum()), int((~in_scope).sum()))
    return choose_bound_for(traffic, confidence[used], right[used], in_scope[used], lessons.max_error)


def held_back(example: Example, tool: Tool) -> bool:
    if tool.rules.effect == "read":
        return False
    words = wording.without_values(compile_example(example).words, (example.args or {}).values())
    return not wording.is_plain_request(words)
