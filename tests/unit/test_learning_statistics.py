"""The tests behind drift alerts and a broken bound."""

import random

import pytest

from tests.support.card_desk import KITCHEN, REQUESTS
from twogear.engine.audit.feedback import Observation
from twogear.engine.rollout import Rollout
from twogear.learning.drift import drift
from twogear.learning.live_error import estimate, tools_to_shadow
from twogear.settings import Settings
from twogear.store.labels import Sampled
from twogear.system1.encoder.model import load_encoder


@pytest.fixture(scope="module")
def vectors():
    encoder = load_encoder(None, Settings().cache)
    return encoder.encode(REQUESTS), encoder.encode(KITCHEN)


def traffic(chance, pool, jobs, overrides=0.02):
    def decision():
        confidence, signals = chance.betavariate(6, 1), {"override"} if chance.random() < overrides else set()
        return Observation(0, {"confidence": confidence}, (), True, confidence > 0.7, signals=signals)

    return [decision() for _ in range(jobs)], pool[chance.choices(range(len(pool)), k=jobs)]


def alerts(usual, latest):
    return set(drift(usual[0], latest[0], usual[1], latest[1]))


def test_unchanged_traffic_hardly_ever_raises_an_alert(vectors):
    chance, banking = random.Random(1), vectors[0]
    raised = [alerts(traffic(chance, banking, 40), traffic(chance, banking, 30)) for _ in range(100)]
    assert sum(map(bool, raised)) <= 1


def test_each_kind_of_drift_is_told_apart(vectors):
    chance, (banking, kitchen) = random.Random(2), vectors
    usual = traffic(chance, banking, 200)
    assert alerts(usual, traffic(chance, kitchen, 100)) == {"inputs"}
    assert alerts(usual, traffic(chance, banking, 100, overrides=0.3)) == {"overrides"}


def sample(tool, right=0, wrong=0, unlabelled=0):
    return [Sampled(tool, each) for each in [True] * right + [False] * wrong + [None] * unlabelled]


def test_only_a_bound_broken_beyond_doubt_shadows_tools_and_only_those_at_fault():
    assert tools_to_shadow(sample("a", right=92, wrong=8), 0.05) == []
    assert tools_to_shadow(sample("a", right=10, wrong=12) + sample("b", right=77, wrong=1), 0.05) == ["a"]
    assert tools_to_shadow(sample("a", wrong=3, unlabelled=50), 0.05) == []


def test_the_live_error_has_its_clopper_pearson_bound():
    assert estimate(sample("a", right=59)).at_most == pytest.approx(1 - 0.05 ** (1 / 59), abs=1e-4)
    assert estimate(sample("a", right=9, wrong=1, unlabelled=5)).at_most == pytest.approx(0.3942, abs=1e-3)
    assert estimate(sample("a", wrong=2)).at_most == 1


def test_rollback_ends_a_canary_first_and_then_goes_back_one_champion_at_a_time():
    rollout, champions = Rollout("second", "third", 0.1, earlier=["first"]), []
    for _ in range(3):
        rollout = rollout.rolled_back()
        champions.append((rollout.champion, rollout.canary))
    assert champions == [("second", 0), ("first", 0), (None, 0)]
