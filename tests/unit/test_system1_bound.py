import numpy as np
import pytest

from twogear.system1.heads.calibration import Calibration
from twogear.system1.heads.threshold import Trial, calls_needed, certify, lowest_threshold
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
