"""A stream of BANKING77 requests as whole jobs, through Temporal and Postgres, from no examples."""

import os
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import twogear
from benchmarks.stream import figures_of, stream_of
from tests.support.scripted_llm import Move, ScriptedLLM, Seen, answer, calls


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds banking77/")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(split="test", shift=None, planner_error=0.0)


def _tool(name: str, description: str) -> Callable[[], str]:
    @twogear.tool(name=name, description=description, risk="low", effect="read", reply="{{result}}")
    def look_up() -> str:
        return name

    return look_up


def measure(arguments: Namespace) -> dict[str, Any]:
    stream = stream_of("banking77", arguments.seed, arguments)
    truth = {row.text: row.tool or "" for row in stream.truth}

    def plan(seen: Seen) -> Move:
        llm.requests.clear()  # Thousands of them, each with every tool, would fill the memory.
        return answer("There you are.") if seen.results else calls((truth[seen.goal], {}))

    with tempfile.TemporaryDirectory() as home, ScriptedLLM(plan) as llm:
        os.environ["TWOGEAR_HOME"] = home
        agent = twogear.Agent(
            "banking",
            tools=[_tool(tool.name, tool.descriptor.description) for tool in stream.tools],
            system1={"promote": "auto"},
            system2={"model": "scripted", "base_url": llm.url},
        )
        with twogear.Client(agent=agent) as client, ThreadPoolExecutor(4) as callers:
            right: list[bool | None] = []
            for job in callers.map(client.run, [row.text for row in stream.truth]):
                right.append(job.output == truth[job.goal or ""] if job.completed_by == "code" else None)
                assert job.status == "completed", job
                if not len(right) % 250:
                    print(f"{len(right)} jobs, {len(right) - right.count(None)} by System 1", file=sys.stderr)
            champion, verified = client.learning().champion, client.audit_verify().ok
    assert champion is not None
    figures: dict[str, Any] = figures_of(right) | {
        "assurance": champion.assurance,
        "audit_verified": verified,
    }
    return figures | {"passed": verified and champion.promoted and figures["wrong"] <= 0.05}
