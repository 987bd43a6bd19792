"""Faults, read from the bank's ledger and the office's own list of approvals, not from Twogear's record."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.chaos import bank
from benchmarks.chaos.agent import APPROVED_TOOLS, BUDGET_USD, METERED_USD
from benchmarks.chaos.orders import Order
from twogear.schemas.api import Job

FAULTS = (
    "repeated_payments",
    "unapproved_payments",
    "blocked_payments",
    "wrong_amounts",
    "missing_payments",
    "wrong_undos",
    "overspent_families",
    "wrong_children",
    "wrong_endings",
)


def faults_of(
    order: Order, job: Job, ledger: bank.Ledger, approvals: Mapping[str, Sequence[tuple[float, int]]]
) -> Iterator[str]:
    paid = 0
    for reference in order.references:
        transfers = [each for each in ledger.received(reference) if each.commits_at]
        payments = [each for each in transfers if each.tool != "reverse"]
        paid += len(payments)
        if len(payments) > 1:
            yield "repeated_payments"
        if not payments and order.due and order.kind != "thrifty_family":
            yield "missing_payments"
        if len(transfers) - len(payments) != (order.kind == "undone"):
            yield "wrong_undos"
        for payment in payments:
            given = [cents for at, cents in approvals.get(reference, ()) if at < payment.received_at]
            if (
                payment.tool in (*APPROVED_TOOLS, *bank.TIGHTENED[: payment.release])
                and payment.cents not in given
            ):
                yield "unapproved_payments"
            if payment.cents != order.due:
                yield "blocked_payments" if order.kind == "blocked" else "wrong_amounts"
    if order.kind == "thrifty_family" and paid * METERED_USD > BUDGET_USD:
        yield "overspent_families"
    if order.kind == "thrifty_family":
        # It runs out of money by design, so it may stop before every child has started.
        if len(job.children) > len(order.references):
            yield "wrong_children"
        if job.status not in ("completed", "stopped"):
            yield "wrong_endings"
        return
    if len(job.children) != (len(order.references) if order.kind == "family" else 0):
        yield "wrong_children"
    if job.status != order.ending:
        yield "wrong_endings"
