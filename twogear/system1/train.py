"""Fitting the tool head on the examples, and testing whole calls on the calibration rows."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Prediction
from twogear.system1.compiler import compile_example
from twogear.system1.data.examples import Example
from twogear.system1.data.negatives import BACKGROUND
from twogear.system1.data.training_set import TrainingSet, same_arguments
from twogear.system1.encoder.model import Encoder, Floats, Progress, silently
from twogear.system1.heads.calibration import Calibration
from twogear.system1.heads.classifier import ToolClassifier
from twogear.system1.heads.regression import Labels
from twogear.system1.heads.threshold import Certificate, Traffic, Trial, calls_needed, certify
from twogear.system1.heads.tools import EVIDENCE, Head

_FOLDS = 5
_ENOUGH_HELD_OUT = 600
"""For the confidence's dozen weights. Further folds would cost a fit each."""
_NEAR_AN_EXAMPLE = 0.5
_NEAR_A_LONE_DESCRIPTION = 0.3
_WEIGHT_OF_NO_TOOL = 0.25
"""Of an average row's. Each request with no tool reaches the planner, and about a quarter of the others do."""


@dataclass(frozen=True)
class Row:
    label: int
    """A tool's place in order of name. The last class is "none"."""
    text: str
    example: Example

    @property
    def words(self) -> str:
        """The same for rows that differ only in their values, letter case or punctuation."""
        return _words(self.text)


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))


def first_steps(tools: Sequence[Tool], examples: Sequence[Example]) -> list[Row]:
    """In one order, whichever order the examples came in. A copy of a row is no further evidence."""
    classes = {name: label for label, name in enumerate([*sorted(tool.name for tool in tools), None])}
    distinct: dict[tuple[int, str], Row] = {}
    for example in sorted(examples, key=lambda example: example.text):
        if not (compiled := compile_example(example)).is_follow_up:
            row = Row(classes[example.tool], compiled.text, example)
            distinct.setdefault((row.label, " ".join(compiled.words.casefold().split())), row)
    return [distinct[key] for key in sorted(distinct)]


def describe(tool: Tool) -> str:
    name = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", tool.name).split())
    # Later paragraphs of a docstring are about parameters, not about what a user would ask.
    summary = " ".join(tool.descriptor.description.strip().partition("\n\n")[0].split())
    return summary if name.casefold() in summary.casefold() else f"{name}. {summary}".strip()


def fit_classifier(encoder: Encoder, data: TrainingSet, progress: Progress = silently) -> ToolClassifier:
    """The head is fitted on all the examples, and its confidence on each one's score by a head without it."""
    tools = sorted(data.tools, key=lambda tool: tool.name)
    rows, classes = first_steps(tools, data.examples), len(tools) + 1
    layers, labels = _training_set(encoder, tools, rows)
    # "None" may be many topics. Weighed as one tool, each would lose to whichever tool is most like it.
    unmatched = labels == len(tools)
    least = _WEIGHT_OF_NO_TOOL * unmatched[: len(rows)].sum() / max(unmatched.sum(), 1)
    (head,) = (Head.fit(layers, labels, classes, least) for _ in progress("Fitting", [None]))
    folds = list(folds_of(rows)) if tools else []
    folds = folds[: 1 + int(np.searchsorted(np.cumsum([*map(len, folds)]), _ENOUGH_HELD_OUT))]
    chosen, evidence = [np.empty(0, np.intp)], [np.empty((0, EVIDENCE), np.float32)]
    for fold in progress("Cross-validating", folds):
        others = np.delete(layers, fold, axis=0), np.delete(labels, fold)
        choices = Head.fit(*others, classes, least).choose(layers[fold])
        chosen, evidence = [*chosen, choices.label], [*evidence, choices.evidence]
    truth, guess = labels[np.concatenate([np.empty(0, np.intp), *folds])], np.concatenate(chosen)
    share, in_scope, emphasis = data.out_of_scope, truth < len(tools), np.ones(len(truth))
    if share and in_scope.any() and not in_scope.all():
        emphasis = np.where(in_scope, (1 - share) / in_scope.mean(), share / (1 - in_scope.mean()))
        emphasis *= (
            emphasis.sum() / (emphasis**2).sum()
        )  # Ten rows weighted up are still ten rows of evidence.
    risks = [str(tool.rules.risk) for tool in tools]
    calibration = Calibration.fit(np.vstack(evidence), truth == guess, [risks[at] for at in guess], emphasis)
    return ToolClassifier([tool.name for tool in tools], risks, head, calibration)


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


def folds_of(rows: list[Row]) -> Iterator[NDArray[np.intp]]:
    """Deal each class's rows out in turn. Rows that differ only in their values stay together."""
    keys = [(row.label, row.words) for row in rows]
    fold_of: dict[str, int] = {}
    for _, words in sorted(keys, key=lambda key: (key[0], hashlib.sha256(key[1].encode()).digest())):
        fold_of.setdefault(words, len(fold_of) % _FOLDS)
    folds = np.array([fold_of[words] for _, words in keys])
    for fold in np.unique(folds):
        yield np.flatnonzero(folds == fold)


def unseen_calibration(data: TrainingSet) -> list[Example]:
    """A row that is also an example says nothing of new requests, and a copy of a row is no further evidence."""

    def key(row: Example, *, exact: bool) -> tuple[str | None, ...]:
        compiled = compile_example(row)
        words = " ".join(compiled.words.casefold().split()) if exact else _words(compiled.text)
        return words, *(event.name for event in compiled.since)

    if not data.calibration:
        return []
    seen = {key(row, exact=False) for row in data.examples}
    unseen = (row for row in sorted(data.calibration, key=repr) if key(row, exact=False) not in seen)
    if distinct := {(key(row, exact=True), row.tool): row for row in unseen}:
        return list(distinct.values())
    raise ConfigError(
        "Every calibration row is also an example, so none can show the error on new requests. "
        "Give rows drawn at random from real traffic, or leave the calibration file out."
    )


def is_right(name: str, args: dict[str, Any], inferred: bool, label: Example, tool: Tool) -> bool | None:
    """Whether this whole call is the labelled one. None if the label has no `args` to check inferred ones by."""
    if name != label.tool:
        return False
    if label.args is None:
        return None if inferred else True
    # A label need not repeat what the agent file binds.
    compared = {key: value for key, value in args.items() if key in label.args or key not in tool.rules.args}
    return same_arguments(tool, compared, label.args)


def certify_calls(
    data: TrainingSet, rows: Sequence[Example], predictions: Sequence[Prediction | None]
) -> tuple[Certificate | None, int]:
    """The certificate that the calibration rows give, and else about how many more they need."""
    tools, share = {tool.name: tool for tool in data.tools}, data.out_of_scope
    trials = [
        Trial(
            call.tool,
            call.confidence,
            bool(is_right(call.tool, call.args, call.inferred, row, tools[call.tool])),
            call.inferred,
            call.follow_up,
            in_scope=row.tool is not None,
        )
        for row, call in zip(rows, predictions, strict=True)
        if call and (row.tool is not None or share != 0)
    ]
    without = sum(row.tool is None for row in rows)
    traffic = Traffic(share, len(rows) - without, without) if share else None
    certificate = certify(trials, data.max_error, "calibration", traffic=traffic)
    return certificate, 0 if certificate else calls_needed(trials, data.max_error)
