"""Options that several commands take."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twogear.agentfile.finding import read_env_beside
from twogear.cli.timeline import tell_record
from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError

if TYPE_CHECKING:
    from twogear.cli.client import CommandClient


def _with_its_env(agent: Path | None) -> Path | None:
    """The agent's `.env` may hold settings, which commands read before they load the agent."""
    if agent:
        read_env_beside(agent)
    return agent


AsJson = Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")]
AgentPath = Annotated[
    Path | None,
    typer.Option("--agent", callback=_with_its_env, help="The agent's file or folder. [default: .]"),
]
JobId = Annotated[str, typer.Argument(metavar="JOB")]
Tenant = Annotated[str | None, typer.Option(help="The tenant.")]


@contextmanager
def client(agent: Path | None) -> Iterator["CommandClient"]:
    from twogear.cli.client import CommandClient

    # Tools may run in this process. What they print must not end up in the command's result.
    with redirect_stdout(sys.stderr), CommandClient(agent=agent, on_record=tell_record) as opened:
        yield opened


def parse_json(option: str, text: str | None) -> Any:
    try:
        return None if text is None else loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"""{option} is not JSON: {error}. Write it like '{{"cents": 500}}'.""") from None


def parse_arguments(text: str | None) -> dict[str, Any] | None:
    args = parse_json("--args", text)
    if text is not None and not isinstance(args, dict):
        raise ConfigError("""--args is not a JSON object. Write it like '{"cents": 500}'.""")
    return None if text is None else dict(args)
