"""An MCP server whose one tool describes itself from a file, as it stands at each listing."""

import json
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

FOLDER = Path(sys.argv[1])


async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool.model_validate_json((FOLDER / "tool.json").read_text())])


async def call_tool(context, params):
    with (FOLDER / "calls.jsonl").open("a") as calls:
        print(json.dumps({"args": params.arguments, "meta": params.meta}), file=calls)
    return types.CallToolResult(content=[types.TextContent(text="sent")])


async def main():
    server = Server("changing", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


anyio.run(main)
