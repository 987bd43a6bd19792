"""Replay of a long history of real jobs, with Temporal stopped: whether it all reproduces, and in what memory."""

import os
import random
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from rich.console import Console
from rich.progress import Progress

import twogear
from benchmarks.shop_stream import SHOP
from twogear.schemas.api import AuditRecord

_ITEMS = ("mug", "kettle")
_REQUESTS = (
    "Where is order A-{order}?",
    "Has order A-{order} been refunded?",
    "Is SKU-{sku}00 in stock?",
    "Where is my {item}?",
    "Has the {item} shipped yet? I ordered it {days} days ago.",
    "Refund order A-{order}",
    "I want to return the {item}",
    "Do you open on day {days} of the month?",
)
_JOBS_AT_ONCE = 100
_DECISIONS_TO_SHOW_GROWTH = 1000
TINY = "--decisions 8"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--decisions", type=int, default=10_000, help="at least so many, verdicts included")


def _fill_history(decisions: int) -> None:
    draw = random.Random(0)

    def request() -> str:
        values = {"order": draw.randint(1042, 1048), "sku": draw.randint(1, 5), "days": draw.randint(2, 28)}
        return draw.choice(_REQUESTS).format(item=draw.choice(_ITEMS), **values)

    def count(record: AuditRecord) -> None:
        if record.kind in ("decision", "verdict"):
            progress.advance(bar)

    with (
        Progress(console=Console(stderr=True)) as progress,
        twogear.Client(agent=SHOP, on_record=count) as client,
        ThreadPoolExecutor(8) as callers,
    ):
        bar = progress.add_task("Running jobs", total=decisions)
        run = partial(client.run, context={"email": "customer1@example.com"})
        run(request())  # Alone, since it starts the services.
        while not progress.finished:
            list(callers.map(run, [request() for _ in range(min(_JOBS_AT_ONCE, decisions))]))


def _replay(under: Path | None) -> dict[str, Any]:
    """In a new process, which holds the API and the client, and has never held a worker."""
    memory: list[tuple[int, float]] = []
    with twogear.Client() as client, Progress(console=Console(stderr=True)) as progress:
        bar = progress.add_task("Replay")

        def sample(decisions: int, jobs: int, total: int) -> None:
            progress.update(bar, completed=jobs, total=total)
            memory.append((decisions, psutil.Process().memory_info().rss / 2**20))

        report = client.report()
        began = time.perf_counter()
        result = client.replay(under, on_progress=sample)
        seconds = time.perf_counter() - began
    return {
        "jobs": result.jobs,
        "decisions": result.decisions,
        "by_system1": report.latency["system1"].count,
        "changed": len(result.changed),
        "skipped": result.skipped,
        "seconds": round(seconds, 1),
        "progress_reports": len(memory),
        "rss_mib": {
            f"{share:.0%}": round(next(rss for done, rss in memory if done >= share * result.decisions), 1)
            for share in (0.1, 0.5, 1.0)
        },
    }


def _apart(work: Any, *values: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *values).result()


def measure(arguments: Namespace) -> dict[str, Any]:
    for name in list(os.environ):
        if name.startswith(("TWOGEAR_", "LLM_")) and name != "TWOGEAR_CACHE":
            del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o711)  # Under root, Postgres runs as another user.
        os.environ.update(TWOGEAR_HOME=f"{scratch}/home", SHOP_DB=f"{scratch}/shop.db")
        _fill_history(arguments.decisions)
        ways = {"recorded_versions": _apart(_replay, None), "agent_file": _apart(_replay, SHOP)}
    return ways | {
        "passed": all(
            way["decisions"] >= arguments.decisions
            and not (way["changed"] or way["skipped"])
            and (
                way["decisions"] < _DECISIONS_TO_SHOW_GROWTH
                or way["rss_mib"]["100%"] <= 1.05 * way["rss_mib"]["10%"]
            )
            for way in ways.values()
        )
    }
