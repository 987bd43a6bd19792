"""How well a router does on labelled rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from twogear.schemas.system1 import Candidate
from twogear.system1.compiler import state_of
from twogear.system1.data.examples import Example
from twogear.system1.heads.threshold import Certificate
from twogear.system1.router import Query, Router
from twogear.system1.train import is_right

_BATCH = 64
_BINS = 10
_CONFUSIONS = 10


@dataclass(frozen=True)
class Outcome:
    label: str | None
    best: str | None
    """The first candidate, whether or not it was taken."""
    confidence: float
    routed: str | None
    reason: str
    wrong_call: bool = False
    """Whether it was routed with another tool or other arguments than the label's."""

    @property
    def right(self) -> bool:
        return self.label is not None and self.best == self.label


@dataclass(frozen=True)
class Bin:
    confidence: float
    accuracy: float
    rows: int


def outcomes_of(router: Router, examples: Iterable[Example]) -> list[Outcome]:
    outcomes, rows = [], iter(examples)
    while batch := list(islice(rows, _BATCH)):
        decisions = router.decide_many([Query(state_of(row)) for row in batch])
        for row, decision in zip(batch, decisions, strict=True):
            output, call = decision.output, decision.prediction if decision.assurance else None
            best = output.candidates[0] if output.candidates else Candidate(tool="", probability=0)
            wrong = (
                call and is_right(call.tool, call.args, call.inferred, row, router.tools[call.tool]) is False
            )
            ranked = best.tool or None, best.probability
            outcomes.append(Outcome(row.tool, *ranked, output.tool, output.reason_code, bool(wrong)))
    return outcomes


def figures_of_certificate(certificate: Certificate | None) -> dict[str, Any]:
    if certificate is None:
        return {"certified": False, "threshold": None, "routed": 0, "wrong": 0}
    counts = {"routed": certificate.calls, "wrong": certificate.wrong}
    return {"certified": True, "threshold": certificate.threshold, **counts}


def reliability(outcomes: list[Outcome]) -> list[Bin]:
    """Of the rows that have a tool, in equal ranges of confidence. Empty ranges are left out."""
    bins: dict[int, list[tuple[float, bool]]] = {}
    for each in outcomes:
        if each.label is not None:
            bins.setdefault(min(int(each.confidence * _BINS), _BINS - 1), []).append(
                (each.confidence, each.right)
            )
    means = [(np.mean(rows, axis=0), len(rows)) for _, rows in sorted(bins.items())]
    return [Bin(float(confidence), float(accuracy), rows) for (confidence, accuracy), rows in means]


def coverage_curve(outcomes: list[Outcome]) -> list[tuple[float, float]]:
    """Coverage and error at every threshold, if confidence alone decided."""
    ranked = sorted(outcomes, key=lambda each: -each.confidence)
    wrong = np.cumsum([not each.right for each in ranked]).tolist()
    return [
        (taken / len(ranked), wrong[taken - 1] / taken)
        for taken in range(1, len(ranked) + 1)
        if taken == len(ranked) or ranked[taken].confidence < ranked[taken - 1].confidence
    ]


def figures_of(outcomes: list[Outcome]) -> dict[str, Any]:
    """Shares from 0 to 1, or None where there is no row to take one of."""
    in_scope = [each for each in outcomes if each.label is not None]
    routed = [each for each in outcomes if each.routed is not None]
    gaps = sum(abs(each.confidence - each.accuracy) * each.rows for each in reliability(outcomes))
    confusions = Counter((each.label, each.best) for each in in_scope if not each.right and each.best)
    confusions.update((None, each.routed) for each in routed if each.label is None)  # type: ignore[misc]
    out_of_scope = len(outcomes) - len(in_scope)
    return {
        "rows": len(outcomes),
        "out_of_scope_rows": out_of_scope,
        "accuracy": _share(sum(each.right for each in in_scope), len(in_scope)),
        "ece": _share(gaps, len(in_scope)),
        "brier": _share(sum((each.confidence - each.right) ** 2 for each in in_scope), len(in_scope)),
        "coverage": _share(len(routed), len(outcomes)),
        "error": _share(sum(each.wrong_call for each in routed), len(routed)),
        "out_of_scope_routed": _share(sum(each.label is None for each in routed), out_of_scope),
        "not_routed": dict(Counter(each.reason for each in outcomes if each.routed is None).most_common()),
        "confused": [
            {"tool": label, "taken_for": best, "rows": rows}
            for (label, best), rows in confusions.most_common(_CONFUSIONS)
        ],
    }


def _share(part: float, whole: int) -> float | None:
    return round(part / whole, 6) if whole else None
