"""How many real requests finish on System 1 alone, and how many of those on the wrong tool."""

import json
import os
import random
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

import twogear


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds banking77/")
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _tool(name: str, description: str) -> Callable[[], str]:
    @twogear.tool(name=name, description=description, risk="low", effect="read", reply="{{result}}")
    def answer() -> str:
        return name

    return answer


def measure(arguments: Namespace) -> dict[str, Any]:
    folder, draw = arguments.data / "banking77", random.Random(arguments.seed)
    tools, train = (
        json.loads((folder / "tools.json").read_text(encoding="utf-8")),
        _rows(folder / "train.jsonl"),
    )
    examples = [
        row for tool in tools for row in draw.sample([r for r in train if r["tool"] == tool["name"]], 10)
    ]
    requests = draw.sample(_rows(folder / "test.jsonl"), arguments.jobs)
    agent = twogear.Agent(
        "banking",
        tools=[_tool(tool["name"], tool["description"]) for tool in tools],
        system1={"examples": examples},
    )
    with tempfile.TemporaryDirectory() as home:
        os.environ["TWOGEAR_HOME"] = home
        with twogear.Client(agent=agent) as client, ThreadPoolExecutor(8) as callers:
            client.run("A first job, which starts the services")
            began = time.perf_counter()
            running = callers.map(lambda row: client.run(row["text"]), requests)
            jobs = list(track(running, "Jobs", total=len(requests), console=Console(stderr=True)))
            seconds = time.perf_counter() - began
            decisions = [next(r for r in client.audit_show(job.id) if r.kind == "decision") for job in jobs]
            verified = client.audit_verify().ok
    finished = [(job, row) for job, row in zip(jobs, requests, strict=True) if job.status == "completed"]
    wrong = sum(job.output != row["tool"] for job, row in finished)
    escalated = [job.pending[0] for job in jobs if job.pending and job.pending[0].kind == "escalation"]
    share, error = len(finished) / len(jobs), wrong / max(len(finished), 1)
    return {
        "jobs": len(jobs),
        "finished_on_system1": len(finished),
        "wrong_tool": wrong,
        "escalated": dict(Counter(item.reason for item in escalated)),
        "system1_share": round(share, 4),
        "system1_error": round(error, 4),
        "decision_p50_ms": statistics.median(record.data["latency_ms"] for record in decisions),
        "jobs_per_second": round(len(jobs) / seconds, 1),
        "audit_verified": verified,
        "passed": share >= 0.6 and error <= 0.05 and len(finished) + len(escalated) == len(jobs) and verified,
    }
