from argparse import Namespace

from benchmarks import chaos


def test_random_kills_repeat_no_payment_and_lose_no_job():
    figures = chaos.measure(Namespace(jobs=60, seed=1, pause=1.5))

    assert figures["passed"], figures
    assert figures["payments"] > 35
    assert {victim for victim, kills in figures["kills"].items() if kills} == set(chaos.VICTIMS)
