"""How long the console's pages take over a million audit rows."""

import asyncio
import os
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import httpx2
from ruamel.yaml import YAML

from benchmarks.cluster import Cluster
from benchmarks.copies import grow

_SHOP = Path(__file__).parents[1] / "examples" / "shop"
_GOALS = (
    "Where is order A-1042?",
    "Is SKU-200 in stock?",
    "What's left on gift card GC-7001?",
    "Has order A-1042 been refunded?",
    "Where is my kettle?",
    "Send the invoice for A-1042",
    "Refund order A-1042",
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=1_000_000, help="audit rows")
    parser.add_argument("--requests", type=int, default=15, help="of each page")


def _pages(jobs: int) -> dict[str, str]:
    return {
        "jobs": "/jobs",
        "jobs_from_the_middle": f"/jobs?before={jobs // 2}",
        "jobs_by_status": "/jobs?status=waiting",
        "jobs_up_to_a_day_with_none": "/jobs?until=2000-01-01",
        "search_for_a_common_word": "/jobs?q=kettle",
        "search_that_finds_nothing": "/jobs?q=walrus",
        "inbox": "/",
        "inbox_poll": "/inbox/changes",
        "overview": "/overview",
    }


def _ms(browser: httpx2.Client, path: str) -> int:
    began = time.perf_counter()
    browser.get(path).raise_for_status()
    return round((time.perf_counter() - began) * 1000)


def measure(arguments: Namespace) -> dict[str, Any]:
    agent = YAML(typ="safe").load(_SHOP / "agent.yaml")
    agent |= {"python": [str(_SHOP / "tools.py")], "system1": {"examples": str(_SHOP / "examples.jsonl")}}
    del agent["system2"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHOP_DB"] = str(Path(scratch) / "shop.db")
        with Cluster(Path(scratch), agent) as cluster, cluster.client() as client:
            worker = cluster.ready(cluster.start_worker())
            for place, goal in enumerate(_GOALS):
                client.run(goal, id=f"ticket-{place}", context={"email": "customer1@example.com"})
            worker.kill()  # The copies have no workflows, so no worker may look for them.
            rows = asyncio.run(grow(cluster.services.database_url, arguments.rows))
            with httpx2.Client(base_url=cluster.url, trust_env=False, timeout=600) as browser:
                browser.post("/sign-in", data={"key": cluster.key})
                figures: dict[str, Any] = {"rows": rows}
                for name, path in _pages(rows["jobs"]).items():
                    times = [_ms(browser, path) for _ in range(arguments.requests)]
                    figures[name] = {"median_ms": statistics.median(times), "fastest_ms": min(times)}
                figures["csv_of_every_job_ms"] = _ms(browser, "/jobs.csv")
    return figures | {"load_average": round(os.getloadavg()[0], 1)}
