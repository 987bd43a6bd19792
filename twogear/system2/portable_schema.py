"""A tool's JSON Schema in the few keywords that every provider takes.

The other keywords move into the descriptions, where the model still reads them. Nothing is loosened by
that: the gate checks each call against the original schema.
"""

from typing import Any
from urllib.parse import unquote

from twogear.engine.canonical import dumps

Schema = dict[str, Any]

_KEPT = ("type", "description", "properties", "required", "items", "anyOf", "enum", "minimum", "maximum")
_SILENT = ("$schema", "$id", "$comment", "$defs", "definitions", "title", "discriminator")
_MOST_REFERENCES = 500
"""References to references can double a schema at each level."""


def portable(schema: Schema) -> Schema:
    top = _Rewriter(schema).rewrite(schema, ("#",))
    # At the top, OpenAI and Anthropic take only a plain object.
    alternatives = top.pop("anyOf", [])
    properties = dict(top.get("properties", {}))
    for name in dict.fromkeys(name for each in alternatives for name in each.get("properties", {})):
        forms = [each["properties"][name] for each in alternatives if name in each.get("properties", {})]
        properties.setdefault(name, _any_of(forms))
    if alternatives:
        _note(top, {"anyOf": alternatives})
    if "enum" in top:
        _note(top, {"enum": top.pop("enum")})
    return _without_stray_required(top | {"type": "object", "properties": properties})


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._references_left = _MOST_REFERENCES

    def rewrite(self, given: Any, within: tuple[str, ...]) -> Schema:
        """`within` holds the references that are being written out."""
        schema, within = self._flattened(given, within)

        def inner(part: Any) -> Schema:
            return self.rewrite(part, within)

        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        if isinstance(kinds := schema.get("type"), list):
            del schema["type"]
            about = {"description": schema.pop("description")} if "description" in schema else {}
            forms = [{"type": kind} if kind == "null" else schema | {"type": kind} for kind in kinds]
            return _any_of([inner(form) for form in forms]) | about
        if isinstance(kinds, str):
            schema["type"] = kinds.lower()
        if "anyOf" in schema:
            schema["anyOf"] = [inner(part) for part in schema["anyOf"]]
        if "properties" in schema:
            schema["properties"] = {name: inner(part) for name, part in schema["properties"].items()}
        if isinstance(schema.get("items"), list):
            schema["prefixItems"] = schema.pop("items")
        if "prefixItems" in schema:
            schema["prefixItems"] = [inner(part) for part in schema["prefixItems"]]
            rest = [inner(schema["items"])] if schema.get("items") else []
            schema["items"] = _any_of(schema["prefixItems"] + rest)
        elif schema.get("type") == "array" or "items" in schema:
            schema["items"] = inner(schema.get("items"))
        if isinstance(others := schema.pop("additionalProperties", None), dict):
            schema["additionalProperties"] = inner(others)
        kept = {key: value for key, value in schema.items() if key in _KEPT}
        if not all(isinstance(choice, str) for choice in kept.get("enum", ())):
            del kept["enum"]  # Gemini's hold only text.
        elif "enum" in kept:
            kept.setdefault("type", "string")
        _note(kept, {key: value for key, value in schema.items() if key not in (*kept, *_SILENT)})
        return _without_stray_required(kept) if "anyOf" not in kept and "properties" in kept else kept

    def _flattened(self, given: Any, within: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """A copy with its `$ref` and `allOf` merged in."""
        schema = dict(given) if isinstance(given, dict) else {}
        parts = list(schema.pop("allOf", ()))
        if reference := schema.pop("$ref", None):
            target = self._target(reference)
            self._references_left -= 1
            if reference in within or self._references_left < 0:
                target = {key: target[key] for key in ("type", "description") if key in target}
            parts.append(target)
            within = (*within, reference)
        for part in parts:
            flat, within = self._flattened(part, within)
            both = {}
            if "properties" in flat:
                both["properties"] = flat["properties"] | schema.get("properties", {})
            if "required" in flat:
                both["required"] = list(dict.fromkeys([*flat["required"], *schema.get("required", ())]))
            schema = flat | schema | both
        return schema, within

    def _target(self, reference: str) -> Schema:
        target: Any = self._root if reference == "#" or reference.startswith("#/") else None
        for step in reference.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): part for index, part in enumerate(target)}
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else {}


def _any_of(forms: list[Schema]) -> Schema:
    distinct = list({dumps(form): form for form in forms}.values())
    return {"anyOf": distinct} if len(distinct) > 1 else dict(*distinct)


def _note(schema: Schema, keywords: Schema) -> None:
    if keywords:
        said = dumps(keywords, ensure_ascii=False, sort_keys=True)
        schema["description"] = f"{schema.get('description', '')} {said}".lstrip()


def _without_stray_required(schema: Schema) -> Schema:
    """Gemini refuses a required name that is not among the properties."""
    stray = [name for name in schema.get("required", ()) if name not in schema["properties"]]
    if stray:
        schema["required"] = [name for name in schema["required"] if name not in stray]
        _note(schema, {"required": stray})
    return schema
