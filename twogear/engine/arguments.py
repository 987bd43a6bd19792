"""Filling a tool's arguments from its bindings. A value is found or it is missing; none is guessed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.bindings import Pattern
from twogear.engine.catalog import Tool
from twogear.engine.contracts import Issue, Origin
from twogear.engine.schemas import argument_fault
from twogear.engine.templates import MissingValue, as_text, look_up, references, render

# Scripts from U+2E80 on put no spaces between words, so touching one of their letters joins nothing.
_LETTER = r"[^\W\u2e80-\U0010ffff]"
_TOKEN = re.compile(rf"(?:(?<![\w.-])[-−]?\.?(?=\d))?{_LETTER}+(?:(?:[-./:@+]|(?<=\d)[,'](?=\d)){_LETTER}+)*")
# Fifteen digits are exact in every JSON reader. "1,000" is left out: it is one in half of the world.
_INTEGER = re.compile(r"[-+]?[0-9]{1,15}")
_DECIMAL = re.compile(r"[-+]?[0-9]{0,15}\.[0-9]{1,15}")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAX_NESTING = 8


@dataclass
class Arguments:
    """Fit to propose only when there are no issues."""

    values: dict[str, Any] = field(default_factory=dict)
    template: dict[str, Any] = field(default_factory=dict)
    """`values`, with references to the context left as they were written."""
    origin: dict[str, Origin] = field(default_factory=dict)
    issues: list[Issue] = field(default_factory=list)


class _Unfit(Exception):
    def __init__(self, code: str, allowed: list[Any] | None = None) -> None:
        self.code = code
        self.allowed = allowed


def bind(tool: Tool, text: str, context: Mapping[str, Any]) -> Arguments:
    """Issues have the codes `missing_argument`, `ambiguous_argument` and `invalid_argument`."""
    schema = tool.descriptor.input_schema
    required = schema.get("required", [])
    bound = Arguments()
    for name, binding in tool.rules.args.items():
        forms = _forms(schema.get("properties", {}).get(name), schema)
        paths = references(binding)
        source = "user" if isinstance(binding, Pattern) else next(iter(paths), None)
        try:
            if isinstance(binding, Pattern):
                value = _extract(binding.pattern, text, forms)
            else:
                value = _convert(_fill(binding, context), forms)
        except _Unfit as unfit:
            if unfit.code != "missing_argument" or name in required:
                issue = Issue(field=name, code=unfit.code, suggested_source=source, allowed=unfit.allowed)
                bound.issues.append(issue)
            continue
        bound.values[name] = value
        bound.template[name] = binding if paths else value
        bound.origin[name] = "user" if isinstance(binding, Pattern) else "context"
    bound.issues += [
        Issue(field=name, code="missing_argument") for name in required if name not in tool.rules.args
    ]
    if not bound.issues and (fault := argument_fault(bound.values, schema)):
        at_fault = (name for name in bound.values if fault.startswith((f"{name}:", f"{name}.")))
        bound.issues.append(Issue(field=next(at_fault, "arguments"), code="invalid_argument"))
    return bound


def _fill(template: Any, context: Mapping[str, Any]) -> Any:
    scope = {"context": context}
    try:
        if all(look_up(path, scope) is not None for path in references(template)):
            return render(template, scope)
    except MissingValue:
        pass
    raise _Unfit("missing_argument")


def _extract(pattern: str, text: str, forms: list[dict[str, Any]]) -> Any:
    tokens = list(_TOKEN.finditer(text))
    values: list[Any] = []
    listed = False
    for match in re.finditer(pattern, text):
        groups = [group for group in match.groups() if group is not None] if match.groups() else [match[0]]
        if not groups or not groups[0].strip():
            continue
        # A look-behind says that the value is meant to start inside a token.
        edges = [match.end()] if pattern.startswith("(?<=") else match.span()
        cut = [token[0] for token in tokens if any(token.start() < edge < token.end() for edge in edges)]
        if any(not re.search(r"[^\W\d]", token) for token in cut):
            # The pattern cannot read the number that was given. Leaving it out would change the request.
            raise _Unfit("invalid_argument")
        listed |= any(
            "/" in token and all(re.fullmatch(pattern, p) for p in token.split("/")) for token in cut
        )
        if not cut and (value := _convert(groups[0].strip(), forms)) not in values:
            values.append(value)
    if listed or len(values) > 1:
        raise _Unfit("ambiguous_argument")
    if not values:
        raise _Unfit("missing_argument")
    return values[0]


def _forms(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """The alternatives that a property's schema offers, each with at most one type."""
    if not isinstance(schema, dict) or depth > _MAX_NESTING:
        return [{}]
    if str(schema.get("$ref")).startswith("#/"):
        try:
            return _forms(look_up(schema["$ref"][2:].replace("/", "."), root), root, depth + 1)
        except MissingValue:
            return [{}]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": kind} for kind in schema["type"]]
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if branches and "type" not in schema:
        return [form for branch in branches for form in _forms(branch, root, depth + 1)]
    if schema.get("type") == "array":
        return [schema | {"items": _forms(schema.get("items"), root, depth + 1)}]
    return [schema | {"enum": [schema["const"]]} if "const" in schema else schema]


def _convert(value: Any, forms: list[dict[str, Any]]) -> Any:
    """Read text as the schema's type. Other values have a type already, and the schema judges it."""
    if type(value) is int and {form.get("type") for form in forms} - {"null"} == {"string"}:
        value = str(value)
    if not isinstance(value, str):
        return value
    for form in forms:
        if (converted := _read_as(value, form)) is not None:
            return converted
    raise _Unfit("invalid_argument", [option for form in forms for option in form.get("enum", [])] or None)


def _read_as(text: str, form: dict[str, Any]) -> Any:
    if "enum" in form:
        if text in form["enum"]:
            return text
        options = [option for option in form["enum"] if _spelling(as_text(option)) == _spelling(text)]
        return options[0] if len(options) == 1 else None
    match form.get("type", "string"):
        case "string":
            return text
        case "boolean":
            return _TRUTHS.get(text.casefold())
        case "integer" | "number" if _INTEGER.fullmatch(text):
            return int(text)
        case "number" if _DECIMAL.fullmatch(text):
            return float(text)
        case "array" if isinstance(form.get("items"), list):
            return [_convert(text, form["items"])]
    return None


def _spelling(text: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+", " ", text.casefold())
