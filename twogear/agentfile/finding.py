"""Finding an agent's file. Commands import this before they know whether they need to read one."""

from pathlib import Path

from twogear.engine.errors import ConfigError

FILE_NAMES = ("agent.yaml", "agent.yml")


def in_current_folder() -> bool:
    return any(Path(name).exists() for name in FILE_NAMES)


def find_agent_file(path: Path) -> Path:
    path = path.expanduser()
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
