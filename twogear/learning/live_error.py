"""The error of System 1's calls in production, from the random sample alone."""

import math
from collections import Counter
from collections.abc import Sequence

from twogear.schemas.learning import LiveError
from twogear.store import alerts, labels, rollouts
from twogear.store.database import Connection
from twogear.store.labels import Sampled

# Stricter than the usual 5%, since the test is repeated after every label.
_BROKEN_BELOW = 0.01


def chance_of_at_least(events: int, trials: int, rate: float) -> float:
    def log_mass(count: int) -> float:
        ways = math.lgamma(trials + 1) - math.lgamma(count + 1) - math.lgamma(trials - count + 1)
        return ways + count * math.log(rate) + (trials - count) * math.log1p(-rate)

    return sum(math.exp(log_mass(count)) for count in range(events, trials + 1))


def estimate(sample: Sequence[Sampled]) -> LiveError | None:
    """With the one-sided Clopper-Pearson bound."""
    known = [each.right for each in sample if each.right is not None]
    if not known:
        return None
    wrong, low, high = known.count(False), 0.0, 1.0
    for _ in range(20):
        rate = (low + high) / 2
        low, high = (low, rate) if chance_of_at_least(wrong + 1, len(known), rate) > 0.95 else (rate, high)
    return LiveError(labelled=len(known), wrong=wrong, at_most=round(high, 4))


def tools_to_shadow(sample: Sequence[Sampled], max_error: float) -> list[str]:
    """None unless the bound is broken beyond doubt. Then those whose own error is above it.

    A call that is not labelled yet counts as right, so the order of labelling cannot break the bound.
    """
    calls = Counter(each.tool for each in sample)
    wrong = Counter(each.tool for each in sample if each.right is False)
    if chance_of_at_least(wrong.total(), len(sample), max_error) >= _BROKEN_BELOW:
        return []
    return sorted(tool for tool in wrong if wrong[tool] > max_error * calls[tool])


async def enforce_bound(connection: Connection, agent: str) -> bool:
    """Return to shadow the tools for which an acting model breaks its bound. True if there are new ones."""
    standing = await rollouts.standing(connection, agent, to_change=True)
    rollout, limit = standing.stored, standing.file.max_error
    for version in standing.shares:
        shadowed = rollout.shadowed.get(version, ())
        sample = [
            each for each in await labels.sampled(connection, agent, version) if each.tool not in shadowed
        ]
        if tools := tools_to_shadow(sample, limit):
            rollout = rollout.shadowing(version, tools)
            message = (
                f"{sum(each.right is False for each in sample)} of {len(sample)} sampled calls were wrong, which "
                f"breaks the bound of {limit * 100:g}%. System 1 now only shadows "
                f"{', '.join(rollout.shadowed[version])}. Run `twogear retrain`, then `twogear promote`."
            )
            await rollouts.change(connection, agent, rollout)
            await alerts.withdraw(connection, agent, version, "error_bound")
            await alerts.sound(connection, agent, version, "error_bound", message)
    return rollout != standing.stored
