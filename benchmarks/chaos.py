"""Payments while workers, the API, Temporal, Postgres and MCP servers are killed at random.

The bank's own ledger is the judge. The seed fixes the jobs, the answers and the order of kills; what each
kill interrupts still depends on timing.
"""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import twogear
from benchmarks import bank
from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls
from twogear.engine.errors import Conflict, Unavailable
from twogear.schemas.api import Item

VICTIMS = ("worker", "worker", "bank", "bank", "postgres", "temporal", "api")
CALL_SECONDS = 8
_LOST_AFTER_SECONDS = 240


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=4.0, help="mean seconds between kills")


@dataclass(frozen=True)
class Order:
    reference: str
    tool: str
    asked: int
    approved: int | None


def _agent(llm_url: str, ledger: Path) -> dict[str, Any]:
    check = {"tool": "is_paid", "args": {"reference": "{{args.reference}}"}, "done_if": "result"}
    return {
        "name": "chaos",
        "system1": {"mode": "off"},
        "system2": {"model": "scripted", "base_url": llm_url},
        "mcp": {"bank": {"command": ["python", bank.__file__, str(ledger)], "timeout": CALL_SECONDS}},
        "tools": {
            "is_paid": {"risk": "low", "effect": "read", "retries": 5},
            "pay": {"risk": "high", "retries": 5},
            "pay_checked": {"risk": "high", "retries": 5, "check": check},
            "pay_keyed": {"risk": "high", "retries": 5, "effect": "idempotent"},
        },
    }


def _plan(seen: Seen) -> Move:
    tool, reference, cents = seen.goal.split()
    moves = [
        calls(("is_paid", {"reference": reference})),
        calls((tool, {"reference": reference, "cents": int(cents)})),
    ]
    return moves[len(seen.results)] if len(seen.results) < len(moves) else answer(seen.results[-1])


def _paid(ledger: Path, reference: str) -> list[int]:
    with bank.connect(ledger) as payments:
        return [
            row[0] for row in payments.execute("SELECT cents FROM payments WHERE reference = ?", (reference,))
        ]


def _decide(client: twogear.Client, order: Order, item: Item, ledger: Path) -> None:
    if item.kind == "unknown_outcome":
        # As a careful person would: let the call finish, then look in the bank's books.
        if not _paid(ledger, order.reference):
            time.sleep(CALL_SECONDS)
        client.resolve(item.id, "done" if _paid(ledger, order.reference) else "retry")
    elif order.approved is None:
        client.reject(item.id)
    else:
        client.approve(item.id, args={"cents": order.approved})


def _see_through(client: twogear.Client, order: Order, ledger: Path) -> str:
    deadline, started = time.monotonic() + _LOST_AFTER_SECONDS, False
    while time.monotonic() < deadline:
        with suppress(Unavailable, Conflict):
            if not started:
                client.run(f"{order.tool} {order.reference} {order.asked}", id=order.reference, detach=True)
                started = True
            job = client.show(order.reference)
            if job.ended_at:
                return job.status
            for item in job.pending:
                _decide(client, order, item, ledger)
        time.sleep(0.5)
    return "lost"


class Saboteur(threading.Thread):
    def __init__(self, cluster: Cluster, draw: random.Random, pause: float) -> None:
        super().__init__()
        self._cluster, self._draw, self._pause = cluster, draw, pause
        self._workers = [cluster.ready(worker) for worker in (cluster.start_worker(), cluster.start_worker())]
        self.kills: Counter[str] = Counter()
        self.done, self.struck_all = threading.Event(), threading.Event()

    def run(self) -> None:
        while True:
            for victim in self._draw.sample(VICTIMS, len(VICTIMS)):
                if self.done.wait(self._draw.uniform(0, 2 * self._pause)):
                    return
                self.kills[victim] += self._kill(victim, self._draw.randrange(2))
                if all(self.kills[each] for each in VICTIMS):
                    self.struck_all.set()

    def _kill(self, victim: str, which: int) -> bool:
        cluster, worker = self._cluster, self._workers[which]
        if victim == "worker":
            worker.kill()
            self._workers[which] = cluster.ready(cluster.start_worker())
        elif victim == "api":
            cluster.api.kill()
            cluster.api.wait()
            cluster.api = cluster.ready(cluster.start_api())
        elif victim == "bank":
            servers = [child for each in self._workers for child in psutil.Process(each.pid).children()]
            for server in servers:
                with suppress(psutil.NoSuchProcess):
                    server.kill()
            return bool(servers)
        else:
            os.kill(cluster.services.pids()[victim], signal.SIGKILL)
            time.sleep(0.5)
            cluster.services.revive()
        return True


def _orders(draw: random.Random, count: int) -> list[Order]:
    orders = []
    for number in range(count):
        cents, tool = draw.randrange(100, 9999), draw.choice(("pay", "pay_checked", "pay_keyed"))
        orders.append(
            Order(f"order-{number}", tool, cents, draw.choice((cents, cents, cents, cents // 2, None)))
        )
    return orders


def measure(arguments: Namespace) -> dict[str, Any]:
    draw = random.Random(arguments.seed)
    orders, began = _orders(draw, arguments.jobs), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ScriptedLLM(_plan) as llm:
        ledger = Path(folder) / "ledger.db"
        with Cluster(Path(folder), _agent(llm.url, ledger)) as cluster, cluster.client() as client:
            saboteur = Saboteur(cluster, draw, arguments.pause)

            def handle(order: Order) -> str:
                # However fast the machine, every kind of kill comes before the last job.
                if order is orders[-1]:
                    saboteur.struck_all.wait(_LOST_AFTER_SECONDS)
                return _see_through(client, order, ledger)

            saboteur.start()
            try:
                with ThreadPoolExecutor(40) as people:
                    statuses: Counter[str] = Counter()
                    for status in people.map(handle, orders):
                        statuses[status] += 1
                        if statuses.total() % 50 == 0:
                            print(f"{statuses.total()} jobs, {saboteur.kills.total()} kills", file=sys.stderr)
            finally:
                saboteur.done.set()
                saboteur.join()
            verification = client.audit_verify()
            results = [r.data for o in orders for r in client.audit_show(o.reference) if r.kind == "result"]
        books = [(order, _paid(ledger, order.reference)) for order in orders]
    faults = {
        "repeated_payments": sum(len(paid) > 1 for _, paid in books),
        "unapproved_payments": sum(cents != order.approved for order, paid in books for cents in paid),
        "approved_but_unpaid": sum(order.approved is not None and not paid for order, paid in books),
        "jobs_not_completed": len(orders) - statuses["completed"],
        "chains_not_verified": len(orders) - (verification.jobs if verification.ok else 0),
    }
    return {
        "jobs": len(orders),
        "payments": sum(len(paid) for _, paid in books),
        "kills": dict(saboteur.kills),
        "unknown_outcomes": dict(Counter(data["doubt"] for data in results if data["outcome"] == "unknown")),
        **faults,
        "seconds": round(time.monotonic() - began),
        "passed": not any(faults.values()),
    }
