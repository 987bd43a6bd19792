import numpy as np
import pytest

from twogear.system1.heads.calibration import Calibration
from twogear.system1.heads.threshold import Traffic, choose_bound, choose_bound_for
from twogear.system1.heads.tools import EVIDENCE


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


def test_the_bound_holds_on_traffic_with_more_out_of_scope_requests_than_the_labels():
    random, share, misses, unweighted_misses = np.random.default_rng(0), 0.2, 0, 0

    def true_error(threshold):
        routed, strays = (1 - threshold) / 0.2 * (1 - share), max(0.95 - threshold, 0) / 0.95 * share
        routed = min(routed, 1 - share)
        return (routed * (1 - max(threshold, 0.8)) / 4 + strays) / (routed + strays)

    in_scope, certified = np.arange(2100) < 2000, 0
    for _ in range(200):
        confidence = np.where(in_scope, random.uniform(0.8, 1, 2100), random.uniform(0, 0.95, 2100))
        right = in_scope & (random.random(2100) < (1 + confidence) / 2)
        bound = choose_bound_for(Traffic(share, 2000, 100), confidence, right, in_scope, 0.05)
        certified += bound.certified
        misses += bound.certified and true_error(bound.threshold) > 0.05
        unweighted_misses += true_error(choose_bound(confidence, right, 0.05).threshold) > 0.05
    assert misses / 200 < 0.1 and certified / 200 > 0.8
    assert unweighted_misses / 200 > 0.3


def test_the_labels_that_are_asked_for_do_certify():
    def bound_with(rows, without):
        right = np.ones(rows, dtype=bool)
        return choose_bound_for(Traffic(0.2, rows, without), np.full(rows, 0.9), right, right, 0.05)

    short = bound_with(30, 0)
    assert not short.certified and 0 < short.none_needed < short.labels_needed
    assert bound_with(30 + short.labels_needed - short.none_needed, short.none_needed).certified


def calibration_error(truth_of, risks):
    random = np.random.default_rng(0)
    evidence = np.zeros((len(risks), EVIDENCE))
    evidence[:, 0] = random.normal(2, 3, len(risks))
    truth = 1 / (1 + np.exp(-truth_of(evidence[:, 0])))
    fitted = Calibration.fit(evidence, random.random(len(risks)) < truth, risks, np.ones(len(risks)))
    return np.abs(fitted.confidence(evidence, risks) - truth), fitted


@pytest.mark.parametrize(("slope", "shift"), [(0.5, -1), (2, 1)])
def test_many_labels_overrule_the_prior(slope, shift):
    assert calibration_error(lambda odds: slope * odds + shift, ["low"] * 5000)[0].mean() < 0.02


def test_a_risk_class_with_enough_labels_is_calibrated_on_its_own():
    risks = np.array(["low"] * 3000 + ["high"] * 2000 + ["critical"] * 20)
    error, fitted = calibration_error(lambda odds: odds - 2 * (risks == "high"), risks.tolist())
    assert error[risks == "high"].mean() < 0.02
    assert sorted(fitted.by_risk) == ["high", "low"]
