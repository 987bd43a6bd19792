"""Cross-checks of the allowlist: within itself, and against what the tools say about themselves."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from twogear.agentfile.document import KeyPath, suggestion
from twogear.engine import templates
from twogear.engine.arguments.validation import argument_fault, schema_fault
from twogear.engine.errors import ConfigError, SpecError
from twogear.engine.job import waits
from twogear.engine.job.transcript import ASK_USER, WAIT
from twogear.engine.policy.gate import tools_named_in
from twogear.engine.policy.rules import Condition
from twogear.engine.spec.agent import AgentSpec, Invocation, ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.templates import references
from twogear.tools import workspace

_KEYWORDS_THAT_ADD_PARAMETERS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties")
_SCHEMA_KEYWORDS = {
    *_KEYWORDS_THAT_ADD_PARAMETERS,
    *("type", "enum", "const", "properties", "required", "items", "default", "description"),
}
_COMPARED_WITH_TOOL = re.compile(r"""(?<![\w.])tool\s*(?:[=!]=\s*('[^']*'|"[^"]*")|in\s*\[([^\]]*)\])""")

Offered = Sequence[tuple[Descriptor, str | None]]
"""Each descriptor with its MCP server's name, or with None for a Python function."""


def _templates(name: str, rules: ToolRules) -> Iterator[tuple[KeyPath, Any, tuple[str, ...]]]:
    """Each template of a tool: where it is, its text, and the roots that it may use."""
    for parameter, binding in rules.args.items():
        yield ("tools", name, "args", parameter), binding, ("context", "results")
    yield ("tools", name, "reply"), rules.reply, ("result", "args", "context")
    yield (
        ("tools", name, "summary"),
        rules.summary,
        ("args", "context", *(["preview"] if rules.preview else [])),
    )
    for key, invocation in _invocations(rules).items():
        roots = ("args", "context", *{"check": ["idempotency_key"], "undo": ["result"]}.get(key, []))
        for parameter, part in invocation.args.items():
            yield ("tools", name, key, "args", parameter), part, roots


def _invocations(rules: ToolRules) -> dict[str, Invocation]:
    found = {"check": rules.check, "preview": rules.preview, "undo": rules.undo}
    return {key: invocation for key, invocation in found.items() if invocation}


def check_rules(allowed: Mapping[str, ToolRules]) -> None:
    """Raise a `SpecError` for a mistake that shows without the tools' schemas."""
    for name, rules in allowed.items():
        if name == ASK_USER:
            raise SpecError(
                ("tools", name), "the planner asks its questions under this name. Rename the tool"
            )
        for path, template, roots in _templates(name, rules):
            check_template(path, template, roots)
        for parameter, binding in rules.args.items():
            if isinstance(binding, Pattern) and "\b" in binding.pattern:
                raise SpecError(
                    ("tools", name, "args", parameter, "pattern"),
                    r"\b in double quotes is a backspace. Put the pattern in single quotes",
                )
            for reference in references(binding):
                _check_result_field(("tools", name, "args", parameter), reference, allowed)
        for key, invocation in _invocations(rules).items():
            _check_invocation(("tools", name, key), invocation, allowed)
        if rules.preview and not rules.summary:
            raise SpecError(
                ("tools", name, "preview"), "a preview is read for the `summary`. Add one that uses it"
            )
        if rules.undo and rules.effect == "read":
            raise SpecError(
                ("tools", name, "undo"), "a read has nothing to undo. Remove this, or correct `effect`"
            )
        try:
            if rules.check:
                Condition(rules.check.done_if, ("result", "args"))
        except ConfigError as error:
            raise SpecError(("tools", name, "check", "done_if"), str(error)) from None


def check_agent(spec: AgentSpec) -> None:
    check_schema(("output",), spec.output)
    known = [*spec.tools, *spec.playbooks]
    for index, rule in enumerate(spec.policy.rules):
        compared = "".join(map("".join, _COMPARED_WITH_TOOL.findall(rule.condition)))
        for name in re.findall(r"""['"]([^'"]*)['"]""", compared):
            # A policy may be shared with agents that have other tools, so only a near miss is taken for a slip.
            alike = [each for each in known if abs(len(each) - len(name)) <= 1]
            near = difflib.get_close_matches(name.casefold(), alike, n=1, cutoff=1 - 1.1 / max(len(name), 2))
            if (
                name not in known
                and near
                and not any(each in compared for each in (f"'{near[0]}'", f'"{near[0]}"'))
            ):
                raise SpecError(
                    ("policy", "rules", index, "if"),
                    f"there is no tool {name!r}, so this rule would not do its work. {suggestion(name, near)}",
                )
        for name in tools_named_in(rule.condition):
            if name not in spec.tools:
                remedy = suggestion(name, spec.tools, otherwise="Name an allowed tool")
                raise SpecError(
                    ("policy", "rules", index, "if"), f"`results.{name}` would always be empty. {remedy}"
                )


def check_schema(path: KeyPath, schema: dict[str, Any] | None) -> None:
    if schema is not None and (fault := schema_fault(schema)):
        raise SpecError(path, f"this is no JSON Schema: {fault}. Correct it")
    if schema and not schema.keys() & _SCHEMA_KEYWORDS:
        raise SpecError(
            path,
            "this is no JSON Schema, and would take any value. "
            "Write one like {type: string} or {type: object, properties: {paid: {type: integer}}}",
        )


def check_constant(path: KeyPath, tool: Tool, name: str, value: Any) -> None:
    if not references(value) and (
        fault := argument_fault({name: value}, tool.descriptor.only(name).input_schema)
    ):
        raise SpecError(path, f"this value does not fit {tool.name} ({fault}). Correct it")


def check_template(path: KeyPath, template: Any, roots: tuple[str, ...]) -> None:
    for reference in references(template):
        root = reference.partition(".")[0]
        if "[" in reference or "|" in reference or "" in reference.split("."):
            raise SpecError(
                path, f"{{{{{reference}}}}} is not a dotted path. Write one like {roots[0]}.a.0.b"
            )
        if root not in roots:
            raise SpecError(
                path,
                f"{{{{{reference}}}}} names nothing that is known here. Begin it with {' or '.join(roots)}",
            )
    if fault := templates.fault_in(template):
        raise SpecError(path, fault.replace("context.id", f"{roots[0]}.id"))


def _check_result_field(path: KeyPath, reference: str, allowed: Mapping[str, ToolRules]) -> None:
    if reference.partition(".")[0] != "results":
        return
    fields = [f"results.{name}.{field}" for name, rules in allowed.items() for field in rules.trusted]
    if not any(reference == field or reference.startswith(f"{field}.") for field in fields):
        remedy = suggestion(reference, fields, otherwise="Write it like results.get_order.id")
        raise SpecError(path, f"{{{{{reference}}}}} is not among a tool's `trusted` fields. {remedy}")


def _check_invocation(path: KeyPath, invocation: Invocation, allowed: Mapping[str, ToolRules]) -> None:
    kind, name, where = path[-1], invocation.tool, (*path, "tool")
    if name not in allowed:
        fitting = [each for each, rules in allowed.items() if (rules.effect == "read") != (kind == "undo")]
        remedy = suggestion(name, fitting, otherwise="List it under `tools`")
        raise SpecError(where, f"{name!r} is not an allowed tool. {remedy}")
    if kind == "undo":
        if allowed[name].effect == "read":
            raise SpecError(where, f"{name!r} is a read, and so undoes nothing. Name a write")
    elif allowed[name].effect != "read":
        raise SpecError(where, f"a {kind} must change nothing. Use a tool with `effect: read`, not {name!r}")
    elif allowed[name].needs_approval:
        raise SpecError(
            where, f"a {kind} runs unattended, but {name!r} needs approval. Use one that does not"
        )


def join(spec: AgentSpec, offered: Offered, *, unlisted: Collection[str], partial: bool) -> dict[str, Tool]:
    """The allowed tools. With `partial`, a name that nothing offers is left for a server to offer."""
    sources: dict[str, list[tuple[Descriptor, str | None]]] = {}
    for descriptor, server in offered:
        sources.setdefault(descriptor.name, []).append((descriptor, server))
    tools = {}
    for name, rules in spec.tools.items():
        if name in sources:
            tools[name] = _tool(spec, rules, sources[name])
        elif name == WAIT:
            unset = {} if "risk" in rules.model_fields_set else {"risk": "low"}
            tools[name] = Tool(
                descriptor=waits.TOOL,
                rules=rules.model_copy(update={"effect": "read"} | unset),
                built_in=True,
            )
        elif not partial:
            spare = [other for other in (*sources, *unlisted) if other not in spec.tools]
            remedy = suggestion(name, spare, otherwise="Add what offers it to `python` or `mcp`")
            if name in workspace.NAMES:
                remedy = "For Twogear's own, set `workspace: true`"
            raise SpecError(("tools", name), f"no Python function or MCP server offers this tool. {remedy}")
    for tool in tools.values():
        _check_parameters(tool, tools)
    return tools


def _tool(spec: AgentSpec, rules: ToolRules, sources: Offered) -> Tool:
    descriptor, server = sources[0]
    path = ("tools", descriptor.name)
    if len(sources) > 1:
        owners = [f"the MCP server {owner!r}" if owner else "a Python function" for _, owner in sources]
        if spec.workspace and descriptor.name in workspace.NAMES:
            owners[owners.index("a Python function")] = "`workspace: true`"
        if descriptor.name in spec.harnesses:
            owners[-1] = "`harnesses`"
        raise SpecError(path, f"this name is offered twice, by {' and by '.join(owners)}. Rename or drop one")
    if fault := schema_fault(descriptor.input_schema):
        raise SpecError(
            path, f"its input schema is unusable: {fault}. Correct the tool, or take it off the list"
        )
    if server is not None and rules.timeout is None:
        rules = rules.model_copy(update={"timeout": spec.mcp[server].timeout})
    return Tool(descriptor=descriptor, rules=rules, server=server)


def _check_parameters(tool: Tool, tools: Mapping[str, Tool]) -> None:
    for parameter in tool.rules.args:
        require_parameter(("tools", tool.name, "args", parameter), tool, parameter)
    for path, template, _ in _templates(tool.name, tool.rules):
        for reference in references(template):
            if reference.startswith("args."):
                require_parameter(path, tool, reference.split(".")[1])
    for key, invocation in _invocations(tool.rules).items():
        path, called = ("tools", tool.name, key, "args"), tools.get(invocation.tool)
        if called is None:
            continue
        for parameter, value in invocation.args.items():
            require_parameter((*path, parameter), called, parameter)
            check_constant((*path, parameter), called, parameter, value)
        for parameter in called.descriptor.input_schema.get("required", ()):
            if parameter not in invocation.args:
                raise SpecError(
                    path, f"{invocation.tool} requires the argument {parameter!r}. Add it to the {key}"
                )


def require_parameter(path: KeyPath, tool: Tool, parameter: str) -> None:
    schema = tool.descriptor.input_schema
    takes_others = schema.get("additionalProperties", "properties" not in schema) is not False
    if takes_others or any(keyword in schema for keyword in _KEYWORDS_THAT_ADD_PARAMETERS):
        return
    if parameter not in (parameters := schema.get("properties", {})):
        raise SpecError(
            path, f"{tool.name} has no parameter {parameter!r}. {suggestion(parameter, parameters)}"
        )
