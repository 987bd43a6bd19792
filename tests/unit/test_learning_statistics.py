"""The statistics behind certificates, withdrawals and drift alerts."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.certificates import simulate
from benchmarks.stream_tenant import in_blocks
from tests.support.card_desk import KITCHEN, REQUESTS
from twogear.engine.audit.feedback import Observation
from twogear.engine.job.records import Decided
from twogear.engine.rollout import Assurance, Rollout, Sampler, repeats_sample, sample_rate, sketch_of
from twogear.learning import evidence
from twogear.learning.drift import drift
from twogear.learning.evidence import Scored, assess
from twogear.learning.topics import have_appeared
from twogear.settings import Settings
from twogear.system1.encoder.model import load_encoder
from twogear.system1.heads.threshold import Certificate, Trial, certify, error_at_most


@pytest.fixture(scope="module")
def vectors():
    encoder = load_encoder(None, Settings().cache)
    return encoder.encode(REQUESTS), encoder.encode(KITCHEN)


def traffic(chance, pool, jobs, overrides=0.02):
    def decision():
        confidence, signals = chance.betavariate(6, 1), {"override"} if chance.random() < overrides else set()
        record = Decided(id="", source="system1", output="calls", catalog_version="", confidence=confidence)
        return Observation(0, record, (), True, confidence > 0.7, signals=signals)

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


def evidence_of(*runs, start=0, draw="random", familiar=False):
    """Each run is a tool, and a string with + for each right call and - for each wrong one."""
    calls = [Trial(tool, 0.96, mark == "+") for tool, marks in runs for mark in marks]
    return [Scored(number, draw, call, familiar) for number, call in enumerate(calls, start + 1)]


@pytest.mark.parametrize("shape", ["flat", "rising", "rising_through_the_bound", "falling", "flat_by_tool"])
def test_a_false_certificate_is_rare_however_often_the_test_is_repeated(shape):
    found = simulate(shape, simulations=120, first=300, most=450, seed=0)
    assert max(found["once_false"], found["repeated_false"]) <= 0.05


def test_a_model_well_within_the_bound_is_certified():
    assert simulate("well_within", simulations=10, first=600, most=900, seed=0)["repeated_certified"] >= 0.8


def test_all_tests_of_one_model_share_one_significance_level():
    assert sum(map(evidence._level, range(10_000))) <= 0.05 + 1e-12


def test_looking_again_without_enough_new_evidence_is_no_new_test():
    scored = evidence_of(("a", "+-" * 10 + "+" * 100))
    failed = assess(scored, Assurance(), 0.05)
    for more in range(0, 60, 10):
        again = assess(scored + evidence_of(("a", "+" * more), start=120), failed, 0.05)
        assert (again.certificate, len(again.tests)) == (None, 1)


def test_only_the_random_sample_certifies_and_it_says_against_whom():
    for draw in ("check", None):
        assert assess(evidence_of(("a", "+" * 500), draw=draw), Assurance(), 0.05).certificate is None
    scored = evidence_of(("a", "+" * 100))
    assert assess(scored, Assurance(), 0.05, may_test=False).certificate is None
    assert assess(scored, Assurance(), 0.05).certificate["against"] == "planner"
    scored[0] = replace(scored[0], by_planner=False)
    assert assess(scored, Assurance(), 0.05).certificate["against"] == "planner_and_people"


def test_a_certificate_covers_no_kind_of_call_that_its_evidence_lacked():
    trials = [Trial("a", 0.99, True)] * 300 + [Trial("b", 0.99, True, inferred=True)] * 10
    trials += [Trial("c", 0.99, index > 3, inferred=True) for index in range(12)]
    found = certify(trials, 0.05, "planner")
    assert [found.covers(tool, 0.99, inferred=True) for tool in "abc"] == [False, True, False]
    assert not found.covers("a", 0.99, follow_up=True) and not found.covers("a", 0.6)


def test_a_tool_that_fails_is_checked_then_withdrawn_and_earns_its_way_back():
    scored = evidence_of(("a", "+" * 100), ("b", "+" * 100))
    assurance, states = assess(scored, Assurance(), 0.05), []
    for marks in ("-", "+++", "----", "+" * 70, "+" * 10):
        scored += evidence_of(("b", marks), start=len(scored), draw="check")
        assurance = assess(scored, assurance, 0.05)
        draws = (Sampler().draw("x", 0, tool, assurance) for tool in "ba")
        states.append((assurance.suspect, assurance.withdrawn, *draws))
        assert assurance.certificate
    doubted, withdrawn, trusted = (["b"], [], "check", None), ([], ["b"], "check", None), ([], [], None, None)
    assert states == [doubted, trusted, withdrawn, withdrawn, trusted]


@pytest.mark.parametrize(
    ("confidence", "marks", "familiar", "withdrawn"),
    [
        (0.7, "++-" * 6, False, []),
        (0.7, "-" * 7, False, ["b"]),
        (0.96, "++-" * 6, False, ["b"]),
        (0.7, "++-" * 6, True, ["b"]),
    ],
)
def test_a_tool_answers_for_the_mistakes_that_its_confidence_did_not_foretell(
    confidence, marks, familiar, withdrawn
):
    scored = evidence_of(("b", marks), draw="check", familiar=familiar)
    scored = [replace(each, call=replace(each.call, confidence=confidence)) for each in scored]
    assert assess(scored, Assurance(), 0.05, Certificate(0.6, 100, 0, "calibration")).withdrawn == withdrawn


def test_a_new_model_must_earn_a_tool_that_its_predecessor_lost():
    past = evidence_of(("a", "+" * 100), ("b", "+" * 100))
    champion = assess(past, Assurance(), 0.05)
    champion = assess(past + evidence_of(("b", "---"), start=200, draw="check"), champion, 0.05)
    assert champion.withdrawn == ["b"]

    def after(marks):
        checks = evidence_of(("b", marks), start=203, draw="check")
        return assess(past + checks, champion.for_successor(None, trained_through=203), 0.05)

    states = [(each.suspect, each.withdrawn) for each in map(after, ("", "-", "++++", "+++++"))]
    assert states == [(["b"], []), ([], ["b"]), (["b"], []), ([], [])]
    assert [after(marks).for_successor(None, 300).suspect for marks in ("", "+++++")] == [["b"], []]


def test_a_challenger_that_gives_up_more_wrong_calls_than_right_ones_takes_over():
    bold = evidence_of(("a", "+" * 400), ("b", "+--" * 20))
    careful = [each if each.call.tool == "a" else replace(each, call=None) for each in bold]
    assurance = assess(careful, Assurance(), 0.05)
    assert evidence.may_take_over(careful, assurance, bold, assurance)
    assert not evidence.may_take_over(bold, assurance, careful, assurance)


@pytest.mark.parametrize(("fewer", "takes_over"), [(0, True), (15, True), (25, False)])
def test_a_champion_keeps_its_place_only_if_it_is_clearly_better(fewer, takes_over):
    old = evidence_of(("a", "+" * 500))
    new = [replace(each, call=None) if each.number <= fewer else each for each in old]
    assurances = [assess(each, Assurance(), 0.05) for each in (new, old)]
    assert evidence.may_take_over(new, assurances[0], old, assurances[1]) == takes_over
    assert not evidence.may_take_over(new, Assurance(), old, assurances[1])


def test_familiar_calls_are_withdrawn_too():
    assert assess(evidence_of(("cancel", "---"), familiar=True), Assurance(), 0.05).withdrawn == ["cancel"]


@pytest.mark.parametrize("on_file", [None, Certificate(0.9, 100, 0, "calibration")])
def test_errors_spread_over_many_tools_void_a_certificate_and_only_later_rows_earn_another(on_file):
    scored = evidence_of(("a", "+" * 1000))
    assurance = assess(scored, Assurance(), 0.05, on_file)
    scored += evidence_of(*((f"tool{index}", "-+") for index in range(7)), start=len(scored))
    assurance = assess(scored, assurance, 0.05, on_file)
    assert (assurance.certificate, assurance.revoked, assurance.withdrawn) == (None, True, [])

    corrected = [replace(each, call=replace(each.call, right=True)) for each in scored]
    assert assess(corrected, assurance, 0.05, on_file).certificate

    scored += evidence_of(("a", "+" * 300), start=len(scored))
    earned = assess(scored, assurance, 0.05, on_file).certificate
    assert earned["against"] == "planner" and earned["calls"] <= 304


def alarms_in(*stretches, seed=0):
    """Each stretch is a number of jobs, and the share that no tool fits. Gives the job of each alarm."""
    chance, alarms = random.Random(seed), [0]
    jobs = [chance.random() < share for count, share in stretches for _ in range(count)]
    for number in range(70, len(jobs), 70):  # A worker does not look at the end of a block.
        if have_appeared(in_blocks(jobs[alarms[-1] : number]), 0.05):
            alarms.append(number)
    return alarms[1:]


@pytest.mark.parametrize("share", [0, 0.02, 0.05, 0.2, 0.5, 0.9])
def test_a_steady_share_of_requests_with_no_tool_is_no_new_topic(share):
    assert alarms_in((50_000, share)) == []


@pytest.mark.parametrize(("usual", "then"), [(0, 0.06), (0.05, 0.12), (0.3, 0.5)])
def test_a_lasting_rise_in_requests_with_no_tool_is_noticed_once(usual, then):
    for seed in range(10):
        (at,) = alarms_in((5000, usual), (10_000, then), seed=seed)
        assert 5200 < at <= 6200


@pytest.mark.parametrize(("usual", "then"), [(0, 0.1), (0.2, 0.45)])
def test_a_large_rise_is_noticed_after_a_short_history(usual, then):
    for seed in range(10):
        assert 500 < alarms_in((300, usual), (2000, then), seed=seed)[0] <= 1300


@pytest.mark.parametrize("change", [(100, 1), (2000, 0), (5000, 0.06)])
def test_a_burst_a_fall_or_a_small_rise_is_no_new_topic(change):
    assert alarms_in((5050, 0.05), change, (2000, 0.05)) == []


def test_jobs_that_are_still_to_be_answered_sound_no_alarm():
    steady, backlog, answered = [(20, 0, 0)] * 2, [(0, 50, 0)] * 20, [(20, 0, 0)] * 10
    assert not have_appeared(steady + backlog + answered, 0.05)
    assert not have_appeared(answered + backlog, 0.05)
    assert have_appeared(steady + [(0, 0, 0)] * 20 + answered, 0.05)


def test_jobs_that_wait_neither_sound_an_alarm_nor_silence_one():
    waiting, answered = [(0, 0, 100)] * 20, [(20, 0, 0)] * 10
    assert not have_appeared(waiting + answered, 0.05)
    assert not have_appeared(answered[:2] + waiting + answered, 0.05)
    assert have_appeared([(0, 0, 60)] * 20 + [(10, 0, 54)] * 5, 0.05)


@pytest.mark.parametrize("on_file", [None, Certificate(0.9, 100, 0, "calibration")])
def test_after_new_topics_only_later_rows_certify_a_model_or_its_successor(on_file):
    scored = evidence_of(("a", "+" * 1000))
    before = assess(scored, Assurance(), 0.05, on_file)
    assert before.certificate
    champion = assess(scored, before.shifted(1000), 0.05, on_file)
    successor = assess(scored, champion.for_successor(before.certificate, 1000), 0.05, on_file)
    assert (champion.certificate, champion.revoked, successor.certificate) == (None, True, None)

    scored += evidence_of(("a", "+" * 300), start=1000)
    for model in (champion, successor):
        assert assess(scored, model, 0.05, on_file).certificate["calls"] == 300


@pytest.mark.parametrize(("checks", "lost"), [("-", []), ("--", ["b"]), ("--+++++", [])])
def test_a_new_model_does_not_forget_a_tool_that_its_predecessor_was_losing(checks, lost):
    sample = evidence_of(("a", "+" * 500))
    champion = assess(sample + evidence_of(("b", checks), start=500, draw="check"), Assurance(), 0.05)
    assert champion.certificate and not champion.withdrawn

    # It was trained on those checks, so they are no evidence about it.
    successor = champion.for_successor(None, 510)
    assert assess(sample, successor, 0.05).suspect == lost
    assert (
        assess(sample + evidence_of(("b", "-"), start=510, draw="check"), successor, 0.05).withdrawn == lost
    )


def test_no_tool_goes_long_without_a_draw():
    sampler, calls = Sampler(), {"a": [], "b": []}
    for index in range(6000):  # Traffic with a period must not hide a tool.
        tool = "b" if index % 20 == 7 else "a"
        calls[tool].append(sampler.draw(f"job {index}", 0.05, tool, Assurance()))
    for draws in calls.values():
        drawn = [place for place, draw in enumerate(draws) if draw]
        assert len(drawn) == pytest.approx(len(draws) / 20, abs=1)
        assert max(later - earlier for earlier, later in pairwise([-1, *drawn])) < 40


def test_each_decision_has_the_chance_of_its_rate_wherever_it_stands():
    rates, runs = [0.35, 0.35, 0.35, 0.05, 1, 0, 0.6, 0.05, 0.9], 2000

    def draws(run):
        sampler = Sampler()
        return [bool(sampler.draw(f"{run} {at}", rate, "a", Assurance())) for at, rate in enumerate(rates)]

    shares = [sum(column) / runs for column in zip(*map(draws, range(runs)), strict=True)]
    assert shares == pytest.approx(rates, abs=0.03) and shares[4:6] == [1, 0]


def test_the_sample_is_drawn_faster_only_where_that_costs_little():
    assert [sample_rate(each, warming_up=True) for each in (0, 0.05, 0.5)] == [0, 0.35, 0.5]
    for familiar in (True, False):
        scored = evidence_of(("a", "+" * 30), familiar=familiar)
        assert evidence.is_warming_up(30, scored, Assurance(), acts_from_file=True) != familiar
    assert not evidence.is_warming_up(evidence.WARM_UP_ROWS, [], Assurance(), acts_from_file=False)


def test_the_live_error_has_its_clopper_pearson_bound():
    assert error_at_most(0, 59) == pytest.approx(1 - 0.05 ** (1 / 59), abs=1e-4)
    assert error_at_most(1, 10) == pytest.approx(0.3942, abs=1e-3)
    assert error_at_most(2, 2) == 1


def test_rollback_ends_a_canary_first_and_then_goes_back_one_champion_at_a_time():
    rollout, champions = Rollout("second", "third", 0.1, earlier=["first"]), []
    for _ in range(3):
        rollout = rollout.rolled_back()
        champions.append((rollout.champion, rollout.canary))
    assert champions == [("second", 0), ("first", 0), (None, 0)]


@pytest.mark.parametrize(
    ("old", "kept", "added", "repeats"),
    [
        (255, 254, 0, True),
        (255, 255, 1, True),
        (255, 255, 300, True),
        (5000, 200, 0, True),
        (5000, 5000, 5000, True),
        (255, 20, 235, False),
        (255, 255, 5000, False),
        (5000, 300, 4700, False),
        (0, 0, 100, False),
    ],
)
def test_a_calibration_file_is_new_only_if_few_of_its_requests_are_old(old, kept, added, repeats):
    requests = [f"request {number}" for number in range(old + added)]
    assert repeats_sample(sketch_of(requests[old - kept :]), sketch_of(requests[:old])) == repeats


@pytest.mark.parametrize(("since", "is_covered"), [("", False), ("+" * 9, False), ("+" * 10, True)])
def test_a_certificate_covers_a_tool_that_is_newer_than_its_sample_only_on_that_tools_own_calls(
    since, is_covered
):
    old = evidence_of(("old", "+" * 2000))
    certified = assess(old, Assurance(new_tools=["new"]), 0.05)
    found = assess(old + evidence_of(("new", since), start=2000), certified, 0.05)
    certificate = evidence.certificate_of(found)
    assert (certificate.covers("old", 0.99), certificate.covers("new", 0.99)) == (True, is_covered)
    assert found.withdrawn == []
