"""Agents that are defined in Python: by the arguments of `Agent(...)`, or in a script."""

import os
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from twogear.agentfile.document import Document
from twogear.engine.errors import ConfigError
from twogear.system1.data.examples import Example, example_from
from twogear.system1.data.rows import BadRow
from twogear.textfiles import check_python_encoding
from twogear.tools.python.declaration import PythonTool, as_python_tool, import_file


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def document_of(arguments: Mapping[str, Any]) -> Document:
    given = {key: plain(value) for key, value in arguments.items() if value is not None}
    return Document(f"Agent({arguments['name']!r})", given)


def take_functions(document: Document) -> list[PythonTool]:
    """Turn a list of functions and mappings into the file's `tools` mapping, and return the functions."""
    if not isinstance(document.data.get("tools"), list):
        return []
    functions: list[PythonTool] = []
    entries: dict[str, Any] = {}
    for index, entry in enumerate(document.data["tools"]):
        if isinstance(entry, dict):
            for name in entry.keys() & entries.keys():
                raise document.error(("tools", name), "two mappings give this tool's rules. Keep one")
            entries |= entry
        elif callable(entry) or isinstance(entry, PythonTool):
            try:
                functions.append(entry if isinstance(entry, PythonTool) else as_python_tool(entry))
            except ConfigError as error:
                raise document.error(("tools", index), str(error)) from None
        else:
            raise document.error(
                ("tools", index), "this is not a tool. Give a function, or a mapping like {'name': {...}}"
            )
    document.data["tools"] = dict.fromkeys(function.descriptor.name for function in functions) | entries
    return functions


def take_example_rows(document: Document) -> list[Any] | None:
    system1 = document.data.get("system1")
    if not isinstance(system1, dict) or not isinstance(system1.get("examples"), list):
        return None
    rows: list[Any] = system1.pop("examples")
    # The spec has no place for rows, so it could not otherwise tell that there are examples.
    if rows and system1.get("mode") is None:
        system1["mode"] = "active"
    return rows


def examples_from(document: Document, rows: list[Any], tools: Collection[str]) -> list[Example]:
    examples = []
    for index, given in enumerate(rows):
        row, path = given.row() if isinstance(given, Example) else given, ("system1", "examples", index)
        if not isinstance(row, dict):
            raise document.error(
                path, "this is not an example. Write it like {'text': 'Hello', 'tool': None}"
            )
        try:
            examples.append(example_from(row, tools))
        except BadRow as fault:
            raise document.error(path, str(fault).removesuffix(".")) from None
    return examples


Wanted = TypeVar("Wanted")

_running: ContextVar[Path | None] = ContextVar("running_script", default=None)


def base_folder() -> Path:
    """What relative paths start from: the folder of the file that is being run, else the current one."""
    script = _running.get()
    return script.parent if script else Path.cwd()


def only_instance(path: Path, kind: type[Wanted]) -> Wanted:
    """Run the file, and return the one object of this kind at its top level."""
    found = {id(value): (name, value) for name, value in _run(path).items() if isinstance(value, kind)}
    if not found:
        raise ConfigError(f"{path}: it defines no agent. Add `agent = twogear.Agent(...)` at its top level.")
    if len(found) > 1:
        names = ", ".join(name for name, _ in found.values())
        raise ConfigError(f"{path}: it defines several agents ({names}). Keep one in each file.")
    return next(iter(found.values()))[1]


def _run(path: Path) -> dict[str, object]:
    check_python_encoding(path)
    token = _running.set(path.resolve())
    try:
        return vars(import_file(path))
    finally:
        _running.reset(token)
