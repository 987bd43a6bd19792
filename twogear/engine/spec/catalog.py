"""The tools that an agent may call, as they describe themselves, and the definition that a job pins."""

import difflib
import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from twogear.engine.canonical import canonical, json_of, version_of
from twogear.engine.spec.agent import Budget, ToolRules
from twogear.engine.spec.fields import Spec
from twogear.engine.spec.playbook import Playbook


class Descriptor(Spec):
    """What a tool says about itself."""

    name: str
    description: str = ""
    input_schema: dict[str, Any] = {"type": "object"}

    @property
    def version(self) -> str:
        return version_of(self.model_dump(mode="json"))

    def only(self, parameter: str) -> "Descriptor":
        """The same tool, as if it had this one parameter."""
        schema = self.input_schema
        narrowed: dict[str, Any] = {
            key: schema[key] for key in ("$schema", "$defs", "definitions") if key in schema
        }
        narrowed["properties"] = {parameter: schema.get("properties", {}).get(parameter, {})}
        narrowed["required"] = [parameter] if parameter in schema.get("required", ()) else []
        return Descriptor(name=self.name, input_schema=narrowed)


class Tool(Spec):
    """A descriptor, with what the agent file says about it. The file has the authority."""

    descriptor: Descriptor
    rules: ToolRules = ToolRules()
    server: str | None = None
    """The MCP server's name; None for a Python function."""
    writes: tuple[str, ...] = ()
    """Of a playbook, the tools of its steps that are not reads."""

    @property
    def name(self) -> str:
        return self.descriptor.name

    @property
    def timeout(self) -> float:
        return self.rules.timeout or 30.0

    @cached_property
    def version(self) -> str:
        # Defaults are left out so that a release that adds a key voids no waiting approval.
        return version_of(json_of(self, exclude_defaults=True))


def catalog_version(tools: Iterable[Tool]) -> str:
    return version_of(sorted(tool.version for tool in tools))


class Definition(Spec):
    """What a job pins. It is stored, so it holds no address or credential."""

    name: str
    instructions: str = ""
    tools: dict[str, Tool] = {}
    """Playbooks are among them, as they are presented to System 1 and the planner."""
    playbooks: dict[str, Playbook] = {}
    budget: Budget = Budget()
    has_planner: bool = False
    workspace: bool = False

    def describing(self, descriptor: Descriptor) -> "Definition":
        """The same rules, for a tool that now describes itself differently."""
        old = self.tools[descriptor.name]
        tools = self.tools | {old.name: Tool(descriptor=descriptor, rules=old.rules, server=old.server)}
        # Not `model_copy`, which would carry the cached versions over.
        return Definition(
            **{name: getattr(self, name) for name in Definition.model_fields} | {"tools": tools}
        )

    @cached_property
    def catalog_version(self) -> str:
        return catalog_version(self.tools.values())

    @cached_property
    def version(self) -> str:
        return version_of(json_of(self, exclude_defaults=True))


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
