"""Whether ten times the context, goal, result or conversation costs at most 15 times the CPU and storage."""

import statistics
import tempfile
import uuid
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.cluster import Cluster
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls

_TOOLS = """
import twogear

@twogear.tool(risk="low", effect="read", trusted=["orders"])
async def find(count: int) -> dict:
    return {"orders": [{"id": f"A-{number}", "note": f"Parcel number {number}"} for number in range(count)]}

@twogear.tool(risk="low")
async def note(order: str) -> str:
    return "noted"
"""
_PLAYBOOK = {
    "description": "Note the order that the goal names.",
    "steps": [{"tool": "note", "args": {"order": {"pattern": r"A-\d+"}}}],
}
# As written, before Postgres compresses it.
_STORED = """
    SELECT (SELECT coalesce(sum(octet_length(audit::text)), 0) FROM audit)
        + (SELECT coalesce(sum(octet_length(body)), 0) FROM content)
        + (SELECT coalesce(sum(octet_length(body)), 0) FROM requests)
"""
TINY = "--orders 20 --turns 1 --repeats 1 --target inf"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--orders", type=int, default=1000, help="in the smaller context, goal and result")
    parser.add_argument("--turns", type=int, default=11, help="in the shorter conversation")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--target", type=float, default=15, help="the highest ratio of CPU that passes")


def _plan(seen: Seen) -> Move:
    kind, _, rest = seen.goal.partition(" ")
    note = calls(("note", {"order": "A-7"}))
    moves = {
        "context": [note],
        "goal": [calls(("note_order", {}))],
        "result": [calls(("find", {"count": int(rest) if rest.isdigit() else 0})), note],
    }.get(kind, [])
    return moves[len(seen.results)] if len(seen.results) < len(moves) else answer("Noted. " * 50)


def _cases(http: httpx2.Client) -> dict[str, Callable[[int], None]]:
    def run(goal: str, **context: Any) -> None:
        job = http.post("/api/jobs", params={"wait": 300}, json={"goal": goal, "context": context}).json()
        if job.get("status") != "completed":
            raise RuntimeError(f"The job did not complete: {str(job)[-1000:]}")

    def with_context(count: int) -> None:
        nested: Any = [{"id": f"A-{number}", "note": f"Parcel number {number}"} for number in range(count)]
        for _ in range(55):
            nested = {"within": nested}
        run("context", orders=nested)

    def converse(turns: int) -> None:
        body: dict[str, Any] = {}
        for _ in range(turns):
            body["input"] = "Hello, " + " ".join(uuid.uuid4().hex for _ in range(15))
            body["previous_response_id"] = (
                http.post("/v1/responses", json=body).raise_for_status().json()["id"]
            )

    return {
        "context": with_context,
        "goal": lambda count: run("goal " + ", ".join(f"A-{number}" for number in range(count))),
        "result": lambda count: run(f"result {count}"),
        "conversation": converse,
    }


def measure(arguments: Namespace) -> dict[str, Any]:
    """A whole job's CPU, in every process. The sizes take turns, and the median counts."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, ScriptedLLM(_plan) as llm:
        (Path(folder) / "tools.py").write_text(_TOOLS, encoding="utf-8")
        agent = {
            "name": "growth",
            "python": ["tools.py"],
            "system1": {"mode": "off"},
            "system2": {"model": "scripted", "base_url": llm.url},
            "playbooks": {"note_order": _PLAYBOOK},
            "budget": {"tokens": 10**9},
        }
        with Cluster(Path(folder), agent) as cluster:
            cluster.ready(cluster.start_worker())
            key = {"authorization": f"Bearer {cluster.key}"}
            with httpx2.Client(base_url=cluster.url, headers=key, timeout=400, trust_env=False) as http:
                for name, case in _cases(http).items():
                    case(2)
                    small = arguments.turns if name == "conversation" else arguments.orders
                    repeats = 1 if name == "conversation" else arguments.repeats
                    runs = [
                        [_cost(cluster, case, size) for size in (small, 10 * small)] for _ in range(repeats)
                    ]
                    figures[name] = {
                        unit: [round(statistics.median(run[size][unit] for run in runs)) for size in (0, 1)]
                        for unit in ("cpu_ms", "stored_bytes")
                    }
                    llm.requests.clear()
    ratios = {
        name: {unit: round(large / small, 1) for unit, (small, large) in costs.items()}
        for name, costs in figures.items()
    }
    passed = all(
        each["cpu_ms"] <= arguments.target and each["stored_bytes"] <= 15 for each in ratios.values()
    )
    return {"small_and_large": figures, "ratios": ratios, "passed": passed}


def _cost(cluster: Cluster, case: Callable[[int], None], size: int) -> dict[str, float]:
    stored, cpu = cluster.value(_STORED), cluster.cpu_ms()
    case(size)
    return {"cpu_ms": cluster.cpu_ms() - cpu, "stored_bytes": float(cluster.value(_STORED) - stored)}
