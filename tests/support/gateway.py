"""The bank behind the gateway, and a bare MCP client that shows exactly what is sent."""

import itertools
import json
import secrets

import httpx2

from twogear import tls

NOT_LOOKED_UP = "Look the order up first."
REFUND = {"order_id": "A-1", "cents": 1900}
TOKEN = "tok-planted-4711"
LOOK = {"order_id": "A-1"}


def bank_agent(world):
    """Options for `World.start`. `credit` is a write that needs no approval."""

    def credit(order_id: str, cents: int) -> dict:
        """Give store credit."""
        world.bank.before()
        world.bank.payments.append((order_id, cents))
        world.bank.after()
        return {"credited": cents}

    def echo(value: float) -> list:
        """Say it back."""
        return [value]

    def audit_books() -> str:
        """Only for staff."""
        return "balanced"

    def invoice(order_id: str, token: str) -> None:
        """Send the invoice."""
        world.bank.keys.append(token)

    read = {"risk": "low", "effect": "read"}
    tools = {
        "get_order": read | {"trusted": ["id", "status"]},
        "refund": {"risk": "high"},
        "find_refund": read,
        "credit": {"risk": "low"},
        "echo": read,
        "invoice": {"risk": "low", "scope": "billing", "args": {"token": TOKEN}},
        "audit_books": read | {"scope": "staff"},
    }
    looked_up = (
        "results.get_order.exists(r, r.args.order_id == args.order_id && r.result.status == 'delivered')"
    )
    rules = [
        {"if": f"tool == 'refund' && !{looked_up}", "then": "block", "message": NOT_LOOKED_UP},
        {"if": "has(context.frozen)", "then": "block", "message": "The account is frozen."},
    ]
    settle = {
        "description": "Credit an order's total.",
        "inputs": {"order": {"type": "string"}},
        "steps": [
            {"id": "found", "tool": "get_order", "args": {"order_id": "{{inputs.order}}"}},
            {"tool": "credit", "args": {"order_id": "{{inputs.order}}", "cents": "{{found.total_cents}}"}},
        ],
        "result": {"cents": "{{found.total_cents}}"},
    }
    return {
        "functions": [*world.bank.functions(), credit, echo, audit_books, invoice, tools],
        "playbooks": {"settle": settle},
        "policy": {"rules": rules},
        "planner": False,
    }


class Mcp:
    """One connection, as of protocol 2025-06-18."""

    def __init__(self, url, key, wait=30, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {key}", "Accept": "application/json, text/event-stream"}
        self.url, self.wait, self._ids = url, wait, itertools.count()
        self.http = httpx2.Client(headers=headers, timeout=60, verify=tls.trusted())
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        session = self.post("initialize", hello).headers["Mcp-Session-Id"]
        self.http.headers.update({"Mcp-Session-Id": session, "MCP-Protocol-Version": "2025-06-18"})

    def post(self, method, params, id=None, wait=None):
        body = {"jsonrpc": "2.0", "id": id or next(self._ids), "method": method, "params": params}
        return self.http.post(self.url, json=body, params={"wait": self.wait if wait is None else wait})

    def tools(self):
        return {tool["name"]: tool for tool in self.post("tools/list", {}).json()["result"]["tools"]}

    def call(self, tool, args, *, id=None, wait=None, **meta):
        params = {"name": tool, "arguments": args, "_meta": meta}
        return Told(self.post("tools/call", params, id, wait).json()["result"])

    def ask_again(self, told, **options):
        return self.call("twogear_wait", {"handle": told.value["handle"]}, **options)


class Told:
    def __init__(self, result):
        self.text, *self.notes = (part["text"] for part in result["content"])
        self.is_error = result["isError"]
        self.job, self.status = (result.get("_meta", {}).get(f"twogear/{key}") for key in ("job", "status"))

    @property
    def value(self):
        return json.loads(self.text)


def calls_key(world):
    return world.client.keys_create(f"bot-{secrets.token_hex(3)}", only="calls")


def approver(world):
    return world.person(f"ann-{secrets.token_hex(3)}", "*")
