"""Input schemas as servers and SDKs really write them."""

from typing import Any

from twogear.engine.arguments.validation import schema_fault

_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")


def standard_schema(given: dict[str, Any]) -> dict[str, Any]:
    """A valid one is left as it is, since tools are pinned by their schemas."""
    return dict(given if schema_fault(given) is None else _standard(given))


def _standard(given: Any) -> Any:
    """Translates the dialects of Gemini, OpenAPI 3.0 and older drafts into draft 2020-12."""
    if isinstance(given, list):
        return [_standard(each) for each in given]
    if not isinstance(given, dict):
        return given
    schema = {key: part for key, part in given.items() if part is not None or key in ("const", "default")}
    schema.pop("$schema", None)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    if isinstance(properties := schema.get("properties"), dict):
        marked = [name for name, p in properties.items() if isinstance(p, dict) and p.get("required") is True]
        if marked:
            schema["required"] = list(dict.fromkeys([*schema.get("required", []), *marked]))
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    for key, part in list(schema.items()):
        if key in _HOLD_SCHEMAS:
            schema[key] = _standard(part)
        elif key in _NAME_SCHEMAS and isinstance(part, dict):
            schema[key] = {name: _standard(each) for name, each in part.items()}
        elif key in _COUNTS and isinstance(part, str) and part.isdecimal():
            schema[key] = int(part)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if kind := schema.pop("type", None):
        written = [str(each).lower() for each in (kind if isinstance(kind, list) else [kind])]
        types = [_TYPES.get(each, each) for each in written] + ["null"] * (schema.pop("nullable", 0) is True)
        if "any" not in types:
            schema["type"] = types[0] if len(types) == 1 else list(dict.fromkeys(types))
    return schema
