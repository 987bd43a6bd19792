"""Python functions as tools: the decorator, and the loading of a module that uses it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from pydantic import ValidationError

from twogear.engine.catalog import Descriptor
from twogear.engine.errors import ConfigError
from twogear.engine.spec import ToolRules
from twogear.tools.modules import import_file
from twogear.tools.parameters import Context, Parameters

__all__ = ["Context", "PythonTool", "as_python_tool", "load_tools", "tool"]

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "__twogear_tool__"


@dataclass(frozen=True)
class _Declaration:
    name: str | None = None
    description: str | None = None
    rules: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PythonTool:
    function: Callable[..., Any]
    descriptor: Descriptor
    rules: dict[str, Any]
    """Only the keys that the decorator was given, so that they can be merged with the agent file's."""
    parameters: Parameters


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **rules: Any
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, description: str | None = None, **rules: Any
) -> Any:
    """Declares a function as a tool. The keywords are the keys of a `tools` entry in the agent file.

    The schema comes from the type hints and the description from the docstring. Calling the
    function directly works as before, and passes no gate.
    """
    _check_rules(rules)

    def declare(function: Function) -> Function:
        if not callable(function):
            raise ConfigError(f"@tool takes keywords only. Write @tool(name={function!r})")
        # A wrapper carries the mark, so one function or bound method can be declared more than once.
        declared = _wrap(function)
        setattr(declared, _MARK, _Declaration(name, description, rules))
        return cast(Function, declared)

    return declare if function is None else declare(function)


def as_python_tool(function: Callable[..., Any]) -> PythonTool:
    """Describes a function, decorated or plain."""
    declaration: _Declaration = getattr(function, _MARK, _Declaration())
    name = declaration.name or getattr(function, "__name__", "")
    if not callable(function) or name in ("", "<lambda>"):
        raise ConfigError(f"{function!r} is not a named function. Wrap it: twogear.tool(name=...)(function)")
    written = inspect.unwrap(function)
    if inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written):
        raise ConfigError(f"tool {name} is a generator, so calling it would run nothing. Return a list")
    parameters = Parameters(function, name)
    description = declaration.description or inspect.getdoc(getattr(written, "func", function)) or ""
    descriptor = Descriptor(name=name, description=description, input_schema=parameters.schema)
    return PythonTool(function, descriptor, dict(declaration.rules), parameters)


def load_tools(path: Path) -> list[PythonTool]:
    """The decorated functions that a module defines or imports."""
    values = list(vars(import_file(path)).values())
    declared = [value for value in values if isinstance(_mark_of(value), _Declaration)]
    tools: dict[str, PythonTool] = {}
    for function in {id(function): function for function in declared}.values():
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else path
        try:
            found = as_python_tool(function)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        if tools.setdefault(found.descriptor.name, found) is not found:
            raise ConfigError(f"{place}: two tools are named {found.descriptor.name}. Rename one")
    return list(tools.values())


def _mark_of(value: Any) -> Any:
    # Static, because a module's globals may hold proxies that act on any attribute access.
    return inspect.getattr_static(value, _MARK, None)


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    async def call_async(*args: Any, **keywords: Any) -> Any:
        return await function(*args, **keywords)

    def call(*args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)

    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def _check_rules(rules: dict[str, Any]) -> None:
    try:
        ToolRules.model_validate(rules)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            keys = ", ".join(["name", "description", *ToolRules.model_fields])
            raise ConfigError(f"@tool has no key `{key}`. Use one of: {keys}") from None
        cause = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"@tool({key}): {cause}") from None
