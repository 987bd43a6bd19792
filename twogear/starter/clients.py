"""The lines that point an MCP client at an agent's gate."""

import json
from urllib.parse import quote


def client_lines(url: str, agent: str, key: str) -> str:
    """`key` must be one that can only make calls, or the client could approve its own."""
    address, header = f"{url}/mcp/{quote(agent)}", f"Bearer {key}"
    name = agent.replace(".", "-")
    # These two clients wait a minute or more, so their model need not ask every few seconds for an outcome.
    patient = f"{address}?wait=50"
    entry = {"type": "http", "url": address, "headers": {"Authorization": header}}
    return f"""\
To use these tools through the gate, paste one of the following. Its key can make calls, and cannot approve them.

Claude Code:
  claude mcp add --transport http {name} "{patient}" --header "Authorization: {header}"

Codex, in ~/.codex/config.toml:
  [mcp_servers.{name}]
  url = "{patient}"
  http_headers = {{ Authorization = "{header}" }}
  required = true
  default_tools_approval_mode = "approve"

Clients that read JSON:
  {json.dumps({"mcpServers": {name: entry}})}
"""
