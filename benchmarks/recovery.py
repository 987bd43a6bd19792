"""How soon after a replacement is up the jobs of a killed worker go on."""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, calls

_TOOLS = """
import time
import twogear

@twogear.tool(risk="low", effect="read")
def read(seconds: float, nonce: int) -> None:
    time.sleep(seconds)

@twogear.tool()
def write(seconds: float, nonce: int) -> None:
    time.sleep(seconds)
"""
_BUSY_JOBS = 6
# Sending an LLM request again costs money, so a silent worker is waited for longer there.
_TARGET_SECONDS = {"read": 12, "write": 12, "busy": 20, "llm": 20}
TINY = "--kills 1 --goals write --slack 1000"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--goals", nargs="+", choices=_TARGET_SECONDS, default=list(_TARGET_SECONDS))
    parser.add_argument("--slack", type=float, default=0, help="seconds to add to each target")


def _plan(seen: Seen) -> Move:
    if seen.goal == "llm":
        time.sleep(60)
    seconds = 0 if seen.goal == "busy" else 25
    return calls(("write" if seen.goal == "write" else "read", {"seconds": seconds, "nonce": time.time_ns()}))


def measure(arguments: Namespace) -> dict[str, Any]:
    """The replacement is up before the kill, so none of the wait hides in its start-up."""
    goals = [goal for goal in arguments.goals for _ in range(_BUSY_JOBS if goal == "busy" else 1)]
    worst = dict.fromkeys(goals, 0.0)
    with tempfile.TemporaryDirectory() as folder, ScriptedLLM(_plan) as llm:
        (Path(folder) / "tools.py").write_text(_TOOLS, encoding="utf-8")
        agent = {
            "name": "recovery",
            "python": ["tools.py"],
            "system1": {"mode": "off"},
            "system2": {"model": "scripted", "base_url": llm.url},
            "budget": {"steps": 100_000, "tokens": 10**9},
        }
        with Cluster(Path(folder), agent) as cluster, cluster.client() as client:
            worker = cluster.ready(cluster.start_worker())
            for _ in range(arguments.kills):
                jobs = [client.run(goal, detach=True) for goal in goals]
                while "write" in goals and not cluster.value(
                    "SELECT count(*) FROM effects WHERE state = 'claimed'"
                ):
                    time.sleep(0.1)
                time.sleep(2)
                replacement = cluster.ready(cluster.start_worker())
                worker.kill()
                killed, worker = datetime.now(UTC), replacement
                before = {job.id: client.show(job.id).records for job in jobs}
                time.sleep(_TARGET_SECONDS["busy"] if "busy" in goals else 0)
                while any(client.show(job).records == records for job, records in before.items()):
                    time.sleep(0.5)
                for goal, job in zip(goals, jobs, strict=True):
                    client.cancel(job.id)
                    after = [record.at for record in client.audit_show(job.id) if record.at > killed]
                    # A busy job may be between workers at the kill, so its longest silence counts.
                    gaps = [later - at for at, later in zip([killed, *after], after, strict=False)]
                    worst[goal] = max(worst[goal], (max(gaps) if goal == "busy" else gaps[0]).total_seconds())
    return {
        "worst_seconds": {goal: round(seconds, 1) for goal, seconds in worst.items()},
        "passed": all(worst[goal] <= _TARGET_SECONDS[goal] + arguments.slack for goal in worst),
    }
