"""A tool's input schema, less the parameter that Twogear fills in."""

from typing import Any

from twogear.engine.arguments.dialects import standard_schema

IDEMPOTENCY_KEY = "idempotency_key"
"""A parameter of this name is filled in by Twogear, and hidden so that no planner can choose it."""


def takes_key(schema: dict[str, Any]) -> bool:
    properties = schema.get("properties")
    return isinstance(properties, dict) and IDEMPOTENCY_KEY in properties


def input_schema(given: dict[str, Any]) -> dict[str, Any]:
    """The schema that a planner sees: standard JSON Schema, without the idempotency key."""
    schema = standard_schema(given)
    if takes_key(schema):
        schema["properties"] = {
            name: part for name, part in schema["properties"].items() if name != IDEMPOTENCY_KEY
        }
        if isinstance(schema.get("required"), list):
            schema["required"] = [name for name in schema["required"] if name != IDEMPOTENCY_KEY]
    return schema
