"""Writing the starter agent."""

from importlib.resources import files
from pathlib import Path

from twogear.engine.errors import ConfigError

_STARTER_FILES = ("agent.yaml", "tools.py", "examples.jsonl")
_GITIGNORE = b"# Twogear's local state holds an API key.\n.twogear/\n__pycache__/\nshop.db*\n"


def write_starter(folder: Path) -> list[Path]:
    """Write a working agent into the folder, which is created if need be. Returns the new files."""
    contents = {name: files("twogear.starter").joinpath(name).read_bytes() for name in _STARTER_FILES}
    written: list[Path] = []
    try:
        for path in (folder / name for name in (*contents, "agent.yml")):
            if path.exists() or path.is_symlink():
                raise ConfigError(f"{path} exists already. Choose another folder, or move that file away.")
        if not (folder / ".gitignore").exists():
            contents[".gitignore"] = _GITIGNORE
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except OSError as error:
        for path in written:  # Half an agent would only make the next attempt fail.
            path.unlink()
        cause = "it is not a folder" if folder.is_file() else error.strerror
        raise ConfigError(f"Cannot write to {folder}: {cause}. Choose another folder.") from None
    return written
