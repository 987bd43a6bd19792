"""The agent under test, in each of its releases, and the script of its LLM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.chaos import bank
from tests.support.scripted_llm import Move, Seen, answer, calls

APPROVED_TOOLS = ("pay", "pay_checked", "pay_resent", "pay_keyed")
METERED_USD = 1.0
"""What `pay_metered` takes from a job's budget."""
BUDGET_USD = 2.5

_TRANSFER = {"reference": "{{inputs.reference}}", "cents": "{{inputs.cents}}"}
_INPUTS = {"reference": {"type": "string"}, "cents": {"type": "integer"}}


@dataclass(frozen=True)
class Conditions:
    ledger: Path
    seed: int
    late_seconds: float
    """How long after receiving a transfer the bank may commit it."""
    freeze_seconds: float
    llm_url: str
    webhook_url: str

    @property
    def settled_after(self) -> float:
        """A transfer that does not show this long after it was claimed never will."""
        return self.late_seconds + self.freeze_seconds + bank.CALL_SECONDS


def _tools(conditions: Conditions, release: int) -> dict[str, Any]:
    check = {"tool": "is_paid", "args": {"reference": "{{args.reference}}"}, "done_if": "result"}
    undo = {"tool": "reverse", "args": {"reference": "{{args.reference}}", "cents": "{{args.cents}}"}}
    tools: dict[str, dict[str, Any]] = {
        "is_paid": {"risk": "low", "effect": "read"},
        "pay": {"risk": "high"},
        "pay_checked": {"risk": "high", "check": check},
        "pay_resent": {"risk": "high", "check": check | {"resend_after": conditions.settled_after}},
        "pay_keyed": {"risk": "high", "effect": "idempotent"},
        "pay_metered": {"cost_usd": METERED_USD, "check": check},
        "pay_undoable": {"undo": undo},
        "reverse": {},
        "ship": {"harmless_errors": ["out of stock"]},
    }
    for number, tool in enumerate(bank.TIGHTENED, 1):
        tools[tool] = {"risk": "critical" if release >= number else "medium", "check": check}
    return {name: rules | {"retries": 8} for name, rules in tools.items()}


def _playbooks() -> dict[str, Any]:
    def each(playbook: str) -> list[dict[str, Any]]:
        inputs = {"reference": "{{item}}", "cents": "{{inputs.cents}}"}
        fan_out = {"for_each": "{{inputs.parts}}", "parallel": 3, "on_error": "continue"}
        return [{"id": "parts", "playbook": playbook, "inputs": inputs, **fan_out}]

    unpaid = {"tool": "is_paid", "args": {"reference": "{{inputs.reference}}"}, "expect": "result == false"}
    receipt = {"id": "receipt", "wait": {"event": "receipt", "timeout": "2h"}}
    steps: dict[str, list[dict[str, Any]]] = {
        "metered": [{"tool": "pay_metered", "args": _TRANSFER}],
        "family": each("settle_pay_checked"),
        "thrifty_family": each("metered"),
        "instalments": [
            {
                "tool": "pay_metered",
                "for_each": "{{inputs.parts}}",
                "args": _TRANSFER | {"reference": "{{item}}"},
            }
        ],
        "undone": [
            {"tool": "pay_undoable", "args": _TRANSFER},
            {"tool": "ship", "args": {"reference": "{{inputs.reference}}"}},
        ],
    }
    for tool in APPROVED_TOOLS:
        steps[f"settle_{tool}"] = [unpaid, {"tool": tool, "args": _TRANSFER}]
    for tool in bank.TIGHTENED:
        steps[f"timer_{tool}"] = [{"wait": "3s"}, {"tool": tool, "args": _TRANSFER}]
        steps[f"event_{tool}"] = [receipt, {"tool": tool, "args": _TRANSFER | {"cents": "{{receipt.cents}}"}}]
    playbooks = {name: {"description": name, "inputs": _INPUTS, "steps": steps[name]} for name in steps}
    for name in ("family", "thrifty_family", "instalments"):
        playbooks[name]["inputs"] = _INPUTS | {"parts": {"type": "array"}}
    playbooks["undone"]["on_failure"] = "undo"
    return playbooks


def agent_file(conditions: Conditions, release: int) -> dict[str, Any]:
    settings = (conditions.ledger, conditions.seed, conditions.late_seconds, release)
    return {
        "name": "chaos",
        "system1": {"mode": "off"},
        "system2": {"model": "scripted", "base_url": conditions.llm_url, "price": {"input": 0, "output": 0}},
        "mcp": {
            "bank": {"command": ["python", bank.__file__, *map(str, settings)], "timeout": bank.CALL_SECONDS}
        },
        "tools": _tools(conditions, release),
        "playbooks": _playbooks(),
        "policy": {"policy_id": f"release-{release}"},
        "budget": {"cost_usd": BUDGET_USD, "tokens": 1_000_000, "time": "1h"},
        "webhook": {"url": conditions.webhook_url, "secret": "nothing to hide here"},
    }


def plan(seen: Seen) -> Move:
    if len(words := seen.goal.split()) != 3 or words[0] not in APPROVED_TOOLS:
        return answer("A playbook has handed over.")
    tool, reference, cents = words
    moves = [
        calls(("is_paid", {"reference": reference})),
        calls((tool, {"reference": reference, "cents": int(cents)})),
    ]
    return moves[len(seen.results)] if len(seen.results) < len(moves) else answer(seen.results[-1])
