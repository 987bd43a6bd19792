"""A head for one named question, fitted on labelled texts."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from twogear.engine.canonical import version_of
from twogear.engine.errors import ConfigError
from twogear.system1.data.examples import Example
from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoder, Floats, Progress, silently
from twogear.system1.heads.calibration import Doubles
from twogear.system1.heads.regression import Labels
from twogear.system1.heads.threshold import Certificate, Trial, certify
from twogear.system1.heads.tools import Head
from twogear.system1.questions.described import Passages
from twogear.system1.questions.forms import TaggedQuestion, TextQuestion, asked_by
from twogear.system1.tensors import pack, unpack
from twogear.system1.train import Row, folds_of

ROWS_TO_CALIBRATE = 30
QUESTION: TypeAdapter[TextQuestion] = TypeAdapter(TaggedQuestion)

_RECIPE = 3
"""Raise this whenever the same rows would give another head."""
_SHARPNESSES = np.geomspace(0.02, 8, 120)

Labelled = tuple[str, str]
"""A text, and the name of its option."""


@dataclass(frozen=True)
class QuestionHead:
    question: TextQuestion
    version: str
    head: Head
    """Its classes are the options by name, then one that has no rows."""
    sharpness: float
    """The inverse of a temperature."""
    held_out: int
    max_error: float
    certificate: Certificate | None = None
    """Only a calibration file gives one."""

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        question: TextQuestion,
        examples: Sequence[Labelled],
        calibration: Sequence[Labelled] = (),
        max_error: float = 0.05,
        progress: Progress = silently,
    ) -> Self:
        if not 0 < max_error < 1:
            raise ConfigError(f"The max error {max_error} is not between 0 and 1. Write 5% as 0.05.")
        names = sorted(question.options)
        rows = _rows(examples, names)
        for label, name in enumerate(names):
            if len({row.words for row in rows if row.label == label}) < 2:
                raise ConfigError(
                    f"The option {name!r} has fewer than two different examples. Add some: ten is a good start."
                )
        layers, labels = _encoded(encoder, rows, progress)
        head = Head.fit(layers, labels, len(names) + 1)
        seen = {row.words for row in rows}
        unseen = [row for row in _rows(calibration, names) if row.words not in seen]
        if calibration and not unseen:
            raise ConfigError(
                "Every calibration row is also an example. Give other rows, or leave the calibration file out."
            )
        scores = np.empty((len(rows), len(names)))
        for fold in progress("Cross-validating", list(folds_of(rows))):
            others = np.delete(layers, fold, axis=0), np.delete(labels, fold)
            scores[fold] = _scores(Head.fit(*others, len(names) + 1), layers[fold])
        sharpness, certificate = _best_sharpness(scores, labels), None
        if unseen:
            layers, truth = _encoded(encoder, unseen, progress)
            shares = np.exp(_log_shares(_scores(head, layers), sharpness))
            outcomes = zip(
                shares.max(axis=1).tolist(), (shares.argmax(axis=1) == truth).tolist(), strict=True
            )
            certificate = certify([Trial("", *outcome) for outcome in outcomes], max_error, "calibration")
        inputs = [question.model_dump(), sorted(examples), sorted(calibration), max_error]
        version = version_of([_RECIPE, encoder.identity, inputs])
        return cls(question, version, head, sharpness, len(labels), max_error, certificate)

    @property
    def calibrated(self) -> bool:
        return self.held_out >= ROWS_TO_CALIBRATE

    def probabilities(self, state: Passages) -> dict[str, float]:
        (shares,) = np.exp(_log_shares(_scores(self.head, state.whole[None]), self.sharpness))
        return dict(zip(sorted(self.question.options), shares.tolist(), strict=True))

    def difference_from(self, asked: TextQuestion) -> str | None:
        """How this is not the question that the head learned. Words that either one leaves out do not count."""
        own, other = self.question.options, asked.options
        if asked.type != self.question.type:
            return f"it was trained as a `{self.question.type}` question"
        if own.keys() != other.keys():
            return f"it was trained for the options {', '.join(own)}"
        for name, description in own.items():
            if _differ(description, other[name]):
                return f"it was trained with the option {name} described as {description!r}"
        if _differ(instructions := asked_by(self.question), asked_by(asked)):
            return f"it was trained with the instructions {instructions!r}"
        return None

    def explain(self) -> str:
        if not self.calibrated:
            return f"Its answers are marked uncalibrated: that takes {ROWS_TO_CALIBRATE} held-out rows."
        said = f"Its probabilities are calibrated on {self.held_out} held-out examples."
        if self.certificate:
            return f"{said} It {self.certificate.explain(self.max_error)}"
        return f"{said} No error bound is shown: that takes enough rows of real traffic, as --calibration."

    def to_bytes(self) -> bytes:
        facts = {part.name: getattr(self, part.name) for part in fields(self) if part.name != "head"}
        facts |= {
            "question": self.question.model_dump(),
            "certificate": self.certificate and asdict(self.certificate),
        }
        arrays = {part.name: getattr(self.head, part.name) for part in fields(self.head)}
        return pack(arrays, {"facts": json.dumps(facts)})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises ValueError, KeyError or TypeError if the data is damaged."""
        arrays, metadata = unpack(data)
        facts: dict[str, Any] = json.loads(metadata["facts"])
        facts.pop("bound", None)  # Release 0.1 measured one on the examples.
        facts["question"] = QUESTION.validate_python(facts["question"])
        facts["certificate"] = (
            Certificate.from_facts(facts["certificate"]) if facts.get("certificate") else None
        )
        return cls(head=Head(**arrays), **facts)


def _rows(labelled: Sequence[Labelled], names: list[str]) -> list[Row]:
    """In one order, whichever order they came in. A copy of a row is no further evidence."""
    distinct = {(names.index(name), encoder_text(text)): text for text, name in sorted(labelled)}
    return [Row(label, masked, Example(text, None)) for (label, masked), text in sorted(distinct.items())]


def _encoded(encoder: Encoder, rows: list[Row], progress: Progress) -> tuple[Floats, Labels]:
    layers = [Passages(encoder, row.example.text).whole for row in progress("Encoding", rows)]
    return np.array(layers), np.array([row.label for row in rows], dtype=np.intp)


def _scores(head: Head, layers: Floats) -> Doubles:
    return np.log(head.choose(layers).probabilities[:, :-1].astype(np.float64) + 1e-30)


def _log_shares(scores: Doubles, sharpness: float) -> Doubles:
    return np.asarray(sharpness * scores - np.logaddexp.reduce(sharpness * scores, axis=1, keepdims=True))


def _best_sharpness(scores: Doubles, labels: Labels) -> float:
    """Temperature scaling. The targets allow for one unseen mistake, or rows with none would ask for certainty."""
    doubt = 1 / (len(labels) + 2)
    targets = np.full(scores.shape, doubt / (scores.shape[1] - 1))
    targets[np.arange(len(labels)), labels] = 1 - doubt
    return float(max(_SHARPNESSES, key=lambda sharpness: (targets * _log_shares(scores, sharpness)).sum()))


def _differ(own: str, other: str) -> bool:
    return bool(own and other) and own.casefold().split() != other.casefold().split()
