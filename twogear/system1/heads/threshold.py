"""The confidence threshold that keeps wrong routes within `max_error`."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from twogear.system1.heads.calibration import Doubles, Flags

ASSURANCE = 0.95
"""The level of the one-sided Clopper-Pearson bound."""
_MORE_LIKELY_THAN_NOT = 0.5
_SURE = 0.9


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
