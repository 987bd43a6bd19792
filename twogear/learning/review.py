"""Choosing the decisions that a person's time is best spent on."""

import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from twogear.learning.rows import wording_of
from twogear.schemas.learning import Why
from twogear.store.learning.decisions import Observed

Key = tuple[str, int]

_RARE_SHARE = 0.05
_ENOUGH_LABELS = 10
_ORDER: list[Why] = ["disputed", "rare", "unsure"]


def draw_sample(
    recent: Sequence[Observed],
    drawn: Sequence[Key],
    labelled: Collection[Key],
    acting: Collection[str],
    count: int,
) -> tuple[list[Observed], list[Observed]]:
    """The newly drawn, and up to `count` of the sample that still need a label.

    First come the decisions that were drawn as they were made, where no planner has given a label.
    Calls that already have a label are drawn like any other. They were often labelled for looking wrong,
    so passing over them would flatter the estimate. Asking again draws nothing while the sample is unlabelled.
    """
    calls = {
        each.key: each
        for each in recent
        if each.goal and each.decision.taken and each.decision.record.model_version in acting
    }
    live = [each for each in recent if each.goal and each.decision.record.sampled]
    waiting = [each for each in live if each.key not in labelled and each.decision.suggestion[0] != "system2"]
    waiting += [calls[key] for key in drawn if key in calls and key not in labelled]
    pool, new = sorted(calls.keys() - {*drawn, *(each.key for each in live)}), []
    random.SystemRandom().shuffle(pool)
    while pool and len(waiting) < count:
        new.append(calls[pool.pop()])
        if new[-1].key not in labelled:
            waiting.append(new[-1])
    return new, waiting[:count]


def most_useful(
    recent: Sequence[Observed], labelled: Mapping[Key, str | None], offered: Collection[Key], count: int
) -> list[tuple[Observed, Why]]:
    """One of each wording, and each tool in turn, so that a common request does not take every place."""
    readable = [each for each in recent if each.goal]
    cases = {each.key: (wording_of(each.goal or ""), each.decision.after) for each in readable}
    covered = {case for key, case in cases.items() if key in labelled or key in offered}
    seen, labels = Counter(each.decision.suggestion[1] for each in readable), Counter(labelled.values())

    def why(each: Observed) -> Why | None:
        tool = each.decision.suggestion[1]
        if each.decision.disputed:
            return "disputed"
        if tool and seen[tool] < _RARE_SHARE * len(readable) and labels[tool] < _ENOUGH_LABELS:
            return "rare"
        return None if each.decision.taken else "unsure"

    useful = [(each, reason) for each in readable if (reason := why(each))]
    useful.sort(key=lambda entry: (_ORDER.index(entry[1]), abs(entry[0].decision.record.confidence - 0.5)))
    turns: Counter[tuple[Why, str | None]] = Counter()
    ranked = []
    for each, reason in useful:
        if cases[each.key] not in covered:
            covered.add(cases[each.key])
            tool = each.decision.suggestion[1]
            turns[reason, tool] += 1
            # "The job was done" teaches little: System 1 never ends one.
            closing = reason == "unsure" and tool is None and not each.decision.first
            ranked.append(((closing, _ORDER.index(reason), turns[reason, tool]), each, reason))
    return [(each, reason) for _, each, reason in sorted(ranked, key=lambda entry: entry[0])[:count]]
