import numpy as np
import pytest

from twogear.system1.heads.calibration import Calibration
from twogear.system1.heads.threshold import Traffic, Trial, calls_needed, certify, lowest_threshold
from twogear.system1.heads.tools import EVIDENCE


@pytest.mark.parametrize(("wrong", "rows"), [(0, 59), (1, 93), (2, 124)])
def test_no_certificate_comes_from_fewer_rows_than_clopper_pearson_asks_for(wrong, rows):
    def trials(count):
        return [Trial("a", 0.999, index >= wrong) for index in range(count)]

    assert certify(trials(rows - 1), 0.05, "calibration") is None
    enough = rows - 1 + calls_needed(trials(rows - 1), 0.05)
    assert enough < 2 * rows and certify(trials(enough), 0.05, "calibration").wrong == wrong


def test_equal_confidences_are_counted_together():
    assert lowest_threshold(np.full(1000, 0.9), np.arange(1000) < 900, 0.05) is None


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
        threshold = lowest_threshold(
            confidence, right, 0.05, reweighted=(Traffic(share, 2000, 100), in_scope)
        )
        certified += threshold is not None
        misses += threshold is not None and true_error(threshold) > 0.05
        unweighted_misses += true_error(lowest_threshold(confidence, right, 0.05)) > 0.05
    assert misses / 200 <= 0.05 and certified / 200 > 0.8
    assert unweighted_misses / 200 > 0.3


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
