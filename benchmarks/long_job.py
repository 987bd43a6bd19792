"""Whether a step costs the same at the end of a long job as near its start."""

import itertools
import statistics
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls

TINY = "--steps 20"
_STEPS_TO_SHOW_GROWTH = 1000
_TOOLS = """
import twogear

@twogear.tool(risk="low", effect="read")
async def look(number: int) -> int:
    return number
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=5000)


def measure(arguments: Namespace) -> dict[str, Any]:
    """Each step is a planner turn and a call. The worker's CPU time and memory are read as it goes."""
    numbers, tenth = itertools.count(1), arguments.steps // 10
    samples: list[tuple[float, int]] = []

    def plan(seen: Seen) -> Move:
        llm.requests.clear()
        if (number := next(numbers)) % tenth == 0:
            samples.append((sum(worker.cpu_times()[:2]), worker.memory_info().rss))
        return calls(("look", {"number": number})) if number < arguments.steps else answer("Done.")

    with tempfile.TemporaryDirectory() as folder, ScriptedLLM(plan) as llm:
        (Path(folder) / "tools.py").write_text(_TOOLS, encoding="utf-8")
        agent = {
            "name": "long",
            "python": ["tools.py"],
            "system1": {"mode": "off"},
            "system2": {"model": "scripted", "base_url": llm.url},
            "budget": {"steps": arguments.steps, "tokens": 10**9, "time": "2h"},
        }
        with Cluster(Path(folder), agent) as cluster, cluster.client() as client:
            worker = psutil.Process(cluster.ready(cluster.start_worker()).pid)
            job = client.run("Count")
            times = [record.at for record in client.audit_show(job.id) if record.kind == "result"]
            verified = client.audit_verify().ok
    wall = [(later - at).total_seconds() * 1000 for at, later in itertools.pairwise(times)]
    cpu = [(later[0] - sample[0]) * 1000 / tenth for sample, later in itertools.pairwise(samples)]
    return {
        "status": job.status,
        "steps": job.usage.steps,
        "second_and_last_tenth": {
            "median_step_ms": [
                round(statistics.median(part), 1) for part in (wall[tenth : 2 * tenth], wall[-tenth:])
            ],
            "worker_cpu_ms_a_step": [round(cpu[0], 1), round(cpu[-1], 1)],
            "worker_mb": [samples[1][1] // 2**20, samples[-1][1] // 2**20],
        },
        "passed": job.status == "completed"
        and verified
        and (arguments.steps < _STEPS_TO_SHOW_GROWTH or cpu[-1] <= 1.25 * cpu[0]),
    }
