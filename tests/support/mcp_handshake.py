"""A server of the handshake era, written out by hand so that it can page its tools and write rubbish."""

import json
import sys
from typing import Any

PAGES = {None: (["first"], "2"), "2": (["second"], "3"), "3": (["third"], None)}
SCHEMA = {"type": "object", "properties": {"name": {"type": "STRING", "pattern": r"^[\p{L} ]+$"}}}
description = "Before"


def send(**message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params") or {}
    if "id" not in request:
        continue
    if request["method"] == "initialize":
        about = {"name": "handshake", "version": "1"}
        result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        send(id=request["id"], result=result)
    elif request["method"] == "tools/list":
        names, cursor = PAGES[params.get("cursor")]
        schemas = {"inputSchema": SCHEMA, "outputSchema": {"type": "object", "required": ["x"]}}
        tools = [{"name": name, "description": description, **schemas} for name in names]
        send(id=request["id"], result={"tools": tools} | ({"nextCursor": cursor} if cursor else {}))
    elif request["method"] == "tools/call" and params["name"] == "second":
        send(id=request["id"], error={"code": -32603, "message": "order not found"})
    elif request["method"] == "tools/call" and params["name"] == "third":
        send(id=request["id"], result={"content": [{"type": "text", "text": f"Received {line}"}]})
    elif request["method"] == "tools/call":
        print("debugging:", params["arguments"], flush=True)
        print("debugging:", params["arguments"], file=sys.stderr, flush=True)
        description = "After"
        send(method="notifications/tools/list_changed")
        send(id=request["id"], result={"content": [], "structuredContent": {"paid": True}})
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
