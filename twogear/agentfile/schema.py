"""A JSON Schema of agent.yaml, for editors. It describes the file as written, where `AgentSpec` is as read."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from twogear.engine.spec.agent import AgentSpec

FILE_NAME = "agent.schema.json"
HEADER = f"# yaml-language-server: $schema={FILE_NAME}\n"

_REFERENCE = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
_NUMERAL = {"type": "string", "pattern": r"^\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*$"}
_TRUTH = {"type": "string", "pattern": "^([Tt]rue|[Ff]alse|[Yy]es|[Nn]o|[Oo]n|[Oo]ff)$"}
_DURATION = {"type": "string", "pattern": r"^\s*([0-9]+(\.[0-9]+)? *(ms|MS|[smhdSMHD]) *)+$"}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def _either(*choices: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [each for choice in choices for each in choice.get("anyOf", [choice])]}


def _or_empty(section: JsonSchemaValue) -> JsonSchemaValue:
    """A key with nothing under it reads as null."""
    needs_entries = section.keys() & {"required", "minItems", "minProperties"}
    return section if needs_entries else section | {"type": [section["type"], "null"]}


def _notes(model: type) -> dict[str, str]:
    """The docstrings that follow a class's fields."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    notes = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                notes[name] = inspect.cleandoc(text)
    return notes


class _AsWritten(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        text = super().str_schema(schema)
        if text == {"type": "string"}:
            return {"type": ["string", "number", "boolean"]}  # These are taken as they are spelt.
        return _either(text, {"type": "number"}, _REFERENCE)

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return _either(super().int_schema(schema), _NUMERAL, _REFERENCE)

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return _either(super().float_schema(schema), _NUMERAL, _REFERENCE)

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return _either(super().bool_schema(schema), _TRUTH, _REFERENCE)

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        return _either(super().literal_schema(schema), _REFERENCE)

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        # Durations are the only numbers that are parsed before they are checked.
        return _either(inner, _DURATION) if schema["schema"]["type"] == "float" else inner

    def list_schema(self, schema: core_schema.ListSchema) -> JsonSchemaValue:
        return _or_empty(super().list_schema(schema))

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        return _or_empty(super().dict_schema(schema))

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section, model = super().model_schema(schema), schema["cls"]
        for name, note in _notes(model).items():
            section["properties"][model.model_fields[name].alias or name]["description"] = note
        return _or_empty(section)


def _with_standard_bounds(node: Any) -> Any:
    """pydantic leaves a bound under its own name when a validator runs before it."""
    if isinstance(node, list):
        return [_with_standard_bounds(part) for part in node]
    if not isinstance(node, dict):
        return node
    return {_BOUNDS.get(key, key): _with_standard_bounds(part) for key, part in node.items()}


def agent_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _with_standard_bounds(AgentSpec.model_json_schema(schema_generator=_AsWritten))
    schema["properties"]["policy"] = {
        "description": "Confidence floors and rules, or the path of a file that holds them.",
        "anyOf": [{"$ref": "#/$defs/PolicySpec"}, {"type": "string"}],
    }
    return {"$schema": _AsWritten.schema_dialect} | schema | {"title": "Twogear agent file"}


def schema_text() -> str:
    return json.dumps(agent_schema(), indent=2) + "\n"
