"""Finding an agent's file and the `.env` beside it. Commands import this before they know if they need one."""

import io
import os
from pathlib import Path

from twogear.engine.errors import ConfigError
from twogear.faults import log

FILE_NAMES = ("agent.yaml", "agent.yml")

_env_files: dict[Path, dict[str, str]] = {}
"""By the agent's folder."""
_exported: dict[str, str] = {}
"""What those files have added to this process's environment."""


def in_current_folder() -> bool:
    return any(Path(name).exists() for name in FILE_NAMES)


def find_agent_file(path: Path) -> Path:
    """The variables of its `.env` are set from here on."""
    read_env_beside(path := path.expanduser())
    if not path.is_dir():
        return path
    found = [path / name for name in FILE_NAMES if (path / name).exists()]
    if len(found) > 1:
        raise ConfigError(f"{found[0]}: there is also an {found[1].name} beside it. Keep one, or name one.")
    if not found:
        raise ConfigError(
            f"{path.absolute() / FILE_NAMES[0]}: there is no such file. "
            "Name the agent with --agent PATH, or write one with `twogear init DIR`."
        )
    return found[0]


def read_env_beside(agent: Path) -> None:
    """Tools and libraries read the process's environment, so the variables go there. Its own values win."""
    agent = agent.expanduser()
    if not any(os.path.isfile(file) for file in (agent, *(agent / name for name in FILE_NAMES))):  # noqa: PTH113
        return
    folder = (agent if agent.is_dir() else agent.parent).resolve()
    _env_files[folder] = _read_env(folder / ".env")
    inherited = _inherited()
    added = {name: value for name, value in _env_files[folder].items() if name not in inherited}
    _exported.update(added)
    os.environ.update(added)


def variables_for(file: Path) -> dict[str, str]:
    """What a file's references read. Where a process has several agents, none gets another's key."""
    folder = file.parent.resolve()
    own = next((_env_files[each] for each in (folder, *folder.parents) if each in _env_files), None)
    return dict(os.environ) if own is None else own | _inherited()


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _exported.get(name) != value}


def _read_env(path: Path) -> dict[str, str]:
    if not path.is_file():  # A folder of this name is a virtual environment.
        return {}
    if not os.access(path, os.R_OK):  # A container's user often may not, and is given the variables instead.
        log.warning("%s is not readable by this user, so its variables are not set from it.", path)
        return {}
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    from twogear.textfiles import read_text

    text = read_text(path)
    # The library skips a line that it cannot read. The line is not quoted: it may hold a secret.
    for binding in parse_stream(io.StringIO(text)):
        is_name = (binding.key or "_").replace(".", "_").replace("-", "_").isidentifier()
        if binding.error or not is_name or (binding.key and binding.value is None):
            written, start = binding.original
            line = start + written.removesuffix(written.lstrip()).count("\n")
            raise ConfigError(f"{path}:{line}: this line is not NAME=value. Correct it, or close its quote.")
    return {
        name: value for name, value in dotenv_values(stream=io.StringIO(text)).items() if value is not None
    }
