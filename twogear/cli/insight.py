"""Commands that read the history as a whole: replay, report, playbook propose."""

import typer

app = typer.Typer()
playbook_app = typer.Typer(help="Draft playbooks from past jobs.", no_args_is_help=True)
