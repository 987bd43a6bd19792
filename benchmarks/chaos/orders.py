"""The jobs of a run, and what the ledger must show for each."""

import random
from dataclasses import dataclass
from typing import Any

from benchmarks.chaos import bank
from benchmarks.chaos.agent import APPROVED_TOOLS

# Of every twenty orders. The first round has each kind, so that a short run has too.
_KINDS = {
    "planned": 7,
    "playbook": 3,
    "timer": 1,
    "event": 2,
    "across_deploy": 1,
    "blocked": 1,
    "undone": 2,
    "family": 1,
    "thrifty_family": 1,
    "instalments": 1,
}
_PARTS = {"family": 3, "thrifty_family": 4, "instalments": 3}
BLOCKED_RULE = {"if": "'cents' in args && args.reference.startsWith('blocked')", "then": "block"}


@dataclass(frozen=True)
class Order:
    kind: str
    number: int
    tool: str
    asked: int
    """In cents."""
    due: int | None
    """What a person approves, or an event says. None: nothing may be paid."""

    @property
    def id(self) -> str:
        return f"{self.kind}-{self.number}"

    @property
    def references(self) -> list[str]:
        return [f"{self.id}.{part}" for part in range(_PARTS.get(self.kind, 0))] or [self.id]

    @property
    def ending(self) -> str:
        return "failed" if self.kind == "undone" else "completed"

    def request(self) -> dict[str, Any]:
        """The arguments of `Client.run`."""
        if self.kind in ("planned", "blocked"):
            return {"goal": f"{self.tool} {self.id} {self.asked}"}
        prefix = {"playbook": "settle", "timer": "timer", "event": "event", "across_deploy": "event"}.get(
            self.kind
        )
        inputs: dict[str, Any] = {"reference": self.id, "cents": self.asked}
        if self.kind in _PARTS:
            inputs["parts"] = self.references
        return {"playbook": f"{prefix}_{self.tool}" if prefix else self.kind, "inputs": inputs}


def draw_orders(draw: random.Random, count: int, deploys: int) -> list[Order]:
    kinds = list(_KINDS)
    while len(kinds) < count:
        kinds += draw.sample(list(_KINDS), sum(_KINDS.values()), counts=list(_KINDS.values()))
    orders = []
    for number, kind in enumerate(kinds[:count]):
        cents = draw.randrange(100, 9999)
        tools = bank.TIGHTENED[:deploys] if kind in ("timer", "event", "across_deploy") else APPROVED_TOOLS
        due = {
            "planned": draw.choice((cents, cents, cents, cents // 2, None)),
            "event": cents + 1,
            "across_deploy": cents + 1,
            "blocked": None,
        }.get(kind, cents)
        orders.append(Order(kind, number, draw.choice(tools), cents, due))
    return orders
