"""What the gate adds to an allowed read: through /mcp and /api/calls, beside a direct call and a one-step job.

All four call the same tool of the same MCP server, one call at a time, in interleaved rounds. CPU is that of
every server process: the tool's, and unless the call is direct, the API, the worker, Temporal and Postgres.
"""

import asyncio
import json
import os
import secrets
import socket
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
import mcp
import numpy as np
from mcp.client.streamable_http import streamable_http_client

import twogear
from benchmarks.cluster import Cluster
from benchmarks.cpu import cpu_ms
from twogear.cli.init import write_starter
from twogear.launch.embedded.process import pick_ports

_SERVER = """
import sys
from mcp.server import MCPServer

server = MCPServer("orders", log_level="WARNING")

@server.tool()
def get_order(order_id: str) -> dict[str, str]:
    "Look up where an order is."
    return {"id": order_id, "status": "delivered"}

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""
_ARGS = {"order_id": "A-1042"}

Read = Callable[[], Awaitable[str]]

TINY = "--rounds 1 --calls 2 --session 2"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--calls", type=int, default=10, help="of each kind in a round, as one session")
    parser.add_argument("--session", type=int, default=300, help="the calls of the long session")


def _agent(folder: Path, tool_url: str, steps: int) -> dict[str, Any]:
    write_starter(folder)
    examples = folder / "examples.jsonl"
    rows = [json.loads(line) for line in examples.read_text(encoding="utf-8").splitlines()]
    kept = [row if row["tool"] == "get_order" else {"text": row["text"], "tool": None} for row in rows]
    examples.write_text("\n".join(map(json.dumps, kept)), encoding="utf-8")
    rules = {"risk": "low", "effect": "read", "args": {"order_id": {"pattern": r"A-\d+"}}}
    return {
        "name": "orders",
        "system1": {"examples": examples.name, "sample": 0},
        "mcp": {"orders": {"url": tool_url}},
        "tools": {"get_order": rules | {"reply": "It is {{result.status}}."}},
        "budget": {"steps": steps},
    }


@asynccontextmanager
async def _over_mcp(url: str, key: str) -> AsyncIterator[Read]:
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as client,
    ):
        await client.list_tools()

        async def read() -> str:
            return str((await client.call_tool("get_order", _ARGS)).content)

        yield read


@asynccontextmanager
async def _over_the_api(cluster: Cluster, *, as_job: bool) -> AsyncIterator[Read]:
    async with twogear.AsyncClient(cluster.url, cluster.key) as client:
        session = secrets.token_hex(8)

        async def read() -> str:
            if as_job:
                return str((await client.run("Where is order A-1042?")).output)
            return str((await client.call("get_order", _ARGS, session=session)).result)

        yield read


async def _compare(cluster: Cluster, tool_url: str, pids: list[int], options: Namespace) -> dict[str, Any]:
    ways: dict[str, Callable[[], AbstractAsyncContextManager[Callable[[], Awaitable[str]]]]] = {
        "direct": lambda: _over_mcp(tool_url, "none"),
        "mcp": lambda: _over_mcp(f"{cluster.url}/mcp/orders?wait=60", cluster.key),
        "api_calls": lambda: _over_the_api(cluster, as_job=False),
        "one_step_job": lambda: _over_the_api(cluster, as_job=True),
    }
    cpu: dict[str, list[float]] = {name: [] for name in ways}
    waits: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(options.rounds + 1):
        for name, opened in ways.items():
            working = pids[:1] if name == "direct" else pids
            async with opened() as read:
                before, took = sum(map(cpu_ms, working)), []
                for _ in range(options.calls):
                    began, told = time.perf_counter(), await read()
                    took.append((time.perf_counter() - began) * 1000)
                    if "delivered" not in told:
                        raise RuntimeError(f"{name} answered {told}")
                await asyncio.sleep(0.2)  # A workflow closes a moment after its job has answered.
                if number:  # The first round warms up.
                    cpu[name].append((sum(map(cpu_ms, working)) - before) / options.calls)
                    waits[name] += took
    return {
        name: {
            "cpu_ms": round(float(np.median(cpu[name])), 1),
            **{f"p{rank}_ms": round(float(np.percentile(waits[name], rank)), 1) for rank in (50, 99)},
        }
        for name in ways
    }


async def _long_session(cluster: Cluster, pids: list[int], options: Namespace) -> float:
    """The CPU of a call late in a long session over that of one early in a new session, taken in turns."""
    ratios = []
    async with _over_the_api(cluster, as_job=False) as late:
        for _ in range(options.session):
            await late()
        for _ in range(max(1, min(options.rounds, options.session // options.calls, 10))):
            used = []
            async with _over_the_api(cluster, as_job=False) as early:
                for read in (late, early):
                    before = sum(map(cpu_ms, pids))
                    for _ in range(options.calls):
                        await read()
                    await asyncio.sleep(0.2)
                    used.append(sum(map(cpu_ms, pids)) - before)
            ratios.append(used[0] / used[1])
    return round(float(np.median(ratios)), 2)


def measure(arguments: Namespace) -> dict[str, Any]:
    (port,) = pick_ports(1)
    tool_url = f"http://127.0.0.1:{port}/mcp"
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(
            Path(folder), _agent(Path(folder), tool_url, max(arguments.calls, arguments.session) * 2)
        ) as cluster,
    ):
        server = cluster.start_other([sys.executable, "-c", _SERVER, str(port)], dict(os.environ))
        while server.poll() is None and not _listens(port):
            time.sleep(0.1)
        worker = cluster.ready(cluster.start_worker())
        pids = [server.pid, cluster.api.pid, worker.pid, *cluster.services.pids().values()]
        figures = asyncio.run(_compare(cluster, tool_url, pids, arguments))
        long_session = asyncio.run(_long_session(cluster, pids, arguments))
    job = figures["one_step_job"]["cpu_ms"]
    return figures | {
        "calls_of_each": arguments.rounds * arguments.calls,
        "ratios": {f"{name}_read": round(figures[name]["cpu_ms"] / job, 2) for name in ("mcp", "api_calls")}
        | {"long_session": long_session},
    }


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
