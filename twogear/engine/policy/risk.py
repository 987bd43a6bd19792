"""The risk head's rules: signs that a call reaches further than its tool's class allows for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from twogear.engine.arguments.words import words_of
from twogear.engine.spec.agent import RISKS, Risk
from twogear.engine.spec.catalog import Tool

_DESTROYS = {
    "delete",
    "drop",
    "destroy",
    "purge",
    "wipe",
    "erase",
    "truncate",
    "terminate",
    "remove",
    "revoke",
}
_DISRUPTS = _DESTROYS | {"cancel", "close", "disable", "kill", "stop", "restart", "reset", "refund", "deploy"}
_OVERRIDES = {"force", "recursive", "cascade", "permanent", "permanently", "hard", "purge"}
_ENVIRONMENTS = {"env", "environment", "stage", "cluster", "namespace", "database", "host"}
_MONEY = {"amount", "cents", "price", "total", "usd", "eur", "dollars"}
_CODE = {"query", "sql", "statement", "command", "cmd", "script"}
_GRANTS = {"role", "permission", "permissions", "access", "visibility", "acl", "cidr"}
_WIDE_GRANTS = {"admin", "administrator", "root", "owner", "superuser", "public", "everyone", "0.0.0.0/0"}
_DANGEROUS_CODE = re.compile(
    r"(?is)\b(?:drop\s+(?:table|database|schema)|truncate\s|(?:delete\s+from|update\s+\S+\s+set)\b(?![^;]*\bwhere\b))"
    r"|\brm\s+-\w*[rf]|\bmkfs\b|\bdd\s+if=|--force\b|--hard\b|\|\s*(?:ba)?sh\b"
)
_FOR_GOOD = re.compile(r"(?i)\b(?:permanently|irreversibly|for good|forever)\b")
_LARGE_AMOUNT = 10_000
_MANY_ITEMS = 50


def higher(*risks: Risk | None) -> Risk:
    return max((risk or "low" for risk in risks), key=RISKS.index)


def is_destructive(tool: Tool, risk: Risk) -> bool:
    """What a state's `destructive_action_mode` is about. An ordinary update is not."""
    named = tool.rules.effect != "read" and bool(_DESTROYS.intersection(words_of(tool.name)))
    return named or risk in ("high", "critical")


def raised_risk(
    tool: Tool, args: Mapping[str, Any], context: Mapping[str, Any], text: str = ""
) -> Risk | None:
    """`high` if a rule applies to a write of a lower class."""
    if tool.rules.effect == "read" or tool.rules.risk in ("high", "critical"):
        return None
    disrupts = bool(_DISRUPTS.intersection(words_of(tool.name)))
    # A constant in the agent file was known to whoever chose the tool's class.
    chosen = {name: value for name, value in args.items() if tool.rules.args.get(name, ...) != value}
    leaves = list(_leaves(chosen))
    risky = (
        any(_reaches_far(words, value, disrupts) for words, value in leaves)
        or any(
            "tenant" in words_of(name) and context.get(name, value) != value for name, value in chosen.items()
        )
        or (disrupts and any(_is_production(words, value) for words, value in (*leaves, *_leaves(context))))
        or (disrupts and bool(_FOR_GOOD.search(text)))
    )
    return "high" if risky else None


def _leaves(values: Mapping[str, Any], depth: int = 4) -> Iterator[tuple[set[str], Any]]:
    for name, value in values.items():
        words = set(words_of(name))
        for part in [value, *value] if isinstance(value, list) else [value]:
            if isinstance(part, Mapping) and depth:
                yield from _leaves(part, depth - 1)
            else:
                yield words, part


def _reaches_far(words: set[str], value: Any, disrupts: bool) -> bool:
    if isinstance(value, bool):
        return value and bool(words & _OVERRIDES or (disrupts and "all" in words))
    if isinstance(value, str) and words & _MONEY:
        with suppress(InvalidOperation):  # Models write a `Decimal` as text more often than not.
            value = value if (amount := Decimal(value)).is_nan() else float(amount)
    if isinstance(value, int | float):
        return bool(words & _MONEY) and abs(value) >= _LARGE_AMOUNT * (100 if "cents" in words else 1)
    if isinstance(value, list):
        return len(value) >= _MANY_ITEMS
    if not isinstance(value, str):
        return False
    return bool(
        (disrupts and value.strip().casefold() in ("*", "%", "/", "all", "everything", "everyone"))
        or (words & _GRANTS and value.casefold() in _WIDE_GRANTS)
        or (words & _CODE and _DANGEROUS_CODE.search(value))
    )


def _is_production(words: set[str], value: Any) -> bool:
    return bool(
        words & _ENVIRONMENTS and isinstance(value, str) and {"prod", "production"} & set(words_of(value))
    )
