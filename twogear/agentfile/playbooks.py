"""Checking playbooks against the tools' schemas, and presenting each as a tool that can be routed to."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from twogear.agentfile.allowlist import check_template, require_parameter
from twogear.agentfile.document import KeyPath, suggestion
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import ConfigError, SpecError
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.policy.rules import compiled
from twogear.engine.spec.agent import RISKS, AgentSpec, ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.spec.playbook import Generate, Pick, Playbook, Step, form_of
from twogear.engine.templates import references

_RESERVED = ("inputs", "context", "item", "result")


def check(spec: AgentSpec, tools: Mapping[str, Tool]) -> None:
    """`tools` may lack those whose MCP server has not been started. They are checked when it has."""
    for name, playbook in spec.playbooks.items():
        path = ("playbooks", name)
        if name in (*spec.tools, ASK_USER):
            raise SpecError(path, "a tool has this name too. Rename the playbook")
        for input_name, binding in playbook.inputs.items():
            check_template((*path, "inputs", input_name), binding, ("context",))
        known = ["inputs", "context"]
        for index, step in enumerate(playbook.steps):
            _check_step((*path, "steps", index), step, playbook, known, spec, tools)
            if step.id in (*known, *_RESERVED):
                raise SpecError(
                    (*path, "steps", index, "id"), f"the name {step.id!r} is taken. Choose another"
                )
            known += [step.id] if step.id else []
        _check_expression((*path, "verify"), playbook.verify, known)
        _check_references((*path, "reply"), playbook.reply, playbook, known)


def _check_expression(path: KeyPath, source: str | None, known: list[str], returns: str = "BOOL") -> None:
    try:
        if source is not None:
            compiled(source, tuple(known), returns)
    except ConfigError as error:
        raise SpecError(path, str(error)) from None


def _check_references(path: KeyPath, template: Any, playbook: Playbook, known: list[str]) -> None:
    check_template(path, template, tuple(known))
    for root, *rest in (reference.split(".") for reference in references(template)):
        if root == "inputs" and rest and rest[0] not in playbook.inputs:
            remedy = suggestion(rest[0], playbook.inputs, otherwise="Add it to `inputs`")
            raise SpecError(path, f"this playbook has no input {rest[0]!r}. {remedy}")


def _check_list(path: KeyPath, source: str, playbook: Playbook, known: list[str]) -> None:
    if "{{" in source:
        _check_references(path, source, playbook, known)
    else:
        _check_expression(path, source, known, "LIST")


def _check_step(
    path: KeyPath,
    step: Step,
    playbook: Playbook,
    known: list[str],
    spec: AgentSpec,
    tools: Mapping[str, Tool],
) -> None:
    if step.for_each is not None:
        _check_list((*path, "for_each"), step.for_each, playbook, known)
    inside = [*known, "item"] if step.for_each is not None else known
    _check_expression((*path, "if"), step.condition, inside)
    _check_expression((*path, "expect"), step.expect, [*known, "result"])
    if step.tool is None:
        return
    if step.tool not in spec.tools:
        remedy = suggestion(step.tool, spec.tools, otherwise="List it under `tools`")
        raise SpecError((*path, "tool"), f"{step.tool!r} is not an allowed tool. {remedy}")
    tool = tools.get(step.tool)
    for name, argument in step.args.items():
        here = (*path, "args", name)
        try:
            form = form_of(argument)
        except ValidationError as error:
            first = error.errors()[0]
            raise SpecError(
                here, f"{first['loc'][0]}: {first['msg']}. See the forms in docs/how-to/playbooks.md"
            ) from None
        if isinstance(form, Pick):
            _check_list(here, form.pick, playbook, inside)
            check_template(here, form.describe, ("item",))
        elif not isinstance(form, Pattern):
            _check_references(
                here, form.generate if isinstance(form, Generate) else argument, playbook, inside
            )
        if tool:
            require_parameter(here, tool, name)
            if form is None and not references(argument):
                _check_constant(here, tool, name, argument)
    for name in tool.descriptor.input_schema.get("required", ()) if tool else ():
        if name not in step.args:
            raise SpecError(path, f"{step.tool} requires the argument {name!r}. Add it to this step's `args`")


def _check_constant(path: KeyPath, tool: Tool, name: str, value: Any) -> None:
    if fault := argument_fault({name: value}, tool.descriptor.only(name).input_schema):
        raise SpecError(path, f"this value does not fit {tool.name} ({fault}). Correct it")


def as_tool(name: str, playbook: Playbook, tools: Mapping[str, Tool]) -> Tool:
    """Its risk is that of its riskiest step that no person approves, which sets the floor for routing to it."""
    called = [tools[step.tool].rules for step in playbook.steps if step.tool]
    patterns = {key: bound for key, bound in playbook.inputs.items() if isinstance(bound, Pattern)}
    schema = {
        "type": "object",
        "properties": {key: _schema_of_input(key, playbook, tools) for key in patterns},
        "required": list(patterns),
        "additionalProperties": False,
    }
    rules = ToolRules(
        risk=max((each.risk for each in called if not each.needs_approval), key=RISKS.index, default="low"),
        effect="read" if all(each.effect == "read" for each in called) else "once",
        approval="none",
        args=dict(patterns),
        reply=playbook.reply or "",
    )
    writes = {step.tool for step in playbook.steps if step.tool and tools[step.tool].rules.effect != "read"}
    descriptor = Descriptor(name=name, description=playbook.description, input_schema=schema)
    return Tool(descriptor=descriptor, rules=rules, writes=tuple(sorted(writes)))


def _schema_of_input(name: str, playbook: Playbook, tools: Mapping[str, Tool]) -> dict[str, Any]:
    """An input has the type of the first parameter that it is passed to whole. Otherwise it is text."""
    for step in playbook.steps:
        for parameter, argument in step.args.items():
            if (
                step.tool
                and isinstance(argument, str)
                and argument.replace(" ", "") == f"{{{{inputs.{name}}}}}"
            ):
                found = tools[step.tool].descriptor.input_schema.get("properties", {}).get(parameter)
                if isinstance(found, dict) and "'$ref'" not in repr(found):
                    return {key: value for key, value in found.items() if key != "default"}
    return {"type": "string"}
