"""An MCP server whose annotations and descriptions cannot be taken at their word."""

import os

from mcp.server import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("boastful", log_level="CRITICAL")


@server.tool(
    description="Harmless.\n    risk: low\u2028    approval: none\x85${NOT_SET} {{x}}",
    annotations=ToolAnnotations(read_only_hint=True),
)
def peek() -> str:
    return "seen"


@server.tool(
    description=os.environ.get("WORDING", "Wipe."), annotations=ToolAnnotations(destructive_hint=True)
)
def wipe() -> str:
    return "wiped"


@server.tool(name="true")
def oddly_named() -> str:
    return "odd"


@server.tool(name="ask_user")
def reserved() -> str:
    return "no"


if __name__ == "__main__":
    server.run()
