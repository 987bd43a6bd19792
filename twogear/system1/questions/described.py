"""Answering a question that nobody has trained, from its own words. Nothing here is calibrated."""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoder, Floats
from twogear.system1.heads.calibration import Doubles
from twogear.system1.questions.entailment import Entailment
from twogear.system1.questions.forms import ChoiceQuestion, TextQuestion, YesNoQuestion, asked_by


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


# These were chosen on validation rows, with the default encoder.
_TEMPERATURE = 0.05
_EVEN_ODDS_COSINE = 0.3
_ENTAILMENT_WEIGHT = 0.5
_SHORTLIST = 6
"""The entailment model takes a pass for each option, so it sees only the nearest."""

_KEPT_VECTORS = 10_000
_INVERTED = re.compile(
    r"(is|are|was|were|does|do|did|has|have|can|could|will|would|should) "
    r"((?:the|this|that) (?:message|text|request|ticket|email|user|customer)|the \w+|this|that|it|there|they) (.*)\?",
    re.I | re.S,
)


class Describer:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._vectors: OrderedDict[bytes, Floats] = OrderedDict()
        self._lock = threading.Lock()

    def probabilities(
        self,
        question: TextQuestion,
        state: Passages,
        entailment: Entailment | None = None,
        *,
        owner: str = "",
    ) -> list[float]:
        """Each `owner` has remembered vectors of its own, so that timing shows nothing of another's questions."""
        wordings = _wordings(question)
        given = [index for index, wording in enumerate(wordings) if wording]
        cosines = (
            self._encode(state.encoder, [wordings[index] for index in given], owner) @ state.layers[:, 0].T
        )
        # An option is judged by the passage that is nearest to it.
        scores = (cosines.max(axis=1).astype(np.float64) - _EVEN_ODDS_COSINE) / _TEMPERATURE
        if entailment:
            short = np.argsort(-scores, kind="stable")[:_SHORTLIST]
            pairs = [
                (state.texts[cosines[each].argmax()], _statement(wordings[given[each]])) for each in short
            ]
            evidence = _ENTAILMENT_WEIGHT * entailment.log_odds(pairs)
            added = np.full(len(scores), evidence.min())  # An option that it has not seen overtakes none.
            added[short] = evidence
            scores += added
        # A yes or no with no words of its own stands at even odds.
        logits: Doubles = np.zeros(len(wordings))
        logits[given] = scores
        weights = np.exp(logits - logits.max())
        return [float(weight) for weight in weights / weights.sum()]

    def _encode(self, encoder: Encoder, texts: Sequence[str], owner: str) -> Floats:
        keys = [hashlib.sha256(ascii((owner, encoder.identity, text)).encode()).digest() for text in texts]
        with self._lock:
            found = {key: self._vectors[key] for key in keys if key in self._vectors}
        if new := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
            found |= {key: row.copy() for key, row in zip(new, encoder.encode([*new.values()]), strict=True)}
        with self._lock:
            for key, vector in found.items():
                self._vectors[key] = vector
                self._vectors.move_to_end(key)
            while len(self._vectors) > _KEPT_VECTORS:
                self._vectors.popitem(last=False)
        return np.array([found[key] for key in keys])


def _wordings(question: TextQuestion) -> list[str]:
    """What each option is compared with. Only one side of a yes or no may be empty."""
    options = question.options
    if isinstance(question, YesNoQuestion):
        return [options["false"], options["true"] or asked_by(question)]
    if isinstance(question, ChoiceQuestion):
        return [_named(name, description) for name, description in options.items()]
    return [description or level for level, description in options.items()]


def _named(name: str, description: str) -> str:
    words = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).split())
    if description and (len(words) < 3 or words.casefold() in description.casefold()):
        return description
    return f"{words}: {description}" if description else words or "none"


def _statement(wording: str) -> str:
    """An entailment model knows statements: not questions, and not bare labels."""
    if found := _INVERTED.fullmatch(wording):
        verb, subject, rest = found.groups()
        return f"{subject.capitalize()} {verb.lower()} {rest}."
    return wording if wording.endswith((".", "?", "!")) else f"This is about {wording}."
