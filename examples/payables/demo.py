"""Lets the schedule start a payment run, and plays the warehouse and the two approvers."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import twogear
from twogear.testing import local_stack

INVOICES = 50
EVERY_TWO_SECONDS = "*/2 * * * * *"


def until(probe: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 300
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise SystemExit("The demo stopped: the jobs made no progress for five minutes.")
        time.sleep(0.5)
    return found


def first_run(client: twogear.Client) -> Any:
    return until(lambda: next((job for job in client.jobs() if len(job.children) == INVOICES), None))


def deliver(client: twogear.Client, children: Sequence[str]) -> None:
    for child in children:
        client.send(child, "delivery", {"complete": True}, id="delivery-note")


def see_through(client: twogear.Client, run: str, approvers: Mapping[str, twogear.Client]) -> Any:
    def approve_and_look() -> Any:
        for item in client.inbox():
            for name, approver in approvers.items():
                if item.kind == "approval" and name not in item.approved_by:
                    approver.approve(item.id)
                    print(f"{name} approves: {item.summary}")
        return (job := client.show(run)).ended_at and job

    return until(approve_and_look)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"PAYABLES_DB": f"{scratch}/payables.db", "PAYABLES_CRON": EVERY_TWO_SECONDS}
        with local_stack(Path(__file__).parent) as client:
            approvers = {name: client.person(name, roles=["finance"]) for name in ("treasurer", "controller")}
            run = first_run(client)
            print(
                f"The schedule has started {run.id}, with {len(run.children)} children that wait for deliveries."
            )
            deliver(client, run.children)
            run = see_through(client, run.id, approvers)
            for child in map(client.show, run.children):
                if child.status != "completed":
                    print(f"{child.id} has {child.status}. {child.error}")
            print(f"The run has {run.status}: {run.result}. Its audit verifies: {client.audit_verify().ok}.")


if __name__ == "__main__":
    main()
