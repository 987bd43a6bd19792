"""Whether a model's latest jobs differ from its first ones.

A change must be both large and too unlikely to be chance. Chance alone raises an alert in at most one
check in 500, since each of the four tests is a permutation test at one in 2,000.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twogear.engine.feedback import Observation
from twogear.engine.learning_views import AlertKind
from twogear.system1.encoder import Floats

KINDS: tuple[AlertKind, ...] = ("inputs", "confidence", "escalations", "overrides")
USUAL_JOBS, LATEST_JOBS, FEWEST_JOBS = 200, 100, 30

_SHUFFLES = 1999
_INPUT_SHIFT = 0.03
"""The squared distance between the mean vectors, beyond chance. Two domains are about 0.25 apart."""
_CONFIDENCE_FALL, _ESCALATION_RISE, _OVERRIDE_RISE = 0.1, 0.15, 0.1


def _beyond_chance(usual: NDArray[np.floating], latest: NDArray[np.floating]) -> float:
    """How far the squared distance of the means exceeds that of shuffled rows. 0 if any shuffle matches it."""
    if min(len(usual), len(latest)) < FEWEST_JOBS:
        return 0.0
    rows = np.vstack([usual.reshape(len(usual), -1), latest.reshape(len(latest), -1)]).astype(float)
    contrast = np.append(np.full(len(usual), -1 / len(usual)), np.full(len(latest), 1 / len(latest)))
    shuffled = np.random.default_rng(0).permuted(np.tile(contrast, (_SHUFFLES, 1)), axis=1)
    seen, by_chance = np.square(contrast @ rows).sum(), np.square(shuffled @ rows).sum(axis=1)
    return float(seen - by_chance.mean()) if seen > by_chance.max() + 1e-9 else 0.0


def _rise(usual: Sequence[float], latest: Sequence[float], least: float) -> tuple[float, float] | None:
    if not _beyond_chance(np.array(usual, dtype=float), np.array(latest, dtype=float)):
        return None
    before, now = float(np.mean(usual)), float(np.mean(latest))
    return (before, now) if now - before >= least else None


def drift(
    usual: Sequence[Observation], latest: Sequence[Observation], usual_vectors: Floats, latest_vectors: Floats
) -> dict[AlertKind, str]:
    """Takes each job's first decision, and the vectors of the requests."""
    found: dict[AlertKind, str] = {}
    both, jobs = (usual, latest), f"the last {len(latest)} jobs"
    if _beyond_chance(usual_vectors, latest_vectors) >= _INPUT_SHIFT:
        found["inputs"] = f"The requests of {jobs} are unlike this model's first {len(usual)}."
    doubts = [[1 - each.confidence for each in side] for side in both]
    if change := _rise(doubts[0], doubts[1], _CONFIDENCE_FALL):
        found["confidence"] = (
            f"Mean confidence fell from {1 - change[0]:.0%} to {1 - change[1]:.0%} in {jobs}."
        )
    escalated = [[each.escalated for each in side] for side in both]
    if change := _rise(escalated[0], escalated[1], _ESCALATION_RISE):
        found["escalations"] = f"Escalations rose from {change[0]:.0%} to {change[1]:.0%} in {jobs}."
    overruled = [[each.overruled for each in side if each.taken] for side in both]
    if change := _rise(overruled[0], overruled[1], _OVERRIDE_RISE):
        found["overrides"] = (
            f"People rejected or edited {change[1]:.0%} of System 1's calls in {jobs}, up from {change[0]:.0%}."
        )
    return {kind: f"{message} Label some with `twogear review`." for kind, message in found.items()}
