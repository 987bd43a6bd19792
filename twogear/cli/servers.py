"""Commands that keep Twogear running."""

import signal
import sys
import time
from collections.abc import Coroutine
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from twogear.cli.options import AgentPath, AsJson
from twogear.cli.terminal import say, say_json, tell
from twogear.engine.errors import Unavailable

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
DEFAULT_PORT = 8420


@app.command()
def dev(port: Port = DEFAULT_PORT, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Run Temporal, Postgres, a worker, the API and the console until stopped."""
    from twogear.agent import Agent
    from twogear.api.app import listen
    from twogear.launch.home import Connection, Home
    from twogear.launch.stack import LocalStack
    from twogear.settings import read_settings
    from twogear.starter.clients import client_lines
    from twogear.store.keys import new_key

    settings = read_settings()
    home = Home(settings.home)
    # A shell starts background commands with Ctrl-C ignored, but this one should always stop on it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr):
        loaded = Agent.load(agent or ".")
        with home.held_by_dev(), closing(LocalStack(settings, home.dev_key(new_key()))) as stack:
            stack.serve(listen("127.0.0.1", port), agent=loaded)
            running = stack.workers[loaded.name]
            try:
                home.publish(Connection(stack.url, stack.key, loaded.name, str(loaded.source)))
                tell(running.system1)
                tell(f"Console (this link signs in once, within an hour): {stack.sign_in_link()}")
                if loaded.spec.mcp:
                    tell(client_lines(stack.url, loaded.name, stack.calls_key()))
                _announce(
                    {"url": stack.url, "agent": loaded.name},
                    as_json,
                    f"The key is in {home.folder / 'connection.json'}.",
                )
                while not running.failed.done():
                    time.sleep(0.5)
            finally:
                home.withdraw()
            raise Unavailable("The worker has stopped by itself. See the log above, and start again.")


def _announce(ready: dict[str, str], as_json: bool, note: str = "") -> None:
    if as_json:
        say_json(ready)
    else:
        say(
            f"Ready: {', '.join(f'{name} {value}' for name, value in ready.items())}. {note} Ctrl-C stops it.".replace(
                "  ", " "
            )
        )


def _until_stopped(work: Coroutine[Any, Any, None]) -> None:
    import asyncio

    async def stoppable() -> None:
        task = asyncio.ensure_future(work)
        for ending in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    with redirect_stdout(sys.stderr):
        asyncio.run(stoppable())


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Off loopback, put TLS in front.")] = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    agent: Annotated[Path | None, typer.Option(help="The agent for jobs that name none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the API and the console, on your own Temporal and Postgres."""
    from twogear.agent import read_agent_name
    from twogear.launch import production

    name = None if agent is None else read_agent_name(agent)
    _until_stopped(production.serve(host, port, name, lambda url: _announce({"url": url}, as_json)))


@app.command()
def worker(
    decisions: Annotated[
        bool, typer.Option("--decisions", help="Serve only System 1's encoder, for the agent's job workers.")
    ] = False,
    device: Annotated[
        Literal["auto", "cpu", "cuda"] | None, typer.Option(help="Where System 1 runs. [default: auto]")
    ] = None,
    backend: Annotated[
        Literal["onnx", "onnx-fp32", "torch"] | None, typer.Option(help="What it runs on. [default: onnx]")
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent's worker, on your own Temporal and Postgres."""
    from twogear.agent import Agent
    from twogear.launch import production

    def ready(system1: str) -> None:
        tell(system1)
        _announce({"agent": loaded.name}, as_json)

    with redirect_stdout(sys.stderr):
        loaded = Agent.load(agent or ".")
    _until_stopped(production.work(loaded, ready, decisions=decisions, device=device, backend=backend))


@app.command()
def migrate(
    restored: Annotated[
        bool, typer.Option("--restored", help="It comes from a backup: halt, and ask before open jobs write.")
    ] = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Bring the database's schema up to date."""
    import asyncio

    from twogear.launch.embedded import Services
    from twogear.settings import read_settings
    from twogear.store import restores
    from twogear.store.database import Database
    from twogear.store.migrate import migrate

    async def apply(url: str) -> list[str]:
        applied = await migrate(url)
        if restored:
            async with Database(url) as database:
                await restores.declare(database)
        return applied

    settings = read_settings()
    if settings.database_url is None:
        tell(
            f"TWOGEAR_DATABASE_URL is not set, so this is the local database in {settings.home}.",
            color="yellow",
        )
    with Services(settings, temporal=False) as services:
        applied = asyncio.run(apply(services.database_url))
    if as_json:
        say_json({"applied": applied})
    else:
        say(f"Applied {', '.join(applied)}." if applied else "The schema is up to date.")
