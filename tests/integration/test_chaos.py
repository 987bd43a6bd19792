from argparse import ArgumentParser
from types import SimpleNamespace

import pytest

from benchmarks import chaos
from benchmarks.chaos.bank import Ledger, Transfer
from benchmarks.chaos.judge import faults_of
from benchmarks.chaos.orders import Order
from benchmarks.chaos.saboteur import STRIKES
from tests.support.shortcuts import forked_cluster

SHORT = "--jobs 24 --seed 1 --strikes 7 --deploys 1 --late 4 --freeze 7"


def test_no_strike_repeats_a_payment_or_loses_a_job(monkeypatch):
    forked_cluster(monkeypatch)
    chaos.configure(parser := ArgumentParser())
    figures = chaos.measure(parser.parse_args(SHORT.split()))

    assert figures["passed"], str(figures)  # pytest would cut a dict short.
    assert set(figures["strikes"]) == {*STRIKES, "deploy"}
    assert {"504_then_late_commit", "504_after_commit"} <= set(figures["transfers"])
    assert {"event", "retry", "approved"} <= set(figures["office"])


@pytest.mark.parametrize(
    ("kind", "transfers", "fault"),
    [
        ("planned", [("", "pay"), ("", "pay")], "repeated_payments"),
        ("planned", [], "missing_payments"),
        ("timer", [("unapproved", "pay_small_1")], "unapproved_payments"),
        ("undone", [("", "pay_undoable"), ("", "reverse"), ("", "reverse")], "wrong_undos"),
        ("thrifty_family", [(f".{part}", "pay_metered") for part in range(3)], "overspent_families"),
    ],
)
def test_the_judge_finds_what_a_ledger_shows(tmp_path, kind, transfers, fault):
    order, ledger = Order(kind, 1, "pay", 5, 5), Ledger(tmp_path / "ledger")
    for part, tool in transfers:
        received_at = 1 if part == "unapproved" else 3
        reference = order.id + part.removeprefix("unapproved")
        ledger.add(Transfer(reference, tool, 5, 1, received_at, 4, "answered"), None)
    job = SimpleNamespace(status=order.ending, children=[])

    assert list(faults_of(order, job, ledger, {order.id: [(2, 5)]})) == [fault]
