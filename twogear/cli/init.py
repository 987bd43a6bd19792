"""Writing the starter agent."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from twogear.cli.options import AsJson
from twogear.cli.terminal import say, say_json
from twogear.engine.errors import ConfigError

app = typer.Typer()

_STARTER_FILES = ("agent.yaml", "tools.py", "examples.jsonl")
_GITIGNORE = b"# Twogear's local state holds an API key.\n.twogear/\n__pycache__/\nshop.db*\n"


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write a working starter agent."""
    written = write_starter(folder)
    if as_json:
        say_json({"folder": str(folder), "files": [str(file) for file in written]})
    else:
        say(f"Wrote {', '.join(file.name for file in written)} in {folder}. Try it:")
        say(f'  cd {shlex.quote(str(folder))}\n  twogear run "Where is order A-1042?"')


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
