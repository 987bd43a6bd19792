"""What many waiting jobs cost a worker, and whether listings slow down as the audit grows."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx2
import psutil

import twogear
from benchmarks.cluster import Cluster
from benchmarks.copies import grow
from benchmarks.cpu import cpu_ms

TINY = "--waiting 3 --idle-seconds 1 --rows 12000 13000 --requests 1"
_FEWEST_TO_JUDGE = 5
"""With fewer requests or idle seconds, a figure is mostly noise."""
_MOST_MB = 600
_MOST_IDLE_PERCENT = 2.0
_MOST_SLOWDOWN = 1.5
_BATCH = 50
_STUCK_SECONDS = 120
_PAGE = 100
_TOOLS = """
import twogear

@twogear.tool(risk="high", effect="once")
async def refund(order_id: str) -> str:
    "Pay an order's price back."
    return order_id
"""
_EXAMPLES = (
    "Refund order A-1",
    "I want my money back for A-22",
    "Please pay back A-333",
    "A-4 needs a refund",
)
_AGENT = {
    "name": "refunds",
    "python": ["tools.py"],
    "system1": {"examples": "examples.jsonl", "mode": "active"},
    "playbooks": {
        "refund_order": {
            "description": "Refund an order",
            "inputs": {"order_id": {"pattern": r"A-\d+"}},
            "steps": [{"tool": "refund", "args": {"order_id": "{{inputs.order_id}}"}}],
        }
    },
    # Routing is not what is measured here, and every job is checked to wait for its approval.
    "policy": {"confidence_floor": {"low": 0.0}},
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--only", choices=("waiting", "listings"))
    parser.add_argument("--waiting", type=int, default=10_000, help="jobs that wait for approval")
    parser.add_argument("--idle-seconds", type=int, default=30)
    parser.add_argument(
        "--rows", type=int, nargs=2, default=[100_000, 1_000_000], help="audit rows to compare"
    )
    parser.add_argument("--requests", type=int, default=100, help="of each listing, at each size")


def measure(arguments: Namespace) -> dict[str, Any]:
    figures = {}
    if arguments.only != "listings":
        figures["waiting"] = _waiting(arguments.waiting, arguments.idle_seconds)
    if arguments.only != "waiting":
        figures["listings"] = _listings(arguments.rows, arguments.requests)
    return figures | {"passed": all(part["passed"] for part in figures.values())}


def _tell(news: str) -> None:
    print(news, file=sys.stderr, flush=True)


@contextmanager
def refund_cluster() -> Iterator[tuple[Cluster, twogear.Client, psutil.Process]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "tools.py").write_text(_TOOLS, encoding="utf-8")
        rows = (json.dumps({"text": text, "tool": "refund_order"}) for text in _EXAMPLES)
        (folder / "examples.jsonl").write_text("\n".join(rows), encoding="utf-8")
        with Cluster(folder, _AGENT) as cluster, cluster.client() as client:
            try:
                yield cluster, client, psutil.Process(cluster.ready(cluster.start_worker()).pid)
            except Exception:
                _tell((folder / "log").read_text(errors="replace")[-4000:])
                raise


def new_key(cluster: Cluster, name: str, *roles: str) -> str:
    options = [word for role in roles for word in ("--role", role)]
    return str(json.loads(cluster._start("keys", "create", name, *options).communicate()[0])["api_key"])


def park(client: twogear.Client, numbers: range) -> None:
    """Starts these jobs, and returns once none runs."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: client.run(f"Refund order A-{number}", detach=True), numbers))
    deadline = time.monotonic() + _STUCK_SECONDS
    while running := client.jobs(status="running", limit=1):
        if time.monotonic() > deadline:
            kinds = [record.kind for record in client.audit_show(running[0].id)]
            raise TimeoutError(
                f"{running[0].goal!r} still runs after {_STUCK_SECONDS} s. Its records: {kinds}"
            )
        time.sleep(0.1)


def _waiting(count: int, idle_seconds: int) -> dict[str, Any]:
    """Every job is a real one: started through the API, routed by System 1, and held at the gate."""
    with refund_cluster() as (cluster, client, worker):
        memory = {0: worker.memory_info().rss // 10**6}
        for first in range(0, count, _BATCH):
            park(client, range(first, parked := min(first + _BATCH, count)))
            memory[parked] = worker.memory_info().rss // 10**6
            if parked % 1000 == 0:
                _tell(f"{parked} jobs wait, and the worker holds {memory[parked]} MB")
        time.sleep(idle_seconds / 2)  # Temporal's timers for the last jobs are still due.
        pids = {"worker": worker.pid, "api": cluster.api.pid, **cluster.services.pids()}
        before = {name: cpu_ms(pid) for name, pid in pids.items()}
        time.sleep(idle_seconds)
        idle = {
            name: round((cpu_ms(pid) - before[name]) / idle_seconds / 10, 2) for name, pid in pids.items()
        }
        at_rest = worker.memory_info().rss // 10**6
        approvals = [item for item in client.inbox() if item.kind == "approval"]
        if len(approvals) != count:
            raise RuntimeError(f"{len(approvals)} of {count} jobs wait for approval.")
        # The oldest job left the worker's cache long ago, so this shows that it can still be woken.
        with twogear.Client(cluster.url, cluster.key_for("approver", "*")) as approver:
            began = time.perf_counter()
            woken = client.wait(approver.approve(approvals[0].id).id)
            wake_ms = (time.perf_counter() - began) * 1000
    highest = max(at_rest, *memory.values())
    return {
        "jobs": count,
        "worker_mb": {"with_no_job": memory[0], "with_all_waiting": at_rest, "highest_seen": highest},
        "idle_percent_of_a_core": idle,
        "approving_the_oldest": {"status": woken.status, "ms": round(wake_ms)},
        "passed": highest < _MOST_MB
        and (idle["worker"] < _MOST_IDLE_PERCENT or idle_seconds < _FEWEST_TO_JUDGE)
        and (woken.status, woken.usage.decided_by["system1"]) == ("completed", 1),
    }


def _listings(sizes: list[int], requests: int) -> dict[str, Any]:
    """Two stacks, one of each size, answer in turn, so that a busy machine slows both alike."""
    with ExitStack() as stack:
        apis, tables, listings = [], [], []
        for size in sizes:
            _tell(f"Copying jobs up to {size} audit rows")
            cluster, client, worker = stack.enter_context(refund_cluster())
            park(client, range(20))
            with twogear.Client(cluster.url, new_key(cluster, "ann")) as ann:
                for item in client.inbox()[5:]:
                    client.wait(ann.approve(item.id).id)
            worker.kill()  # The copies have no workflows, so no worker may look for them.
            tables.append(asyncio.run(grow(cluster.services.database_url, size)))
            headers = {"authorization": f"Bearer {cluster.key}"}
            apis.append(
                stack.enter_context(
                    httpx2.Client(base_url=f"{cluster.url}/api", headers=headers, trust_env=False)
                )
            )
            listings.append(_pages(client))
        times = {}
        for name in listings[0]:
            pairs = [
                [_timed(api, *pages[name]) for api, pages in zip(apis, listings, strict=True)]
                for _ in range(requests)
            ]
            small, large = map(statistics.median, zip(*pairs, strict=True))
            times[name] = {
                "median_ms": [round(small, 1), round(large, 1)],
                "ratio": round(large / small, 2),
                # Other work on the machine only adds time, so these tell noise from a slower query.
                "fastest_ms": [round(min(each), 1) for each in zip(*pairs, strict=True)],
            }
    return {
        "rows": {table: [each[table] for each in tables] for table in tables[0]},
        "method": "20 real jobs, a quarter of them waiting, copied in SQL; a page is 100 entries, over HTTP",
        **times,
        "passed": requests < _FEWEST_TO_JUDGE
        or all(each["ratio"] <= _MOST_SLOWDOWN for each in times.values()),
    }


def _pages(client: twogear.Client) -> dict[str, tuple[str, dict[str, str], int]]:
    """Each listing's path and query, and how many entries it must give."""
    items = client.inbox()
    middle = items[len(items) // 2]
    return {
        "jobs": ("/jobs", {}, _PAGE),
        "jobs_from_the_middle": ("/jobs", {"before": middle.job}, _PAGE),
        "waiting_jobs": ("/jobs", {"status": "waiting"}, _PAGE),
        "failed_jobs_of_which_there_are_none": ("/jobs", {"status": "failed"}, 0),
        "inbox": ("/inbox", {}, _PAGE),
        "inbox_from_the_middle": ("/inbox", {"after": middle.id}, _PAGE),
    }


def _timed(api: httpx2.Client, path: str, query: dict[str, str], expected: int) -> float:
    began = time.perf_counter()
    response = api.get(path, params=query | {"limit": str(_PAGE)})
    ms = (time.perf_counter() - began) * 1000
    if (listed := len(response.raise_for_status().json())) != expected:
        raise RuntimeError(f"{path} {query} listed {listed} entries, not {expected}. Are there too few rows?")
    return ms
