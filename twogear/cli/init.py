"""Writing a first agent, and the schema that editors check it with."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from twogear.agentfile.finding import FILE_NAMES
from twogear.cli.options import AsJson
from twogear.cli.terminal import say, say_json
from twogear.engine.errors import ConfigError

app = typer.Typer()

_STARTER_FILES = ("agent.yaml", "tools.py", "examples.jsonl")
_GITIGNORE = b"# Twogear's local state and .env hold keys.\n.twogear/\n.env\n__pycache__/\n"


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    mcp: Annotated[
        str | None, typer.Option(metavar="COMMAND|URL", help="Start from this MCP server's tools.")
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable to pass to the server's command.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(help="For the server's URL, like 'Authorization: Bearer ${TOKEN}'.")
    ] = None,
    trust_read_only: Annotated[
        bool,
        typer.Option("--trust-read-only", help="Run tools that the server marks read-only without approval."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a working starter agent, or an agent for an MCP server."""
    if mcp is None and (env or header or trust_read_only):
        raise ConfigError("--env, --header and --trust-read-only are for an MCP server. Name it with --mcp.")
    written = (
        write_starter(folder)
        if mcp is None
        else _write_for_server(folder, mcp, env or [], header or [], trust_read_only)
    )
    if as_json:
        say_json({"folder": str(folder), "files": [str(file) for file in written]})
        return
    advice, first = "Try it", 'run "Where is order A-1042?"'
    if mcp is not None:
        gated = "write" if trust_read_only else "call"
        advice = f"Every {gated} needs approval until you lower its tool's risk in agent.yaml. Start the gate"
        first = "dev"
    say(f"Wrote {', '.join(file.name for file in written)} in {folder}. {advice}:")
    say(f"  cd {shlex.quote(str(folder))}\n  twogear {first}")


@app.command()
def schema(as_json: AsJson = False) -> None:
    """Print the JSON Schema of agent.yaml, for editors."""
    from twogear.agentfile.schema import schema_text

    say(schema_text().rstrip())


def write_starter(folder: Path) -> list[Path]:
    """Write a working agent into the folder, which is created if need be. Returns the new files."""
    makers = {name: files("twogear.starter").joinpath(name).read_bytes for name in _STARTER_FILES}
    return _write(folder, makers, _GITIGNORE + b"shop.db*\n")


def _write_for_server(
    folder: Path, server: str, variables: list[str], headers: list[str], trust_reads: bool
) -> list[Path]:
    from twogear.starter.from_mcp import agent_file

    return _write(
        folder,
        {
            "agent.yaml": lambda: agent_file(
                folder, server, variables, headers, trust_reads=trust_reads
            ).encode()
        },
        _GITIGNORE,
    )


def _write(folder: Path, makers: dict[str, Callable[[], bytes]], gitignore: bytes) -> list[Path]:
    """The contents are made once the folder exists, since a server is started in it."""
    from twogear.agentfile.schema import FILE_NAME, HEADER, schema_text

    written: list[Path] = []
    new_folders: list[Path] = []
    try:
        for path in (folder / name for name in (*makers, *FILE_NAMES)):
            if path.exists() or path.is_symlink():
                raise ConfigError(f"{path} exists already. Choose another folder, or move that file away.")
        new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        contents = {name: make() for name, make in makers.items()}
        contents["agent.yaml"] = HEADER.encode() + contents["agent.yaml"]
        extras = {FILE_NAME: schema_text().encode(), ".gitignore": gitignore}
        contents |= {name: content for name, content in extras.items() if not (folder / name).exists()}
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
        if ".gitignore" not in contents and b".env" not in (folder / ".gitignore").read_bytes().split():
            with (folder / ".gitignore").open("ab") as ignored:
                ignored.write(b"\n" + gitignore)
    except BaseException as error:
        with suppress(OSError):  # Half an agent would only make the next attempt fail.
            for path in written:
                path.unlink()
            for path in new_folders:
                path.rmdir()
        if not isinstance(error, OSError):
            raise
        cause = "it is not a folder" if folder.is_file() else error.strerror
        raise ConfigError(f"Cannot write to {folder}: {cause}. Choose another folder.") from None
    return written
