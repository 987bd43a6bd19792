"""The schema head: what is wrong with a call's arguments, and the repairs that invent nothing."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from twogear.engine.arguments import trusted
from twogear.engine.arguments.forms import Unfit, convert, nearest_option
from twogear.engine.arguments.parameters import Parameter, parameters_of
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.paths import MissingValue, flatten, look_up
from twogear.engine.spec.catalog import Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.templates import references, render
from twogear.schemas.system1 import Issue, Origin

_DESCRIBE_FIELDS = ("$schema", "$defs", "definitions", "properties")
_LIMITS = (
    ("too_long", ("maxLength", "maxItems")),
    ("too_short", ("minLength", "minItems")),
    ("out_of_range", ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")),
    ("pattern_mismatch", ("pattern",)),
)


def repair(
    tool: Tool, args: Mapping[str, Any], context: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Origin], list[Issue]]:
    """The arguments, the origin of each one that changed, and the issues that remain.

    Valid arguments come back as they are. A filled value has the origin `context`. A respelled one is
    `generated`, so that a repair never adds trust.
    """
    schema = tool.descriptor.input_schema
    repaired, issues = dict(args), []
    origins: dict[str, Origin] = {}
    if argument_fault(repaired, schema) is None:
        return repaired, origins, []
    parameters = parameters_of(schema)
    for name, parameter in parameters.items():
        if name in args and _fits(args[name], name, schema):
            continue
        if args.get(name) is None and parameter.required:
            source, value = _from_context(tool, parameter, context)
            if value is not None and _fits(value, name, schema):
                repaired[name], origins[name] = value, "context"
            else:
                allowed = parameter.options or None
                issues.append(
                    Issue(field=name, code="missing_required", suggested_source=source, allowed=allowed)
                )
        elif name in args:
            value = _respelled(args[name], parameter)
            if _fits(value, name, schema):
                repaired[name], origins[name] = value, "generated"
            else:
                issues.append(
                    Issue(field=name, code=_code(value, parameter), allowed=parameter.options or None)
                )
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        # Dropping one would change the call: it may be a misspelt `dry_run`.
        issues += [Issue(field=name, code="unknown_field") for name in args if name not in parameters]
    if not issues and argument_fault(repaired, schema):
        issues.append(Issue(field="arguments", code="schema_violation"))
    return repaired, origins, issues


def credentials_for(tool: Tool, args: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """The credential arguments that the call leaves out, with placeholders where the agent file puts them."""
    missing = {}
    for name, template in tool.credentials.items():
        if args.get(name) is None:
            with suppress(MissingValue):
                missing[name] = render(template, {"context": context})
    return missing


def retyped(tool: Tool, args: Mapping[str, Any]) -> dict[str, Any]:
    """A label's arguments in their parameters' types. An export writes 1999 as "1999"."""
    parameters = parameters_of(tool.descriptor.input_schema)
    return {
        name: value
        if name not in parameters or _fits(value, name, tool.descriptor.input_schema)
        else _respelled(value, parameters[name])
        for name, value in args.items()
    }


def _fits(value: Any, name: str, schema: dict[str, Any]) -> bool:
    kept = {key: part for key, part in schema.items() if key in _DESCRIBE_FIELDS}
    return argument_fault({name: value}, kept) is None


def _from_context(tool: Tool, parameter: Parameter, context: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Where the value should come from, and the value if that is sure."""
    binding = tool.rules.args.get(parameter.name)
    source, sure = trusted.context_source(tool, parameter.name, context)
    with suppress(MissingValue, Unfit):
        if isinstance(binding, Pattern):
            return "user", None  # The agent file says that the request gives it.
        if binding is not None:
            source, scope = next(iter(references(binding)), None), {"context": context}
            if all(look_up(path, scope) is not None for path in references(binding)):
                return source, convert(render(binding, scope), parameter.forms)
        elif source and sure:
            return source, convert(dict(flatten(context, "context"))[source], parameter.forms)
    return source, None


def _respelled(value: Any, parameter: Parameter) -> Any:
    if parameter.is_list:
        return [_respelled_item(item, parameter) for item in value] if isinstance(value, list) else value
    return _respelled_item(value, parameter)


def _respelled_item(value: Any, parameter: Parameter) -> Any:
    if isinstance(value, str) and parameter.options:
        nearest = nearest_option(value, parameter.options)
        return value if nearest is None else nearest
    with suppress(Unfit):
        converted = convert(value, parameter.item_forms)
        # Only a change of type that can be undone: "007" is not 7, nor "yes" true.
        if str(converted).casefold() == str(value).casefold():
            return converted
    return value


def _code(value: Any, parameter: Parameter) -> str:
    if parameter.options:
        return "enum_violation"

    def breaks(form: dict[str, Any], keywords: tuple[str, ...]) -> bool:
        part = {key: form[key] for key in keywords if key in form}
        return argument_fault({"value": value}, {"properties": {"value": part}}) is not None

    forms = [form for form in parameter.forms if not breaks(form, ("type",))]
    if not forms:
        return "type_mismatch"
    return next((code for code, keywords in _LIMITS if breaks(forms[0], keywords)), "schema_violation")
