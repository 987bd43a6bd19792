"""Finding a second request in a text, which one call would leave undone."""

from collections.abc import Callable, Collection, Mapping

from twogear.engine.catalog import Tool
from twogear.system1 import wording
from twogear.system1.model import Reading

_MAX_CLAUSES = 12
_SURE_OF_CLAUSE = 0.8


def asks_for_more(
    text: str, tool: Tool, done: Collection[str], tools: Mapping[str, Tool], read: Callable[[str], Reading]
) -> bool:
    """`done` are the tools that have already run for this request. Costs an encoder pass for each clause."""
    parts = wording.clauses(text)
    if len(parts) < 2:
        return False
    if len(parts) > _MAX_CLAUSES:
        return True
    # In "The lamp is cracked, refund it", the last words alone read as the step that the playbook will take.
    served = {tool.name, *tool.writes, *done}
    readings = [(read(part), wording.asks_for_something(part)) for part in parts]
    asked = [reading for reading, asks in readings if asks]
    # Beside a write, a request that only resembles it is taken for another one.
    same = 0.0 if tool.rules.effect == "read" else _SURE_OF_CLAUSE
    if len(asked) > 1 and any(entry.tool not in served or entry.confidence < same for entry in asked):
        return True
    # A clause that is not worded as a request is most often the reason for one. It counts only if
    # it is a sure sign of a write: "a refund would be nice".
    return any(
        asks or tools[entry.tool].rules.effect != "read"
        for entry, asks in readings
        if entry.tool and entry.tool not in served and entry.confidence >= _SURE_OF_CLAUSE
    )
