"""The tool head's shortlist and the reweighted certificate, on drawn numbers."""

import numpy as np
import pytest

from twogear.system1.heads import tools
from twogear.system1.heads.threshold import Traffic, lowest_threshold
from twogear.system1.heads.tools import Head

TOOLS = 300


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("none_has_rows", [False, True])
def test_the_shortlist_keeps_the_choice_and_its_evidence(monkeypatch, none_has_rows):
    draw = np.random.default_rng(0)
    # Tools come in families of five that resemble each other, and have one to four rows each.
    centres = draw.normal(size=(TOOLS // 5 + 1, 2, 96)).repeat(5, axis=0)[: TOOLS + 1]
    centres += 0.7 * draw.normal(size=centres.shape)
    classes = np.arange(TOOLS + none_has_rows)
    labels = classes.repeat(1 + classes % 4)
    rows, texts = (unit(centres[at] + 0.6 * draw.normal(size=(len(at), 2, 96))) for at in (labels, classes))
    fitted = Head.fit(rows, labels, TOOLS + 1)

    shortlisted = fitted.choose(texts)
    monkeypatch.setattr(tools, "_MOST_CLASSES_COMPARED", TOOLS + 1)
    whole = fitted.choose(texts)

    assert not np.array_equal(shortlisted.probabilities, whole.probabilities)
    assert (whole.label == classes).mean() > 0.9
    assert (shortlisted.label == whole.label).all() and (shortlisted.fits == whole.fits).all()
    assert np.abs(shortlisted.probabilities - whole.probabilities).max() < 0.02
    assert np.abs(shortlisted.evidence[:, 1::2] - whole.evidence[:, 1::2]).max() < 1e-4


def test_topics_with_no_tool_hold_their_own_against_the_tools_most_like_them():
    draw = np.random.default_rng(0)
    centres = draw.normal(size=(20, 2, 96))
    centres = np.vstack([centres, centres[:10] + 0.35 * draw.normal(size=(10, 2, 96))])
    topics = np.arange(30).repeat(15)
    rows, texts = (unit(centres[topics] + draw.normal(size=(len(topics), 2, 96))) for _ in range(2))
    balanced, weighted = (
        Head.fit(rows, topics.clip(max=20), 21, least).choose(texts).fits for least in (0, 1)
    )
    assert weighted[topics >= 20].mean() < 0.6 * balanced[topics >= 20].mean()
    assert weighted[topics < 20].mean() > 0.85


def test_a_reweighted_sample_certifies_a_model_just_above_the_bound_in_at_most_5_percent():
    draw, traffic, passed = np.random.default_rng(0), Traffic(0.2, 2000, 100), [0, 0]
    for _ in range(400):
        # A tenth of the rows with no tool are taken, which are 0.02 of all requests beside 0.8 with a tool.
        in_scope = np.arange(2000 + draw.binomial(100, 0.1)) < 2000
        confidence = draw.uniform(0.9, 1, len(in_scope)) ** 0.2
        for case, error in enumerate([(0.051 * 0.82 - 0.02) / 0.8, 0]):
            right = in_scope & (draw.random(len(in_scope)) >= error)
            passed[case] += bool(lowest_threshold(confidence, right, 0.05, reweighted=(traffic, in_scope)))
    assert passed[0] <= 20 and passed[1] >= 200
