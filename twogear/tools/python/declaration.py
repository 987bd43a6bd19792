"""Python functions as tools: the decorator, and the loading of a module that uses it."""

import functools
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast, overload

from pydantic import ValidationError

from twogear.engine.errors import ConfigError
from twogear.engine.spec.agent import ToolRules
from twogear.engine.spec.catalog import Descriptor
from twogear.tools.python.parameters import Context, Parameters

_siblings: dict[str, Path] = {}
"""The folder of each module that a tool module imported from beside itself. As global as sys.modules."""


def import_file(path: Path) -> ModuleType:
    """Runs the file under a name of its own, so that two agents may each have a tools.py."""
    path = path.resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Correct the path under `python`") from None
    module = ModuleType(f"twogear_tools_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    folder = path.parent
    _forget_siblings_outside(folder)
    known = set(sys.modules)
    sys.modules[module.__name__] = module  # Dataclasses and pydantic look their module up.
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise ConfigError(_explain(error, path)) from None
    finally:
        # Last from now on: imports inside functions still work, and shadow no library.
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        _siblings.update({name: folder for name in set(sys.modules) - known if _is_from(folder, name)})
    return module


def _is_from(folder: Path, name: str) -> bool:
    top = name.partition(".")[0]
    attributes = getattr(sys.modules.get(top), "__dict__", {})
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return str(folder / f"{top}.py") in places or str(folder / top) in places


def _forget_siblings_outside(folder: Path) -> None:
    """Otherwise a second agent's `import database` would get the first agent's."""
    for name, home in list(_siblings.items()):
        top = name.partition(".")[0]
        if home != folder and ((folder / f"{top}.py").is_file() or (folder / top).is_dir()):
            sys.modules.pop(name, None)
            del _siblings[name]


def _explain(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename or path}:{error.lineno or 1}: {error.msg}. Correct the syntax"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename) == path
        or (Path(frame.filename).parent == path.parent and frame.filename != __file__)
    ]
    place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else path
    if isinstance(error, ConfigError):
        return f"{place}: {error}"
    if isinstance(error, ModuleNotFoundError):
        return f"{place}: {error}. Install it beside twogear, or correct the import"
    return f"{place}: importing it raised {type(error).__name__}: {error}. Correct the module"


__all__ = ["Context", "PythonTool", "as_python_tool", "load_tools", "tool"]

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "__twogear_tool__"


@dataclass(frozen=True)
class _Declaration:
    name: str | None = None
    description: str | None = None
    rules: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] | None = None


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
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    **rules: Any,
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parameters: dict[str, Any] | None = None,
    **rules: Any,
) -> Any:
    """Declares a function as a tool. The keywords are the keys of a `tools` entry in the agent file.

    The schema comes from the type hints, unless `parameters` gives a JSON Schema, and the description
    from the docstring. Calling the function directly works as before, and passes no gate.
    """
    _check_rules(rules)
    if not isinstance(parameters, dict | None):
        raise ConfigError(
            "@tool(parameters): this is no JSON Schema. Give a dict, such as Model.model_json_schema()"
        )

    def declare(function: Function) -> Function:
        if not callable(function):
            raise ConfigError(f"@tool takes keywords only. Write @tool(name={function!r})")
        # A wrapper carries the mark, so one function or bound method can be declared more than once.
        declared = _wrap(function)
        setattr(declared, _MARK, _Declaration(name, description, rules, parameters))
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
    parameters = Parameters(function, name, declaration.parameters)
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
            keys = ", ".join(["name", "description", "parameters", *ToolRules.model_fields])
            raise ConfigError(f"@tool has no key `{key}`. Use one of: {keys}") from None
        cause = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(f"@tool({key}): {cause}") from None
