"""The `twogear` command."""

import io
import logging
import signal
import sys

import typer

from twogear.cli import audit, control, inbox, init, insight, jobs, learning, models, review, servers
from twogear.cli.terminal import tell
from twogear.engine.errors import Conflict, Forbidden, TwogearError

app = typer.Typer(
    help="Durable, audited agent jobs. Start with `twogear init DIR`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for commands in (init, servers, jobs, inbox, control, models, review, learning, insight):
    app.add_typer(commands.app)
app.add_typer(audit.app, name="audit")
app.add_typer(insight.playbook_app, name="playbook")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # Like Ctrl-C, so that whatever the command started is stopped on the way out.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    try:
        app(prog_name="twogear")
    except TwogearError as error:
        tell(f"Error: {error}", color="red")
        sys.exit(1 if isinstance(error, Conflict | Forbidden) else 2)
