"""The step head: which tool follows, given the request and where the job stands.

It is kernel ridge regression. The kernel multiplies likeness of request and of situation, so the same words
can lead to one tool now and to another later, and leaving a conversation out has a closed form.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from twogear.engine.arguments.words import words_of
from twogear.engine.paths import flatten
from twogear.schemas.system1 import Event
from twogear.system1.compiler import Compiled, compile_example, example_text, is_follow_up
from twogear.system1.data.examples import Example
from twogear.system1.data.masking import mask
from twogear.system1.data.negatives import BACKGROUND
from twogear.system1.encoder.model import Encoder, Floats
from twogear.system1.heads.calibration import Doubles, regress, sigmoid
from twogear.system1.heads.classifier import Reading

StepFeatures = tuple[str, str, str, str]
"""The last event; the last two; the calls since the request; the last result's telling fields."""
Outcomes = dict[str, dict[str, list[str]]]
"""For each tool, the trusted fields that tell cases apart, and the values that the examples show."""

_TELLING = {"status", "state", "outcome"}


def features_of(compiled: Compiled, outcomes: Outcomes) -> StepFeatures:
    # A call with a result adds nothing to it, and a row need not list both.
    events = [e for e in (*compiled.before, *compiled.since) if e.type in ("tool_result", "user_message")]
    last = compiled.since[-1]
    earlier = [event for event in events if event is not last and event.type == "tool_result"]
    called = sorted({event.name or "" for event in compiled.since if event.type == "tool_result"})
    facts = _facts(last)
    telling = [f"{path}={facts.get(path)}" for path in outcomes.get(last.name or "", ())]
    return _name(last), " ".join(map(_name, earlier[-1:])), " ".join(called), " ".join(telling)


def outcomes_of(examples: Sequence[Compiled]) -> Outcomes:
    seen: dict[tuple[str, str], list[str]] = defaultdict(list)
    for compiled in examples:
        for path, value in _facts(compiled.since[-1]).items():
            seen[compiled.since[-1].name or "", path].append(value)
    outcomes: Outcomes = {}
    for (tool, path), values in sorted(seen.items()):
        distinct = sorted(set(values))
        named = _TELLING.intersection(words_of(path)[-1:]) or set(distinct) <= {"true", "false"}
        if named or 2 <= len(distinct) <= len(values) // 4:
            outcomes.setdefault(tool, {})[path] = distinct
    return outcomes


def has_known_outcome(compiled: Compiled, outcomes: Outcomes) -> bool:
    """Examples of delivered orders say nothing of a lost one."""
    facts, known = _facts(compiled.since[-1]), outcomes.get(compiled.since[-1].name or "", {})
    return all(facts.get(path) in values for path, values in known.items())


def _name(event: Event) -> str:
    return f"{event.type}:{event.name or ''}:{event.status or 'ok'}"


def _facts(event: Event) -> dict[str, str]:
    fields = flatten(event.trusted or {}, "result")
    return {path: str(value).casefold() for path, value in fields if _is_category(path, value)}


def _is_category(path: str, value: Any) -> bool:
    line = f"{path}: {value}"
    short_word = isinstance(value, str) and re.fullmatch(r"[^\W\d][^\d\n]{0,29}", value)
    return isinstance(value, bool) or bool(short_word and mask(line) == line)


_MAX_ROWS = 3000
_MAX_NEGATIVES = 200
_SHARPNESS = 2.0
_RIDGE = 0.1
_MIN_SIMILARITY = 0.35
_MAX_NEGATIVE_SIMILARITY = 0.7
# Weights of the margin, the similarity to the nearest example of that step, and a constant. A dozen
# examples with no mistake cannot show where mistakes begin, so an agent starts from these.
_PRIOR = np.array([5.0, 4.0, -4.5])
_PULL = np.full(3, 0.5)


@dataclass(frozen=True)
class _Row:
    situation: StepFeatures
    text: str
    label: int
    group: str
    """Rows of one conversation are held out together."""


@dataclass(frozen=True)
class StepHead:
    tools: list[str]
    """In the order of the classes. One more class says that no tool follows."""
    outcomes: Outcomes
    situations: list[StepFeatures]
    vectors: Floats
    labels: NDArray[np.intp]
    weights: Floats
    scale: Doubles

    @classmethod
    def fit(cls, encoder: Encoder, examples: Sequence[Example]) -> Self | None:
        """None without follow-up examples."""
        steps = [(example, compile_example(example)) for example in examples if is_follow_up(example)]
        if not steps:
            return None
        tools = sorted({example.tool for example, _ in steps if example.tool})
        outcomes = outcomes_of([compiled for _, compiled in steps])
        rows = _distinct(steps, tools, outcomes)
        texts = sorted({row.text for row in rows})
        encoded = dict(zip(texts, encoder.encode(texts), strict=True))
        vectors, situations = np.stack([encoded[row.text] for row in rows]), [row.situation for row in rows]
        others = {example_text(example) for example in examples if not is_follow_up(example)} - set(texts)
        negatives, where = _negatives(encoder, others, vectors, situations)
        vectors, situations = np.vstack([vectors, negatives]), situations + where
        labels = np.array([row.label for row in rows] + [len(tools)] * len(where), dtype=np.intp)

        kernel, similarity = _likeness(vectors, situations, vectors, situations)
        inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(labels)))
        targets = np.eye(len(tools) + 1)[labels]
        weights, scores = inverse @ targets, np.zeros((len(rows), len(tools) + 1))
        groups = np.array([row.group for row in rows])
        for group in np.unique(groups):
            held = np.flatnonzero(groups == group)
            scores[held] = targets[held] - np.linalg.solve(inverse[np.ix_(held, held)], weights[held])
            similarity[np.ix_(held, held)] = 0
        chosen, evidence = _choose(scores, similarity[: len(rows)], labels)
        right, near = chosen == labels[: len(rows)], evidence[:, 1] >= _MIN_SIMILARITY
        routed = near & (chosen < len(tools))
        scale = regress(evidence[routed], right[routed], np.ones(routed.sum()), _PRIOR, _PULL)
        return cls(tools, outcomes, situations, vectors, labels, weights.astype(np.float32), scale)

    def knows(self, compiled: Compiled) -> bool:
        """Whether any example ends with this event, and with such a result."""
        last = features_of(compiled, self.outcomes)[0]
        return any(last == known[0] for known in self.situations) and has_known_outcome(
            compiled, self.outcomes
        )

    def read(self, compiled: Compiled, vector: Floats) -> Reading:
        """With no tool, the confidence is that none follows."""
        situation = features_of(compiled, self.outcomes)
        kernel, similarity = _likeness(vector[None], [situation], self.vectors, self.situations)
        scores = kernel @ self.weights
        (label,), evidence = _choose(scores, similarity, self.labels)
        confidence = float(sigmoid(evidence @ self.scale)[0]) if evidence[0, 1] >= _MIN_SIMILARITY else 0.0
        shares = scores[0].clip(1e-9)
        rest = np.delete(shares, label).sum() or 1.0
        ranking = [
            (
                name,
                confidence if at == label else min(confidence, float((1 - confidence) * shares[at] / rest)),
            )
            for at, name in sorted(enumerate(self.tools), key=lambda item: -scores[0, item[0]])
        ]
        tool = self.tools[label] if label < len(self.tools) and confidence else None
        return Reading(tool, confidence, ranking, bool(evidence[0, 0] < shares[label] / 2), vector)

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        facts = {
            "tools": self.tools,
            "outcomes": self.outcomes,
            "situations": [list(s) for s in self.situations],
        }
        arrays = {key: getattr(self, key) for key in ("vectors", "labels", "weights", "scale")}
        return facts, arrays

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        situations = [tuple(situation) for situation in facts["situations"]]
        return cls(facts["tools"], facts["outcomes"], situations, **arrays)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _distinct(steps: list[tuple[Example, Compiled]], tools: list[str], outcomes: Outcomes) -> list[_Row]:
    """A copy of a row is no further evidence, even with other ids in it."""
    rows: dict[str, _Row] = {}
    for example, compiled in steps:
        label = tools.index(example.tool) if example.tool else len(tools)
        text, session = compiled.text, example.state.session_id if example.state else ""
        row = _Row(features_of(compiled, outcomes), text, label, session or text.casefold())
        key = repr((row.situation, text.casefold(), label))
        rows[key] = min(row, rows.get(key, row), key=repr)
    return [rows[key] for key in sorted(rows, key=_digest)[:_MAX_ROWS]]


def _negatives(
    encoder: Encoder, requests: set[str], vectors: Floats, situations: list[StepFeatures]
) -> tuple[Floats, list[StepFeatures]]:
    """Other requests, placed where every example leads on. Else any request would, once it got that far."""
    pool = encoder.encode([*sorted(requests, key=_digest)[:_MAX_NEGATIVES], *BACKGROUND])
    places = sorted(set(situations))
    found, where = [], []
    for place in places:
        own = vectors[[situation[0] == place[0] for situation in situations]]
        nearest = (pool @ own.T).max(axis=1)
        far = [at for at in np.argsort(-nearest, kind="stable") if nearest[at] < _MAX_NEGATIVE_SIMILARITY]
        far = far[: _MAX_NEGATIVES // len(places)]
        found += far
        where += [place] * len(far)
    return pool[found], where


def _likeness(
    vectors: Floats, situations: list[StepFeatures], known: Floats, known_situations: list[StepFeatures]
) -> tuple[Doubles, Doubles]:
    """The kernel, and the cosine to those rows that end with the same event."""
    cosines = (vectors @ known.T).astype(float)
    codes: dict[str, int] = {}
    left, right = (
        np.array([[codes.setdefault(part, len(codes)) for part in situation] for situation in side])
        for side in (situations, known_situations)
    )
    last, previous, called, facts = (left[:, None, at] == right[None, :, at] for at in range(4))
    place = 0.1 + last * (0.1 + facts * (0.4 + 0.2 * previous + 0.2 * called))
    return place * (0.15 + 0.85 * np.exp(_SHARPNESS * (cosines - 1))), cosines * (last & facts)


def _choose(
    scores: Doubles, similarity: Doubles, labels: NDArray[np.intp]
) -> tuple[NDArray[np.intp], Doubles]:
    chosen = scores.argmax(axis=1)
    best_two = np.sort(np.column_stack([scores, np.zeros(len(scores))]), axis=1)[:, -2:]
    nearest = similarity.max(axis=1, where=labels == chosen[:, None], initial=0)
    return chosen, np.column_stack([best_two[:, 1] - best_two[:, 0], nearest, np.ones(len(scores))])
