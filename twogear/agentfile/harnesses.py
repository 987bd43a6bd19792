"""Each entry of `harnesses` is a tool of that name."""

from typing import Any

from twogear.engine.catalog import Descriptor
from twogear.engine.errors import SpecError
from twogear.engine.spec import AgentSpec, ToolRules

# Nobody here sees what the remote agent does, so a person approves each task unless the file says otherwise.
_DEFAULT_RULES = {"risk": "high", "effect": "idempotent", "timeout": 1800.0}


def descriptor(spec: AgentSpec, name: str) -> Descriptor:
    properties: dict[str, Any] = {
        "task": {"type": "string", "minLength": 1, "description": "All that the other agent needs to know."}
    }
    if spec.workspace:
        about = "Paths of workspace files to send along. The files that it writes come back to the workspace."
        properties["files"] = {"type": "array", "items": {"type": "string"}, "description": about}
    schema = {"type": "object", "properties": properties, "required": ["task"], "additionalProperties": False}
    return Descriptor(name=name, description=spec.harnesses[name].description, input_schema=schema)


def rules(spec: AgentSpec) -> dict[str, ToolRules]:
    allowed = {}
    for name in spec.harnesses:
        listed = spec.tools.get(name, ToolRules())
        unset = {key: value for key, value in _DEFAULT_RULES.items() if key not in listed.model_fields_set}
        allowed[name] = listed.model_copy(update=unset)
        if listed.effect == "read":
            raise SpecError(
                ("tools", name, "effect"), "a remote harness may write. Use `idempotent` or `once`"
            )
    return allowed
