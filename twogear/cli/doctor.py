"""Checking an agent and its installation."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import typer

from twogear.cli.options import AgentPath, AsJson
from twogear.cli.terminal import say, say_json

app = typer.Typer()


@app.command()
def doctor(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Check the services, model, device, tools and LLM. Exit 1 if there is a fault."""
    from twogear.launch.doctor import examine

    findings = []
    with redirect_stdout(sys.stderr):  # The agent's modules may print as they are imported.
        for finding in examine(agent):
            findings.append(finding)
            if not as_json:
                status = "FAULT" if finding.status == "fault" else finding.status
                say(f"{status:8} {finding.check:9} {finding.message}")
    faults, warnings = (sum(each.status == status for each in findings) for status in ("fault", "warning"))
    if as_json:
        say_json({"ok": not faults, "findings": [asdict(finding) for finding in findings]})
    else:
        say(f"\nFaults: {faults}. Warnings: {warnings}.")
    raise typer.Exit(1 if faults else 0)
