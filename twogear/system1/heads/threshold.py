"""The test behind a certificate: from which confidence up a model's calls keep within `max_error`.

Each threshold on a fixed grid gets an exact binomial test, in a fixed order (Learn then Test; Angelopoulos
et al., 2021). A test that passes hands its significance level on to the next, and one that fails loses it
(the fallback procedure; Wiens, 2003). So the chance that any threshold passes wrongly is at most the level.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Literal, Self

import numpy as np

from twogear.system1.heads.calibration import Doubles, Flags

ASSURANCE = 0.95
"""The level of the one-sided Clopper-Pearson bound."""
_MORE_LIKELY_THAN_NOT = 0.5
_SURE = 0.9

Against = Literal["calibration", "planner", "people", "planner_and_people"]

_GRID = (0.999, 0.995, 0.99, 0.98, *(step / 100 for step in range(97, 49, -1)))
# Few calls may reach the top of the grid, so the sequence also starts further down.
_STARTS = {0.999: 0.05, 0.99: 0.15, 0.95: 0.4, 0.9: 0.3, 0.5: 0.1}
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

    def covers(
        self, tool: str, confidence: float, *, inferred: bool = False, follow_up: bool = False
    ) -> bool:
        return (
            confidence >= self.threshold
            and (not inferred or tool in self.inferred)
            and (not follow_up or self.follow_ups)
        )

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> Self:
        """Reads `asdict` of one, back from JSON."""
        return cls(**{**facts, "inferred": tuple(facts["inferred"])})


def certify(
    trials: Sequence[Trial], max_error: float, against: Against, level: float = 1 - ASSURANCE
) -> Certificate | None:
    """One test of a random sample. Whoever tests again as it grows must share `level` among the tests."""
    confidence = np.array([trial.confidence for trial in trials], dtype=float)
    right = np.array([trial.right for trial in trials], dtype=bool)
    if (threshold := lowest_threshold(confidence, right, max_error, level)) is None:
        return None
    taken = [trial for trial in trials if trial.confidence >= threshold]
    # Calls of a kind that was rare, or often wrong, must not hide behind the many others.
    inferred = Counter(trial.tool for trial in taken if trial.inferred)
    tools = [
        tool
        for tool in sorted(inferred)
        if _is_shown([trial for trial in taken if trial.inferred and trial.tool == tool], max_error)
    ]
    follow_ups = _is_shown([trial for trial in taken if trial.follow_up], max_error)
    wrong = sum(not trial.right for trial in taken)
    return Certificate(threshold, len(taken), wrong, against, tuple(tools), follow_ups)


def _is_shown(kind: Sequence[Trial], max_error: float) -> bool:
    wrong = sum(not trial.right for trial in kind)
    refuted = 1 - chance_of_at_most(wrong - 1, len(kind), max_error) < 1 - ASSURANCE
    return len(kind) >= _FEWEST_OF_A_KIND and not refuted


def lowest_threshold(
    confidence: Doubles, right: Flags, max_error: float, level: float = 1 - ASSURANCE
) -> float | None:
    """None if no threshold is shown to keep the bound."""
    lowest, share, reached = None, 0.0, 0
    every, mistaken = np.sort(confidence), np.sort(confidence[~right])
    calls, wrong = (len(side) - np.searchsorted(side, _GRID) for side in (every, mistaken))
    for threshold, count, errors in zip(_GRID, calls.tolist(), wrong.tolist(), strict=True):
        share += _STARTS.get(threshold, 0.0)
        if not (share and _passes(errors, count, max_error, share * level)):
            share = 0.0
        elif count > reached or threshold >= _SURE:  # It claims no low range in which it saw nothing.
            lowest, reached = threshold, count
    return lowest


def calls_needed(trials: Sequence[Trial], max_error: float, level: float = 1 - ASSURANCE) -> int:
    """About how many more calls, all confident and right, would lead to a certificate."""
    needed = []
    for start, share in _STARTS.items():
        taken = [trial.right for trial in trials if trial.confidence >= start]
        wrong, too_few, enough = taken.count(False), 0, math.ceil((2 * taken.count(False) + 20) / max_error)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            passes = _passes(wrong, middle, max_error, share * level)
            too_few, enough = (too_few, middle) if passes else (middle, enough)
        needed.append(max(enough - len(taken), 0))
    return min(needed)


def _passes(wrong: int, calls: int, max_error: float, level: float) -> bool:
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


@dataclass(frozen=True)
class Bound:
    threshold: float
    certified: bool
    routed: int
    """Held-out rows at or above the threshold."""
    wrong: int
    labels_needed: int
    """The fewest further rows that could certify it: all would have to be routed, and rightly."""
    none_needed: int = 0
    """How many of those must instead be rows that no tool fits, none of them routed."""


@dataclass(frozen=True)
class Traffic:
    """The share of requests that no tool fits, where it is not the share among the held-out rows."""

    out_of_scope: float
    rows_with_tool: int
    rows_without: int
    """These two count every held-out row, whether or not the head gave it a tool."""


def choose_bound(confidence: Doubles, right: Flags, max_error: float) -> Bound:
    """Takes the held-out rows that the head gave a tool, and finds the lowest threshold that passes."""
    order = np.argsort(-confidence, kind="stable")
    order = order[confidence[order] >= _MORE_LIKELY_THAN_NOT]
    ranked, wrong = confidence[order], np.concatenate([[0], np.cumsum(~right[order])]).tolist()
    # A threshold cannot part equal confidences.
    cuts = [n for n in range(len(ranked), 0, -1) if n == len(ranked) or ranked[n] < ranked[n - 1]]
    for n in cuts:
        if _shows_bound(wrong[n], n, max_error):
            return Bound(_threshold(ranked, n), True, n, wrong[n], 0)

    # Nothing is shown, but System 1 still stays out of the range where it was seen to err too often.
    n = next((n for n in cuts if wrong[n] <= max_error * n), 0)
    threshold = math.nextafter(float(ranked[n]), 1) if n < len(ranked) else _MORE_LIKELY_THAN_NOT
    longest_run = {wrong[cut]: cut for cut in [0, *reversed(cuts)]}
    needed = min(_rows_to_show(errors, max_error) - rows for errors, rows in longest_run.items())
    return Bound(threshold, False, n, wrong[n], needed)


def choose_bound_for(
    traffic: Traffic, confidence: Doubles, right: Flags, in_scope: Flags, max_error: float
) -> Bound:
    """Like `choose_bound`, with the rows that have a tool and those that have none as two samples."""
    order = np.argsort(-confidence, kind="stable")
    order = order[confidence[order] >= _MORE_LIKELY_THAN_NOT]
    ranked = confidence[order]
    cuts = np.flatnonzero(np.diff(ranked, append=-1))
    routed, mistaken, strays = (
        np.cumsum(rows[order])[cuts] for rows in (in_scope, in_scope & ~right, ~in_scope)
    )

    def passing(more_with_tool: int, more_without: int) -> list[int]:
        counts = (np.append(0, count) for count in (routed, mistaken, strays))
        excess = _most_excess(traffic, more_with_tool, more_without, max_error, *counts)
        return [int(index) - 1 for index in np.flatnonzero(excess <= 0)]

    if found := passing(0, 0):
        last = found[-1]
        return Bound(
            _threshold(ranked, int(cuts[last]) + 1),
            True,
            int(cuts[last]) + 1,
            int(mistaken[last] + strays[last]),
            0,
        )
    steps = [0, *sorted({math.ceil(1.2**power) for power in range(90)})]
    plans = sorted((more + none, none) for more in steps for none in steps)
    needed, none = next((plan for plan in plans if passing(plan[0] - plan[1], plan[1])), plans[-1])
    seen = choose_bound(confidence, right, max_error)
    return replace(seen, certified=False, labels_needed=needed, none_needed=none)


def _threshold(ranked: Doubles, routed: int) -> float:
    """One that routes just these rows. Examples that are all alike must not push it to 0.999 for nothing."""
    lowest = float(ranked[routed - 1])
    return lowest if routed < len(ranked) and ranked[routed] >= _SURE else min(lowest, _SURE)


def _most_excess(
    traffic: Traffic, more_with_tool: int, more_without: int, max_error: float, *counts: Doubles
) -> Doubles:
    """For each cut, an upper bound on wrong routes less `max_error` times all routes, per request.

    The two samples' margins add in quadrature (the MOVER interval of Zou and Donner).
    """
    routed, mistaken, strays = counts
    routed, without = routed + more_with_tool, np.full(len(strays), traffic.rows_without + more_without)
    weight = (1 - traffic.out_of_scope) * routed / max(traffic.rows_with_tool + more_with_tool, 1)
    stray_weight = traffic.out_of_scope * (1 - max_error)
    (error, margin), (stray, stray_margin) = _rate(mistaken, routed), _rate(strays, without)
    seen = weight * (error - max_error) + stray_weight * stray
    return np.asarray(seen + np.hypot(weight * margin, stray_weight * stray_margin))


def _rate(events: Doubles, trials: Doubles) -> tuple[Doubles, Doubles]:
    """The rate, and the distance to its upper Wilson bound with continuity correction. 1 if nothing was seen."""
    z, n = NormalDist().inv_cdf(ASSURANCE), np.maximum(trials, 1)
    rate, raised = np.where(trials > 0, events / n, 1), np.minimum((events + 0.5) / n, 1)
    upper = (raised + z * z / (2 * n) + z * np.sqrt(raised * (1 - raised) / n + (z / (2 * n)) ** 2)) / (
        1 + z * z / n
    )
    return rate, np.maximum(upper - rate, 0)


def _shows_bound(wrong: int, rows: int, max_error: float) -> bool:
    """Whether so few mistakes would be unlikely if the true error were `max_error`."""
    if wrong >= max_error * rows:
        return False
    before = np.arange(wrong)
    ratios = np.log((rows - before) / (before + 1) * (max_error / (1 - max_error)))
    log_masses = rows * math.log1p(-max_error) + np.concatenate([[0], np.cumsum(ratios)])
    return bool(np.exp(log_masses).sum() <= 1 - ASSURANCE)


def _rows_to_show(wrong: int, max_error: float) -> int:
    too_few, enough = 0, math.ceil((2 * wrong + 10) / max_error)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if _shows_bound(wrong, middle, max_error) else (middle, enough)
    return enough
