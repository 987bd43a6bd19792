"""The `twogear` command."""

import gc
import io
import logging
import os
import signal
import sys
from pathlib import Path

import typer

from twogear.agentfile.finding import read_env_beside
from twogear.cli import (
    audit,
    control,
    decide,
    doctor,
    inbox,
    init,
    insight,
    jobs,
    learning,
    models,
    review,
    servers,
)
from twogear.cli.terminal import tell
from twogear.engine.errors import Conflict, Forbidden, TwogearError
from twogear.faults import log

app = typer.Typer(
    help="Durable, audited agent jobs. Start with `twogear init DIR`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (init, servers, doctor, jobs, inbox, control, models, decide, review, learning, insight):
    app.add_typer(commands.app)
app.add_typer(audit.app, name="audit")
app.add_typer(insight.playbook_app, name="playbook")


def _configure_log() -> bool:
    """Whether the log is JSON."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    if not any(name.upper().startswith("TWOGEAR_LOG_") for name in os.environ):
        return False  # Reading the settings would slow `--help` down.
    from twogear.settings import read_settings
    from twogear.telemetry import logs

    logs.configure(settings := read_settings())
    return settings.log_format == "json"


def main() -> None:
    gc.set_threshold(20_000)  # At the default, collecting takes a tenth of a command's start.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Like Ctrl-C, so that whatever the command started is stopped on the way out.
    for ending in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP.
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    json_log = False
    try:
        if not any(argument.partition("=")[0] == "--agent" for argument in sys.argv):
            read_env_beside(Path())
        json_log = _configure_log()
        app(prog_name="twogear")
    except TwogearError as error:
        if json_log:
            log.error("%s", error)
        else:
            tell(f"Error: {error}", color="red")
        sys.exit(1 if isinstance(error, Conflict | Forbidden) else 2)
