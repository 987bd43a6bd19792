"""Comparing and signing what tools say about themselves."""

import difflib
import json

from twogear.engine.canonical import canonical
from twogear.engine.catalog import Descriptor


def _lines(descriptor: Descriptor | None) -> list[str]:
    if descriptor is None:
        return []
    schema = json.dumps(descriptor.input_schema, indent=2, sort_keys=True, ensure_ascii=False)
    return [
        "description:",
        *(f"  {line}" for line in descriptor.description.splitlines()),
        *f"schema: {schema}".splitlines(),
    ]


def difference(pinned: Descriptor | None, offered: Descriptor) -> str:
    lines = difflib.unified_diff(_lines(pinned), _lines(offered), "pinned", "offered", lineterm="")
    return "\n".join(lines) or "The descriptor is the pinned one, but it lacks a valid signature."


def signed_bytes(agent: str, descriptor: Descriptor) -> bytes:
    return canonical({"twogear": "tool", "agent": agent, **descriptor.model_dump(mode="json")})
