"""How often a certificate is false, in simulations where the true error is known."""

import itertools
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

from twogear.engine.rollout import WARM_UP_RATE, Assurance, Sampler
from twogear.learning import evidence
from twogear.learning.evidence import Scored
from twogear.system1.heads.threshold import Certificate, Trial, certify

TINY = "--simulations 5 --first 200 --most 450"
MAX_ERROR = 0.05
# Confidences are spread evenly from 0.5 to 1. Each shape gives the chance of an error at a confidence,
# and is a straight line, so the true error above a threshold is its value halfway from there to 1.
SHAPES: dict[str, Callable[[Any], Any]] = {
    "flat": lambda confidence: 0.0505 + 0 * confidence,
    "rising": lambda confidence: 0.0505 + 0.02 * (1 - confidence),
    "rising_through_the_bound": lambda confidence: 0.34 * (1 - confidence),
    "falling": lambda confidence: 0.0505 + 0.04 * (confidence - 0.75),
    "flat_by_tool": lambda confidence: 0.0505 + 0 * confidence,
    "well_within": lambda confidence: 0.02 + 0 * confidence,
}
# For `flat_by_tool`: each tool's share of the traffic, and its error as a multiple of the whole's.
_SHARES = 1 / np.arange(1, 21) / (1 / np.arange(1, 21)).sum()
_FACTORS = np.arange(20) % 4 / (np.arange(20) % 4 @ _SHARES)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--simulations", type=int, default=2000)
    parser.add_argument("--first", type=int, default=600, help="sampled calls at the first test")
    parser.add_argument("--most", type=int, default=2100, help="sampled calls in the end")
    parser.add_argument("--seed", type=int, default=0)


def _sampled_tools(chance: np.random.Generator, size: int) -> list[int]:
    """The workers' own sample, which is drawn tool by tool, and so not independently."""
    sampler, assurance, salt = Sampler(), Assurance(), chance.random()
    traffic = chance.choice(len(_SHARES), int(2 * size / WARM_UP_RATE), p=_SHARES).tolist()
    drawn = (
        tool
        for at, tool in enumerate(traffic)
        if sampler.draw(f"{salt}:{at}", WARM_UP_RATE, str(tool), assurance)
    )
    return list(itertools.islice(drawn, size))


def simulate(shape: str, simulations: int, first: int, most: int, seed: int) -> dict[str, float]:
    """The shares of models with any certificate and with a false one: tested once, and as evidence arrives."""
    chance, error_at, counts = np.random.default_rng(seed), SHAPES[shape], np.zeros((2, 2))
    for _ in range(simulations):
        confidence = chance.uniform(0.5, 1, most)
        by_tool = shape == "flat_by_tool"
        tools = _sampled_tools(chance, most) if by_tool else [0] * most
        right = chance.random(most) >= error_at(confidence) * (_FACTORS[tools] if by_tool else 1)
        calls = zip(map(str, tools), confidence.tolist(), right.tolist(), strict=True)
        trials = [Trial(*each) for each in calls]
        scored = [Scored(number, "random", trial) for number, trial in enumerate(trials, 1)]
        live: list[Certificate | None] = []
        assurance, size = Assurance(), first
        # A certificate can only appear at a test, so looking between tests would find no more.
        while size <= most:
            assurance = evidence.assess(scored[:size], assurance, MAX_ERROR)
            live.append(evidence.certificate_of(assurance))
            size = max(size + 1, assurance.since + evidence.next_test_at(assurance, MAX_ERROR))
        for count, found in zip(
            counts, ([certify(trials[:first], MAX_ERROR, "calibration")], live), strict=True
        ):
            errors = [error_at((1 + each.threshold) / 2) for each in found if each]
            count += bool(errors), any(error > MAX_ERROR for error in errors)
    names = ("once_certified", "once_false", "repeated_certified", "repeated_false")
    return dict(zip(names, (counts.ravel() / simulations).round(4).tolist(), strict=True))


def measure(arguments: Namespace) -> dict[str, Any]:
    sizes = arguments.simulations, arguments.first, arguments.most, arguments.seed
    return {shape: simulate(shape, *sizes) for shape in SHAPES}
