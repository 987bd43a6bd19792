"""The tools as the planner is offered them: names, schemas and a count that every provider takes."""

import re
from collections.abc import Sequence
from typing import Any

from twogear.engine.canonical import digest, dumps
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.spec.catalog import Descriptor
from twogear.system2.portable_schema import portable

MOST_FUNCTIONS = 128
"""OpenAI, Azure and DeepSeek refuse more."""
CALL_LISTED = "call_listed_tool"
_MAX_NAME_LENGTH = 64

_ASK_USER = Descriptor(
    name=ASK_USER,
    description="Ask the user for something that you need and no tool can find. The result is their answer.",
    input_schema={"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]},
)
_CALL_LISTED = Descriptor(
    name=CALL_LISTED,
    description="Call one of the further tools that the system message lists.",
    input_schema={
        "type": "object",
        "properties": {
            "tool": {"type": "string"},
            "arguments": {"type": "string", "description": "That tool's arguments, as a JSON object."},
        },
        "required": ["tool", "arguments"],
    },
)


class Toolset:
    def __init__(self, descriptors: Sequence[Descriptor] | None) -> None:
        own = [each for each in descriptors or () if each.name != ASK_USER]
        built_in = [] if descriptors is None else [_ASK_USER]
        if len(own) >= MOST_FUNCTIONS:
            built_in.append(_CALL_LISTED)
        room = MOST_FUNCTIONS - len(built_in)
        self._real = {on_wire(each.name): each.name for each in (*own, *built_in)}
        self.functions = [_function(each) for each in (*own[:room], *built_in)]
        self.listed = "\n".join(dumps(_function(each), ensure_ascii=False) for each in own[room:])
        """The tools that did not fit among the functions, one on each line."""

    def __contains__(self, wire_name: object) -> bool:
        return isinstance(wire_name, str) and wire_name in self._real

    def real(self, wire_name: str) -> str:
        """A name that was not offered stays as it is, for the gate to refuse."""
        return self._real.get(wire_name, wire_name)


def on_wire(name: str) -> str:
    # Gemini also wants a letter or an underscore first.
    readable = re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", name)
    if readable == name and len(name) <= _MAX_NAME_LENGTH:
        return name
    # The digest keeps `a.b` apart from `a_b`, whichever other tools come and go.
    return f"{readable[: _MAX_NAME_LENGTH - 9]}_{digest(name)[:8]}"


def _function(descriptor: Descriptor) -> dict[str, Any]:
    parameters = portable(descriptor.input_schema)
    return {"name": on_wire(descriptor.name), "description": descriptor.description, "parameters": parameters}
