"""How long one tenant's short job takes while another tenant floods the only worker."""

import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import twogear
from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls

_TOOLS = """
import time
from pathlib import Path

import twogear

@twogear.tool(risk="low", effect="read", timeout="10m")
def look(slowly: bool) -> str:
    while slowly and not Path("released").exists():
        time.sleep(1)
    return "seen"
"""
_OPEN = "SELECT count(*) FROM jobs WHERE tenant = 'flood' AND ended_at IS NULL"
TINY = "--flood 3 --repeats 1 --burst --target inf"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--flood", type=int, default=300, help="the other tenant's jobs")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--target", type=float, default=3, help="the highest ratio that passes")
    parser.add_argument("--burst", action="store_true", help="then release them all at once")


def _plan(seen: Seen) -> Move:
    return answer("Done.") if seen.results else calls(("look", {"slowly": seen.goal == "slow"}))


def _seconds(client: twogear.Client) -> float:
    began = time.monotonic()
    if (job := client.run("quick")).status != "completed":
        raise RuntimeError(f"The short job is {job.status}.")
    return time.monotonic() - began


def measure(arguments: Namespace) -> dict[str, Any]:
    """The flood sits in a slow tool. Released as a burst, it keeps the worker and Temporal busy."""
    with tempfile.TemporaryDirectory() as folder, ScriptedLLM(_plan) as llm:
        (Path(folder) / "tools.py").write_text(_TOOLS, encoding="utf-8")
        agent = {
            "name": "fairness",
            "python": ["tools.py"],
            "system1": {"mode": "off"},
            "system2": {"model": "scripted", "base_url": llm.url},
        }
        with Cluster(Path(folder), agent) as cluster, cluster.client() as quiet:
            cluster.ready(cluster.start_worker())
            _seconds(quiet)
            alone = [_seconds(quiet) for _ in range(arguments.repeats)]
            key = cluster.key_for("flood", tenant="flood")
            with twogear.Client(cluster.url, key) as flood, ThreadPoolExecutor(4) as senders:
                list(senders.map(lambda _: flood.run("slow", detach=True), range(arguments.flood)))
            asked = -1
            while asked < (asked := len(llm.requests)):
                time.sleep(2)
            slow = [_seconds(quiet) for _ in range(arguments.repeats)]
            times = {"alone": alone, "beside_slow_tools": slow}
            if arguments.burst:
                (Path(folder) / "released").touch()
                time.sleep(1)
                times["beside_a_burst"] = [_seconds(quiet)]
                while cluster.value(_OPEN):
                    times["beside_a_burst"].append(_seconds(quiet))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    ratios = {
        name: round(seconds / medians["alone"], 1) for name, seconds in medians.items() if name != "alone"
    }
    return {
        "median_and_worst_seconds": {
            name: [round(medians[name], 2), round(max(times[name]), 2)] for name in times
        },
        "ratios": ratios,
        "passed": max(ratios.values()) <= arguments.target,
    }
