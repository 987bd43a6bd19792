"""An MCP server whose tools misbehave on request. With a port as its argument it serves HTTP."""

import os
import sys
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import anyio
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, InputRequiredResult
from pydantic import BaseModel

server = MCPServer("desk", log_level="CRITICAL")


class Verdict(BaseModel):
    result: str


def note(line: str) -> None:
    with Path("calls.log").open("a") as log:
        log.write(f"{line}\n")


@server.tool()
async def pid() -> int:
    return os.getpid()


@server.tool()
async def echo(value: Any) -> dict[str, Any]:
    return {"value": value}


@server.tool()
async def verdict() -> Verdict:
    return Verdict(result="fine")


@server.tool(structured_output=False)
async def say(text: str, times: int = 1) -> str:
    return text * times


@server.tool()
async def pay(cents: int, idempotency_key: str, context: Context) -> dict[str, Any]:
    return {"key": idempotency_key, "meta": dict(context.request_context.meta or {})}


@server.tool()
async def transfer(amount: Decimal) -> str:
    note(f"transferred {amount}")
    return str(amount)


@server.tool()
async def answer(result: dict[str, Any]) -> CallToolResult:
    return CallToolResult.model_validate(result)


@server.tool()
async def crawl(reports: int, context: Context) -> str:
    for done in range(reports):
        await context.report_progress(done, reports)
        await anyio.sleep(0.05)
    return "done"


@server.tool()
async def fail(message: str) -> str:
    raise ToolError(message)


@server.tool()
async def wait_for(name: str) -> int:
    note(f"waiting for {name}")
    while not Path(name).exists():
        await anyio.sleep(0.01)
    return os.getpid()


@server.tool()
async def freeze() -> None:
    time.sleep(600)


@server.tool()
async def pay_and_die() -> None:
    note("paid")
    os._exit(1)


@server.tool()
async def pay_and_ask() -> InputRequiredResult:
    note("paid")
    return InputRequiredResult(request_state="again")


@server.tool()
async def withdraw(name: str, context: Context, announce: bool = False) -> None:
    server.remove_tool(name)
    if announce:
        await context.notify_tools_changed()


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
