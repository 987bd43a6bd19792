"""Agents that a Python file defines."""

from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from twogear.engine.errors import ConfigError
from twogear.textfiles import check_python_encoding
from twogear.tools.modules import import_file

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
