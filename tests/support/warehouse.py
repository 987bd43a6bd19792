"""An agent whose playbooks wait, branch and undo, with a log of what its tools really did."""

import threading
from collections import defaultdict

import twogear

NAME = {"type": "string"}
ITEM = {"item": "{{inputs.item}}"}
RULES = {
    "stock": {"risk": "low", "effect": "read", "trusted": ["left", "price"]},
    "reserve": {"undo": {"tool": "release", "args": {"ticket": "{{result.ticket}}"}}},
    "release": {},
    "notify": {},
    "ship": {
        "check": {"tool": "shipped", "args": {"item": "{{args.item}}"}, "done_if": "result"},
        "undo": {"tool": "release", "args": {"ticket": "{{args.item}}"}},
    },
    "shipped": {"risk": "low", "effect": "read"},
    "buy": {
        "risk": "high",
        "summary": "Buy {{args.item}} for {{preview.price|money:USD}}",
        "preview": {"tool": "stock", "args": {"item": "{{args.item}}"}},
    },
    "count": {"effect": "idempotent"},
    "wait": {},
}
PLAYBOOKS = {
    "order": {
        "inputs": {"item": NAME},
        "on_failure": "undo",
        "steps": [
            {"tool": "reserve", "args": ITEM},
            {"tool": "notify", "args": ITEM},
            {"id": "paid", "wait": {"event": "paid", "timeout": "3d"}, "expect": "result != null"},
            {"tool": "ship", "args": ITEM},
        ],
        "result": {"cents": "{{paid.cents}}"},
        "output": {"properties": {"cents": {"type": "integer"}}},
    },
    "orders": {
        "inputs": {"items": {"type": "array", "items": NAME}},
        "steps": [
            {
                "id": "done",
                "playbook": "order",
                "for_each": "{{inputs.items}}",
                "inputs": {"item": "{{item}}"},
                "parallel": 2,
                "on_error": "continue",
            }
        ],
        "result": "{{done}}",
    },
    "nap": {
        "inputs": {"until": NAME},
        "steps": [{"wait": "200ms"}, {"wait": {"until": "{{inputs.until}}"}}],
    },
    "restock": {
        "inputs": {"item": NAME},
        "steps": [
            {"tool": "stock", "args": ITEM, "expect": "result.left == 0"},
            {"tool": "buy", "args": ITEM},
        ],
    },
    "restock_apart": {"inputs": {"item": NAME}, "steps": [{"playbook": "restock", "inputs": ITEM}]},
    "careful_restock": {
        "inputs": {"item": NAME},
        "on_failure": "undo",
        "steps": [
            {"tool": "stock", "args": ITEM, "expect": "result.left == 0"},
            {"tool": "notify", "args": ITEM},
            {"tool": "buy", "args": ITEM},
            {"wait": "1ms"},
            {"tool": "ship", "args": ITEM},
        ],
    },
    "in_stock": {
        "inputs": {"item": NAME},
        "on_failure": "undo",
        "steps": [{"tool": "stock", "args": ITEM, "expect": "result.left > 0"}],
    },
    "poll": {"steps": [{"tool": "stock", "args": {"item": "a"}}, {"wait": "1ms"}] * 5},
    "ship_one": {
        "inputs": {"item": NAME},
        "steps": [{"tool": "ship", "args": ITEM}],
        "result": "{{inputs.item}}",
    },
    "ship_all": {
        "steps": [{"playbook": "ship_one", "for_each": "['a', 'broken']", "inputs": {"item": "{{item}}"}}]
    },
    "hoard": {
        "on_failure": "undo",
        "steps": [{"tool": "reserve", "for_each": str(list("abcdefghijkl")), "args": {"item": "{{item}}"}}],
    },
    "maybe": {
        "inputs": {"item": {"$ref": "#/$defs/Name", "$defs": {"Name": NAME}}},
        "on_failure": "undo",
        "steps": [
            {"tool": "reserve", "args": ITEM},
            {"id": "paid", "wait": {"event": "paid", "timeout": "1ms"}},
        ],
        "result": {"cents": "{{paid.cents}}"},
        "output": {"properties": {"cents": {"type": "integer"}}},
    },
    "ship_rows": {
        "inputs": {"rows": {"type": "array"}},
        "steps": [
            {
                "playbook": "ship_one",
                "for_each": "{{inputs.rows}}",
                "inputs": {"item": "{{item.name}}"},
                "on_error": "continue",
            }
        ],
    },
    "audit": {"steps": [{"tool": "count"}]},
}
POLICY = {
    "rules": [
        {
            "if": "tool in ['buy', 'ship'] && args.item.endsWith('gold')",
            "then": {"approval": {"role": "cfo", "count": 2}},
        }
    ]
}


class Warehouse:
    def __init__(self):
        self.log, self.prices = defaultdict(list), defaultdict(lambda: 64900)
        self.counting = threading.Event()

    def options(self, **more):
        log = self.log

        def stock(item: str) -> dict:
            return {"left": log[item].count("buy"), "price": self.prices[item]}

        def reserve(item: str) -> dict:
            log[item].append("reserve")
            return {"ticket": item}

        def release(ticket: str) -> None:
            if "jam" in log[ticket]:
                raise twogear.ToolError("It is jammed.")
            log[ticket].append("release")

        def notify(item: str) -> None:
            log[item].append("notify")

        def ship(item: str) -> None:
            if item.startswith("broken"):
                raise twogear.ToolError("It is broken.")
            if item.startswith("lost"):
                raise OSError("504 Gateway Timeout")
            log[item].append("ship")

        def shipped(item: str) -> bool:
            return "ship" in log[item]

        def buy(item: str) -> None:
            log[item].append("buy")

        def count(context: twogear.Context) -> str:
            context.progress("Aisle 1 of 9")
            self.counting.set()
            return "stopped early" if context.cancellation.wait(25) and context.cancelled else "finished"

        functions = [stock, reserve, release, notify, ship, shipped, buy, count, RULES]
        return {"functions": functions, "playbooks": PLAYBOOKS, "policy": POLICY} | more
