"""The CPU cost of a job with many children, and what jobs that wait on timers cost a worker."""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import psutil

import twogear
from benchmarks.cluster import Cluster
from benchmarks.cpu import cpu_ms

_TOOLS = """
import twogear

@twogear.tool(risk="low")
async def book(number: int) -> int:
    return number
"""
_NUMBER = {"number": {"type": "integer"}}
_FAN_OUT = {"playbook": "child", "for_each": "{{inputs.numbers}}", "parallel": 10, "max_items": 10_000}
_PLAYBOOKS: dict[str, dict[str, Any]] = {
    "child": {"inputs": _NUMBER, "steps": [{"tool": "book", "args": {"number": "{{inputs.number}}"}}]},
    "parent": {
        "inputs": {"numbers": {"type": "array"}},
        "steps": [_FAN_OUT | {"inputs": {"number": "{{item}}"}}],
    },
    "sleeper": {"steps": [{"wait": "1d"}, {"tool": "book", "args": {"number": 0}}]},
}
_IDLE_SECONDS = 10
TINY = "--children 1 --timers 3 --idle inf"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--children", type=int, default=100, help="of the smaller parent; 0 leaves parents out"
    )
    parser.add_argument("--timers", type=int, default=10_000, help="0 leaves them out")
    parser.add_argument("--idle", type=float, default=0.02, help="the share of a core that timers may add")


def _parents(cluster: Cluster, client: twogear.Client, children: int) -> dict[str, Any]:
    costs = []
    for count in (2, children, 10 * children):
        before = cluster.cpu_ms()
        job = client.run(playbook="parent", inputs={"numbers": list(range(count))}, detach=True)
        while cluster.value("SELECT EXISTS (SELECT FROM jobs WHERE ended_at IS NULL)"):
            time.sleep(1)
        costs.append(round((cluster.cpu_ms() - before) / 1000, 1))
        if (job := client.show(job.id)).status != "completed" or len(job.children) != count:
            raise RuntimeError(f"The parent of {count} is {job.status}, with {len(job.children)} children.")
    ratio = round(costs[2] / costs[1], 1)
    return {
        "children": [children, 10 * children],
        "cpu_seconds": costs[1:],
        "ratio": ratio,
        "passed": ratio <= 12,
    }


def _sleepers(
    cluster: Cluster, client: twogear.Client, worker: int, timers: int, idle: float
) -> dict[str, Any]:
    def share_of_a_core() -> float:
        before = cpu_ms(worker)
        time.sleep(seconds := min(_IDLE_SECONDS, timers / 10))
        return round((cpu_ms(worker) - before) / 1000 / seconds, 3)

    without = share_of_a_core()
    for _ in range(timers):
        client.run(playbook="sleeper", inputs={}, detach=True)
    while cluster.value("SELECT count(*) FROM jobs WHERE held = 'timer'") < timers:
        time.sleep(1)
    time.sleep(2)
    busy, megabytes = share_of_a_core(), psutil.Process(worker).memory_info().rss // 2**20
    return {
        "timers": timers,
        "worker_share_of_a_core_without_and_with": [without, busy],
        "worker_mb": megabytes,
        "passed": busy <= without + idle and megabytes < 600,
    }


def measure(arguments: Namespace) -> dict[str, Any]:
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tools.py").write_text(_TOOLS, encoding="utf-8")
        agent = {
            "name": "families",
            "python": ["tools.py"],
            "system1": {"mode": "off"},
            "playbooks": {name: {"description": name, **playbook} for name, playbook in _PLAYBOOKS.items()},
            "budget": {"steps": 100_000, "time": "2h"},
        }
        with Cluster(Path(folder), agent) as cluster, cluster.client() as client:
            worker = cluster.ready(cluster.start_worker())
            if arguments.children:
                figures["parents"] = _parents(cluster, client, arguments.children)
            if arguments.timers:
                figures["sleepers"] = _sleepers(cluster, client, worker.pid, arguments.timers, arguments.idle)
    return figures | {"passed": all(part["passed"] for part in figures.values())}
