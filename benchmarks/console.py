"""Whether the console's pages, the auditor's query and the report slow down as the audit grows."""

import asyncio
import os
import statistics
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from typing import Any

import httpx2

import twogear
from benchmarks.copies import grow
from benchmarks.scale import new_key, park, refund_cluster

TINY = "--rows 2000 --waiting 40 --requests 1"
_MOST_SLOWDOWN = 2.0
_FEWEST_TO_JUDGE = 5
"""With fewer requests, a ratio is mostly noise."""
# Each address, and a text that shows that it gave what was asked for.
_BOUNDED = {
    "inbox_by_kind_and_tool": ("/?kind=approval&tool=refund", "Approve"),
    "inbox_expiring_first": ("/?order=expiry", "Approve"),
    "inbox_search_for_an_order": ("/?q=A-77", "Approve"),
    "inbox_search_that_finds_nothing": ("/?q=walrus", "No item matches"),
    "calls_by_tool_and_approver": ("/calls?tool=refund&approved_by=ann", "Succeeded"),
    "calls_by_an_approver_with_none": ("/calls?approved_by=nobody", "No call matches"),
    "calls_by_an_outcome_with_none": ("/calls?outcome=unknown", "No call matches"),
    "calls_on_days_with_none": ("/calls?until=2000-01-01", "No call matches"),
    "api_calls_by_an_approver_with_one": ("/api/audit/calls?approved_by=bob", '["bob"]'),
    "a_job_with_its_verification": ("/jobs/rare", "Verified"),
    "jobs": ("/jobs", "Refund order"),
}
# These read one row for each job, or search 20,000 jobs.
_GROWING = {
    "report": ("/api/report", "completed"),
    "overview_of_a_year": ("/overview?period=1y", "Who decided"),
    "job_search_that_finds_nothing": ("/jobs?q=walrus", "No "),
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000, help="audit rows; the other stack has a tenth")
    parser.add_argument("--waiting", type=int, default=10_000, help="items that wait")
    parser.add_argument("--requests", type=int, default=15, help="of each page, at each size")


def _stack(held: ExitStack, rows: int, waiting: int) -> tuple[httpx2.Client, dict[str, int]]:
    cluster, client, worker = held.enter_context(refund_cluster())
    ann, bob = (
        held.enter_context(twogear.Client(cluster.url, new_key(cluster, name))) for name in ("ann", "bob")
    )
    park(client, range(4))
    for item in client.inbox()[2:]:
        client.wait(ann.approve(item.id).id)
    client.wait(bob.approve(client.run("Refund order A-99", id="rare").pending[0].id).id)
    client.run("Refund order A-77", id="rare-and-waiting")
    worker.kill()  # The copies have no workflows, so no worker may look for them.
    sizes = asyncio.run(grow(cluster.services.database_url, rows, waiting, spare="rare"))
    headers = {"authorization": f"Bearer {cluster.key}"}
    browser = held.enter_context(
        httpx2.Client(base_url=cluster.url, headers=headers, trust_env=False, timeout=600)
    )
    browser.post("/sign-in", data={"key": new_key(cluster, "cy", "finance")})
    return browser, sizes


def _ms(browser: httpx2.Client, path: str, sign: str) -> float:
    began = time.perf_counter()
    if sign not in browser.get(path).raise_for_status().text:
        raise RuntimeError(f"{path} does not show {sign!r}.")
    return (time.perf_counter() - began) * 1000


def measure(arguments: Namespace) -> dict[str, Any]:
    """Two stacks answer in turn, so that a busy machine slows both alike."""
    figures: dict[str, Any] = {}
    with ExitStack() as held:
        stacks = [_stack(held, arguments.rows // part, arguments.waiting // part) for part in (10, 1)]
        for name, page in (_BOUNDED | _GROWING).items():
            requests = arguments.requests if name in _BOUNDED else min(arguments.requests, 3)
            pairs = [[_ms(browser, *page) for browser, _ in stacks] for _ in range(requests + 1)][1:]
            small, large = map(statistics.median, zip(*pairs, strict=True))
            figures[name] = {"median_ms": [round(small), round(large)], "ratio": round(large / small, 2)}
    return {
        "rows": {table: [sizes[table] for _, sizes in stacks] for table in stacks[0][1]},
        **figures,
        "load_average": round(os.getloadavg()[0], 1),
        "passed": arguments.requests < _FEWEST_TO_JUDGE
        or all(figures[name]["ratio"] <= _MOST_SLOWDOWN for name in _BOUNDED),
    }
