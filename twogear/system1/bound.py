"""The confidence threshold that keeps wrong routes within `max_error`."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twogear.system1.calibration import Doubles

ASSURANCE = 0.95
"""The level of the one-sided Clopper-Pearson bound."""
_MORE_LIKELY_THAN_NOT = 0.5


@dataclass(frozen=True)
class Bound:
    threshold: float
    certified: bool
    routed: int
    """Held-out rows at or above the threshold."""
    wrong: int
    labels_needed: int
    """The fewest further rows that could certify it: all would have to be routed, and rightly."""


def choose_bound(confidence: Doubles, right: NDArray[np.bool_], max_error: float) -> Bound:
    """Takes the held-out rows that the head gave a tool, and finds the lowest threshold that passes."""
    order = np.argsort(-confidence, kind="stable")
    order = order[confidence[order] >= _MORE_LIKELY_THAN_NOT]
    ranked, wrong = confidence[order], np.concatenate([[0], np.cumsum(~right[order])]).tolist()
    # A threshold cannot part equal confidences.
    cuts = [n for n in range(len(ranked), 0, -1) if n == len(ranked) or ranked[n] < ranked[n - 1]]
    for n in cuts:
        if _shows_bound(wrong[n], n, max_error):
            return Bound(float(ranked[n - 1]), True, n, wrong[n], 0)

    # Nothing is shown, but System 1 still stays out of the range where it was seen to err too often.
    n = next((n for n in cuts if wrong[n] <= max_error * n), 0)
    threshold = math.nextafter(float(ranked[n]), 1) if n < len(ranked) else _MORE_LIKELY_THAN_NOT
    longest_run = {wrong[cut]: cut for cut in [0, *reversed(cuts)]}
    needed = min(_rows_to_show(errors, max_error) - rows for errors, rows in longest_run.items())
    return Bound(threshold, False, n, wrong[n], needed)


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
