"""Checking playbooks against the tools' schemas, and presenting each as a tool that can be routed to."""

import time
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from twogear.agentfile.allowlist import check_constant, check_schema, check_template, require_parameter
from twogear.agentfile.document import KeyPath, suggestion
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import ConfigError, SpecError
from twogear.engine.job import waits
from twogear.engine.job.transcript import ASK_USER
from twogear.engine.limits import MAX_GENERATIONS
from twogear.engine.policy.rules import compiled
from twogear.engine.spec.agent import RISKS, AgentSpec, ToolRules
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.engine.spec.fields import Pattern
from twogear.engine.spec.playbook import Generate, Pick, Playbook, Step, WaitFor, form_of
from twogear.engine.templates import references

_DEFINITIONS = ("$defs", "definitions")
_RESERVED = ("inputs", "context", "item", "result")


def check(spec: AgentSpec, tools: Mapping[str, Tool]) -> None:
    """`tools` may lack those whose MCP server has not been started. They are checked when it has."""
    for name, playbook in spec.playbooks.items():
        path = ("playbooks", name)
        if name in (*spec.tools, ASK_USER):
            raise SpecError(path, "a tool has this name too. Rename the playbook")
        _check_inputs((*path, "inputs"), playbook)
        _check_descent([name], spec.playbooks)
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
        _check_references((*path, "result"), playbook.result, playbook, known)
        check_schema((*path, "output"), playbook.output)
        _check_result((*path, "result"), name, spec)
    for name, schedule in spec.schedules.items():
        if schedule.playbook:
            _check_start(("schedules", name), schedule.playbook, schedule.inputs, spec, tools)
            if references(schedule.inputs):
                raise SpecError(
                    ("schedules", name, "inputs"), "these are constants. Write the values themselves"
                )


def _check_result(path: KeyPath, name: str, spec: AgentSpec) -> None:
    """What can be seen now should not stop a job after its writes."""
    playbook = spec.playbooks[name]
    is_child = any(step.playbook == name for each in spec.playbooks.values() for step in each.steps)
    schema = playbook.output or (None if is_child else spec.output) or {}
    for key in schema.get("required", ()) if isinstance(playbook.result, dict) else ():
        if key not in playbook.result:
            remedy = "Add it" if playbook.output else "Add it, or give the playbook an `output` of its own"
            raise SpecError(path, f"`output` requires {key!r}. {remedy}")


def _check_inputs(path: KeyPath, playbook: Playbook) -> None:
    for name, binding in playbook.fixed.items():
        check_template((*path, name), binding, ("context",))
    defined: dict[tuple[str, str], Any] = {}
    for name, schema in playbook.schemas.items():
        check_schema((*path, name), schema)
        if "default" in schema and (fault := argument_fault(schema["default"], schema)):
            raise SpecError((*path, name, "default"), f"this does not fit its schema ({fault}). Correct it")
        for keyword in _DEFINITIONS:
            for key, definition in schema.get(keyword, {}).items():
                if defined.setdefault((keyword, key), definition) != definition:
                    raise SpecError(
                        (*path, name, keyword, key), "another input defines this otherwise. Rename one"
                    )
    for name, given in playbook.inputs.items():
        try:
            if isinstance(given, dict) and name not in playbook.schemas:
                Pattern(**given)
        except ValidationError as error:
            raise SpecError(
                (*path, name, "pattern"), error.errors()[0]["msg"].removeprefix("Value error, ")
            ) from None


def _check_descent(line: list[str], playbooks: Mapping[str, Playbook]) -> None:
    for index, step in enumerate(playbooks[line[-1]].steps):
        if step.playbook is None or step.playbook not in playbooks:
            continue
        path, longer = ("playbooks", line[-1], "steps", index, "playbook"), [*line, step.playbook]
        if step.playbook in line:
            raise SpecError(path, f"these playbooks form a cycle: {' -> '.join(longer)}. Take one step out")
        if len(line) > MAX_GENERATIONS:
            why = f"child jobs may nest {MAX_GENERATIONS} deep, and {' -> '.join(longer)} is deeper"
            raise SpecError(path, f"{why}. Merge two of them")
        _check_descent(longer, playbooks)


def _check_start(
    path: KeyPath, name: str, inputs: dict[str, Any], spec: AgentSpec, tools: Mapping[str, Tool]
) -> None:
    if name not in spec.playbooks:
        remedy = suggestion(name, spec.playbooks, otherwise="Add it under `playbooks`")
        raise SpecError((*path, "playbook"), f"there is no playbook {name!r}. {remedy}")
    _check_inputs(("playbooks", name, "inputs"), spec.playbooks[name])
    started = Tool(descriptor=_descriptor(name, spec.playbooks[name], tools))
    for key, value in inputs.items():
        require_parameter((*path, "inputs", key), started, key)
        check_constant((*path, "inputs", key), started, key, value)
    for key in started.descriptor.input_schema["required"]:
        if key not in inputs:
            raise SpecError(path, f"{name} requires the input {key!r}. Add it to `inputs`")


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
    if isinstance(wait := step.wait, WaitFor):
        _check_references((*path, "wait"), [wait.until, wait.event], playbook, known)
        try:
            if wait.until and not references(wait.until):
                waits.moment(wait.until, time.time())
        except ValueError as error:
            raise SpecError((*path, "wait", "until"), str(error)) from None
    if step.playbook:
        _check_references((*path, "inputs"), step.inputs, playbook, inside)
        _check_start(path, step.playbook, step.inputs, spec, tools)
    if step.tool is None:
        return
    if step.tool in tools and tools[step.tool].built_in and not spec.mcp:
        raise SpecError(
            (*path, "tool"), "this tool is the planner's. In a playbook, write a step like `wait: 2h`"
        )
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
            if form is None:
                check_constant(here, tool, name, argument)
    for name in tool.descriptor.input_schema.get("required", ()) if tool else ():
        if name not in step.args:
            raise SpecError(path, f"{step.tool} requires the argument {name!r}. Add it to this step's `args`")


def _tools_of(name: str, playbooks: Mapping[str, Playbook]) -> set[str]:
    """Its own, and its children's."""
    steps = playbooks[name].steps
    own = {step.tool for step in steps if step.tool}
    return own.union(*(_tools_of(step.playbook, playbooks) for step in steps if step.playbook))


def _descriptor(name: str, playbook: Playbook, tools: Mapping[str, Tool]) -> Descriptor:
    properties = {key: _schema_of_input(key, playbook, tools) for key in playbook.patterns} | playbook.schemas
    schema: dict[str, Any] = {
        "type": "object",
        "properties": {
            key: {word: part for word, part in each.items() if word not in _DEFINITIONS}
            for key, each in properties.items()
        },
        "required": [key for key, each in properties.items() if "default" not in each],
        "additionalProperties": False,
    }
    # An input's references begin at the root, which is now this object.
    for keyword in _DEFINITIONS:
        if found := {
            key: part for each in properties.values() for key, part in each.get(keyword, {}).items()
        }:
            schema[keyword] = found
    return Descriptor(name=name, description=playbook.description, input_schema=schema)


def as_tool(name: str, playbooks: Mapping[str, Playbook], tools: Mapping[str, Tool]) -> Tool:
    """Its risk is that of its riskiest step that no person approves, which sets the floor for routing to it."""
    playbook, names = playbooks[name], sorted(_tools_of(name, playbooks))
    called = [tools[each].rules for each in names]
    rules = ToolRules(
        risk=max((each.risk for each in called if not each.needs_approval), key=RISKS.index, default="low"),
        effect="read" if all(each.effect == "read" for each in called) else "once",
        approval="none",
        args=dict(playbook.patterns),
        reply=playbook.reply or "",
    )
    writes = tuple(each for each in names if tools[each].rules.effect != "read")
    return Tool(descriptor=_descriptor(name, playbook, tools), rules=rules, writes=writes)


def _schema_of_input(name: str, playbook: Playbook, tools: Mapping[str, Tool]) -> dict[str, Any]:
    """An input has the type of the first parameter that it is passed to whole. Otherwise it is text."""
    for step in playbook.steps:
        for parameter, argument in step.args.items():
            if (
                step.tool
                and step.tool in tools
                and isinstance(argument, str)
                and argument.replace(" ", "") == f"{{{{inputs.{name}}}}}"
            ):
                found = tools[step.tool].descriptor.input_schema.get("properties", {}).get(parameter)
                if isinstance(found, dict) and "'$ref'" not in repr(found):
                    return {key: value for key, value in found.items() if key != "default"}
    return {"type": "string"}
