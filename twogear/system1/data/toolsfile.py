"""A catalog without an agent file: tools as MCP or OpenAI list them, with the agent file's keys beside."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from twogear.engine.arguments.dialects import standard_schema
from twogear.engine.arguments.validation import schema_fault
from twogear.engine.errors import ConfigError
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.textfiles import read_json

_SAMPLE = '[{"name": "get_order", "description": "Look up an order."}]'
_SCHEMA_KEYS = ("inputschema", "input_schema", "parameters")


def read_tools(path: Path) -> list[Tool]:
    listed = read_json(path, f"Write a list like {_SAMPLE}.")
    for wrapper in ("result", "tools"):
        listed = listed.get(wrapper, listed) if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not listed:
        raise ConfigError(f"{path}: this is not a list of tools. Write one like {_SAMPLE}.")
    return tools_from(listed, str(path))


def tools_from(entries: Sequence[Any], source: str) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for number, entry in enumerate(entries, start=1):
        try:
            tool = _tool(entry)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise ConfigError(
                f"{source}: tool {number}: `{field}` is wrong: {first['msg']}. Correct it."
            ) from None
        except ValueError as error:
            raise ConfigError(f"{source}: tool {number}: {error}") from None
        if tools.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"{source}: two tools are named {tool.name!r}. Rename one, or remove it.")
    return list(tools.values())


def entry_of(tool: Tool) -> dict[str, Any]:
    """What `tools_from` reads back."""
    rules = tool.rules.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    described = {"name": tool.name, "description": tool.descriptor.description}
    declared = {
        "inputSchema": tool.descriptor.input_schema,
        "risk": tool.rules.risk,
        "effect": tool.rules.effect,
    }
    return described | declared | rules


def _tool(entry: Any) -> Tool:
    if isinstance(entry, Mapping) and isinstance(entry.get("function"), Mapping):
        entry = {**entry, **entry["function"]}
    given = entry.items() if isinstance(entry, Mapping) else ()
    fields = {str(key).strip().lower(): value for key, value in given if value is not None}
    if not isinstance(name := fields.get("name"), str) or not name.strip():
        raise ValueError(f"it has no `name`. Write the list like {_SAMPLE}.")
    schema = next((fields[key] for key in _SCHEMA_KEYS if key in fields), {"type": "object"})
    schema = standard_schema(schema) if isinstance(schema, dict) else schema
    descriptor = Descriptor(name=name.strip(), description=fields.get("description", ""), input_schema=schema)
    if fault := schema_fault(schema):
        raise ValueError(f"the input schema of {name!r} is unusable: {fault}. Correct it.")
    for key in sorted(fields.keys() - ToolRules.model_fields.keys()):
        # Other keys are the list's own, but a misspelt one of these would be dropped without a word.
        if meant := difflib.get_close_matches(key, ("risk", "effect", "approval"), n=1, cutoff=0.8):
            raise ValueError(f"the key `{key}` is unknown. Did you mean `{meant[0]}`? Correct or remove it.")
    rules = {key: value for key, value in fields.items() if key in ToolRules.model_fields}
    rules |= {key: str(rules[key]).strip().lower() for key in ("risk", "effect") if key in rules}
    return Tool(descriptor=descriptor, rules=ToolRules.model_validate(_assumed(fields | rules) | rules))


def _assumed(fields: dict[str, Any]) -> dict[str, str]:
    """The list is the user's own file, so its `readOnlyHint` counts. Otherwise the agent file's defaults apply."""
    hints = fields["annotations"] if isinstance(fields.get("annotations"), Mapping) else {}
    reads = hints.get("readOnlyHint") is True and fields.get("effect", "read") == "read"
    return {"risk": "low", "effect": "read"} if reads else {}
