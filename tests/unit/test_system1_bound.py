import numpy as np
import pytest

from twogear.system1.bound import choose_bound
from twogear.system1.calibration import Calibration


def bound_for(right, max_error=0.05):
    return choose_bound(np.linspace(0.99, 0.6, len(right)), np.array(right, dtype=bool), max_error)


@pytest.mark.parametrize(("wrong", "rows"), [(0, 59), (1, 93), (2, 124)])
def test_certification_takes_exactly_the_rows_that_clopper_pearson_asks_for(wrong, rows):
    assert bound_for([False] * wrong + [True] * (rows - wrong)).certified
    short = bound_for([False] * wrong + [True] * (rows - wrong - 1))
    assert (short.certified, short.labels_needed) == (False, 1)


def test_equal_confidences_are_counted_together():
    assert not choose_bound(np.full(100, 0.9), np.arange(100) < 70, 0.05).certified


def test_a_head_seen_to_be_wrong_routes_nothing_even_uncertified():
    assert bound_for([False, True] * 50).threshold > 0.99


def test_the_true_error_seldom_exceeds_the_bound():
    random, misses = np.random.default_rng(0), 0
    for _ in range(300):
        confidence = random.uniform(0.7, 1, 800)
        bound = choose_bound(confidence, random.random(800) < confidence, 0.05)
        misses += bound.certified and (1 - bound.threshold) / 2 > 0.05
    assert misses / 300 < 0.1


@pytest.mark.parametrize(("slope", "shift"), [(0.5, -1), (2, 1)])
def test_many_labels_overrule_the_prior(slope, shift):
    random = np.random.default_rng(0)
    scores = random.normal(2, 3, 5000)
    truth = Calibration(slope, shift).confidence(scores)
    fitted = Calibration.fit(scores, random.random(5000) < truth)
    assert np.abs(fitted.confidence(scores) - truth).mean() < 0.02
