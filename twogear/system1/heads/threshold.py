"""The test behind a certificate: from which confidence up a model's calls keep within `max_error`.

Each threshold on a fixed grid gets an exact binomial test, in a fixed order (Learn then Test; Angelopoulos
et al., 2021). A test that passes hands its significance level on to the next, and one that fails loses it
(the fallback procedure; Wiens, 2003). So the chance that any threshold passes wrongly is at most the level.
Where the sequence starts depends on how many calls reach each threshold, and never on which are right.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np

from twogear.system1.heads.calibration import Doubles, Flags

ASSURANCE = 0.95
"""The level of the one-sided Clopper-Pearson bound."""
_SURE = 0.9

Against = Literal["calibration", "planner", "people", "planner_and_people"]
_AGAINST = {
    "calibration": "the calibration file",
    "planner": "the planner",
    "people": "people's labels",
    "planner_and_people": "the planner and people's labels",
}

_GRID = (0.999, 0.995, 0.99, 0.98, *(step / 100 for step in range(97, 49, -1)))
# A reweighted test needs thousands of rows, so the top is well filled, and it can spare little of its level.
_REWEIGHTED_STARTS = {0.99: 0.8, 0.95: 0.1, 0.9: 0.1}
_FIRST_START, _CALLS_AT_FIRST_START = 0.75, 7
_FEWEST_OF_A_KIND = 10


@dataclass(frozen=True)
class Trial:
    """A call that a certificate would let the model make, for a request that it was not trained on."""

    tool: str
    confidence: float
    right: bool
    """Whether the whole call was right: the tool and every argument."""
    inferred: bool = False
    """Whether an argument was inferred."""
    follow_up: bool = False
    in_scope: bool = True
    """False if no tool fits the request. Only a test with a `Traffic` reads it."""


@dataclass(frozen=True)
class Traffic:
    """The share of requests that no tool fits, where it is not the share among the sample's rows."""

    out_of_scope: float
    rows_with_tool: int
    rows_without: int
    """These two count every row, whether or not the model would make a call for it."""


@dataclass(frozen=True)
class Certificate:
    threshold: float
    """With 95% confidence, at most `max_error` of the calls at or above this confidence are wrong."""
    calls: int
    wrong: int
    against: Against
    """Whose choices the calls were compared with."""
    inferred: tuple[str, ...] = ()
    """The tools whose inferred arguments were among the evidence."""
    follow_ups: bool = False
    """Whether steps after a job's first were among it."""
    unproven: tuple[str, ...] = ()
    """Tools that are newer than part of the sample, and that the rest does not yet speak for."""

    def covers(
        self, tool: str, confidence: float, *, inferred: bool = False, follow_up: bool = False
    ) -> bool:
        return (
            confidence >= self.threshold
            and tool not in self.unproven
            and (not inferred or tool in self.inferred)
            and (not follow_up or self.follow_ups)
        )

    def explain(self, max_error: float) -> str:
        """A sentence that lacks its subject."""
        return (
            f"is certified against {_AGAINST[self.against]} from a confidence of {self.threshold:g}: "
            f"{self.wrong} of {self.calls} such calls differed, so with {ASSURANCE:.0%} confidence "
            f"at most {max_error * 100:g}% do."
        )

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        """Reads `asdict` of one, back from JSON."""
        return cls(**{**facts, **{key: tuple(facts.get(key, ())) for key in ("inferred", "unproven")}})


def certify(
    trials: Sequence[Trial],
    max_error: float,
    against: Against,
    level: float = 1 - ASSURANCE,
    *,
    traffic: Traffic | None = None,
) -> Certificate | None:
    """One test of a random sample. Whoever tests again as it grows must share `level` among the tests."""
    confidence = np.array([trial.confidence for trial in trials], dtype=float)
    right = np.array([trial.right for trial in trials], dtype=bool)
    reweighted = (traffic, np.array([trial.in_scope for trial in trials], dtype=bool)) if traffic else None
    if (threshold := lowest_threshold(confidence, right, max_error, level, reweighted)) is None:
        return None
    taken = [trial for trial in trials if trial.confidence >= threshold]
    # Calls of a kind that was rare, or often wrong, must not hide behind the many others.
    inferred = Counter(trial.tool for trial in taken if trial.inferred)
    tools = [
        tool
        for tool in sorted(inferred)
        if is_shown([trial for trial in taken if trial.inferred and trial.tool == tool], max_error)
    ]
    follow_ups = is_shown([trial for trial in taken if trial.follow_up], max_error)
    wrong = sum(not trial.right for trial in taken)
    return Certificate(threshold, len(taken), wrong, against, tuple(tools), follow_ups)


def is_shown(kind: Sequence[Trial], max_error: float) -> bool:
    wrong = sum(not trial.right for trial in kind)
    refuted = 1 - chance_of_at_most(wrong - 1, len(kind), max_error) < 1 - ASSURANCE
    return len(kind) >= _FEWEST_OF_A_KIND and not refuted


def lowest_threshold(
    confidence: Doubles,
    right: Flags,
    max_error: float,
    level: float = 1 - ASSURANCE,
    reweighted: tuple[Traffic, Flags] | None = None,
) -> float | None:
    """None if no threshold is shown to keep the bound. `reweighted` also says which rows have a tool."""
    lowest, share, reached = None, 0.0, 0
    traffic, in_scope = reweighted or (None, np.ones(len(right), dtype=bool))
    sides = map(np.sort, (confidence, confidence[~right], confidence[~in_scope]))
    counts = [(len(side) - np.searchsorted(side, _GRID)).tolist() for side in sides]
    starts = _REWEIGHTED_STARTS if traffic else _starts(counts[0], max_error, level)
    for threshold, count, errors, strays in zip(_GRID, *counts, strict=True):
        share += starts.get(threshold, 0.0)
        if not (share and _passes(errors, count, max_error, share * level, traffic, strays)):
            share = 0.0
        elif count > reached or threshold >= _SURE:  # It claims no low range in which it saw nothing.
            lowest, reached = threshold, count
    return lowest


def calls_needed(trials: Sequence[Trial], max_error: float, level: float = 1 - ASSURANCE) -> int:
    """About how many more calls, all confident and right, would lead to a certificate."""
    confidence, right = [trial.confidence for trial in trials], [trial.right for trial in trials]
    too_few, enough = -1, math.ceil(20 / max_error)
    while enough - too_few > 1:
        more = (too_few + enough) // 2
        grown = np.array(confidence + [1.0] * more), np.array(right + [True] * more, dtype=bool)
        too_few, enough = (
            (more, enough) if lowest_threshold(*grown, max_error, level) is None else (too_few, more)
        )
    return enough


def _starts(counts: Sequence[int], max_error: float, level: float) -> dict[float, float]:
    """Where tests begin, and with what share of the level. Takes the number of calls at each threshold.

    The first start has calls enough to bear a mistake or two. The second saves a sequence that fails early.
    """
    fewest = math.log(_FIRST_START * level) / math.log1p(-max_error) if max_error < 1 else 0
    first = max(fewest, min(_CALLS_AT_FIRST_START / max_error, counts[-1] / 2))
    starts: dict[float, float] = defaultdict(float)
    for calls, share in ((first, _FIRST_START), (max(first, 0.6 * counts[-1]), 1 - _FIRST_START)):
        reached = (threshold for threshold, count in zip(_GRID, counts, strict=True) if count >= calls)
        starts[next(reached, _GRID[-1])] += share
    return starts


def _passes(
    wrong: int, calls: int, max_error: float, level: float, traffic: Traffic | None = None, strays: int = 0
) -> bool:
    if traffic:
        return _passes_reweighted(traffic, wrong, calls, strays, max_error, level)
    return wrong < max_error * calls and chance_of_at_most(wrong, calls, max_error) <= level


def chance_of_at_most(events: int, trials: int, rate: float) -> float:
    """The binomial distribution's lower tail."""
    if events < 0 or events >= trials or rate >= 1:
        return float(events >= trials)
    before = np.arange(events)
    ratios = np.log((trials - before) / (before + 1) * (rate / (1 - rate)))
    return float(np.exp(trials * math.log1p(-rate) + np.concatenate([[0], np.cumsum(ratios)])).sum())


def error_at_most(wrong: int, calls: int) -> float:
    """The one-sided Clopper-Pearson bound."""
    low, high = 0.0, 1.0
    for _ in range(20):
        rate = (low + high) / 2
        low, high = (rate, high) if chance_of_at_most(wrong, calls, rate) > 1 - ASSURANCE else (low, rate)
    return high


def _passes_reweighted(
    traffic: Traffic, wrong: int, calls: int, strays: int, max_error: float, level: float
) -> bool:
    """Whether wrong calls, less `max_error` times all calls, are below zero for each request.

    `strays` of the calls, all of them wrong, were for rows with no tool. The two samples' margins add in
    quadrature (the MOVER interval of Zou and Donner), so this test is approximate.
    """
    weight = (1 - traffic.out_of_scope) * (calls - strays) / max(traffic.rows_with_tool, 1)
    stray_weight = traffic.out_of_scope * (1 - max_error)
    error, margin = _rate(wrong - strays, calls - strays, level)
    stray, stray_margin = _rate(strays, traffic.rows_without, level)
    seen = weight * (error - max_error) + stray_weight * stray
    return seen + math.hypot(weight * margin, stray_weight * stray_margin) < 0


def _rate(events: int, trials: int, level: float) -> tuple[float, float]:
    """The rate, and the distance to its upper Wilson bound with continuity correction. 1 if nothing was seen."""
    if not trials:
        return 1.0, 0.0
    z, raised = NormalDist().inv_cdf(1 - level), min((events + 0.5) / trials, 1)
    spread = z * math.sqrt(raised * (1 - raised) / trials + (z / (2 * trials)) ** 2)
    upper = (raised + z * z / (2 * trials) + spread) / (1 + z * z / trials)
    return events / trials, max(upper - events / trials, 0)
