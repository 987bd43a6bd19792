"""Commands for the audit."""

import json
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twogear.cli.insight import moment
from twogear.cli.options import AgentPath, AsJson, JobId, client
from twogear.cli.terminal import one_line, say, say_json, say_table, tell
from twogear.engine.audit.words import call_text
from twogear.engine.canonical import dumps
from twogear.engine.errors import ConfigError

if TYPE_CHECKING:
    from twogear.schemas.api import Verification
    from twogear.schemas.insights import CallRecord

app = typer.Typer(help="Show, verify, export and erase the audit.", no_args_is_help=True)

OptionalJob = Annotated[str | None, typer.Argument(metavar="[JOB]")]


@app.command()
def show(job_id: OptionalJob = None, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Show a job's records, or the tenant's register."""
    with client(agent) as twogear:
        records = twogear.audit_show(job_id, full=as_json)
        if as_json:
            say_json(list(records))
            return
        for record in records:
            say(f"{record.seq:>4}  {record.at:%Y-%m-%d %H:%M:%S}Z  {record.hash[:12]}  {record.kind}")
            say(
                "      "
                + " ".join(
                    f"{key}={json.dumps(value)}" for key, value in record.data.items() if value is not None
                )
            )
            if record.content:
                say(f"      {one_line(dumps(record.content, ensure_ascii=False), 300)}")


class _Source(StrEnum):
    system1 = "system1"
    system2 = "system2"
    code = "code"
    human = "human"
    external = "external"


def _call(call: "CallRecord") -> str:
    tool = call.tool or "(no such tool)"
    text = f"{tool} (erased)" if call.args is None else one_line(call_text(tool, call.args), 100)
    return f"{text}: {one_line(call.summary, 100)}" if call.summary else text


@app.command()
def calls(
    tool: Annotated[str | None, typer.Option(help="Only calls of this tool.")] = None,
    approved_by: Annotated[str | None, typer.Option(help="A key's name, or a person's address.")] = None,
    source: Annotated[_Source | None, typer.Option(help="Who proposed the call.")] = None,
    outcome: Annotated[
        str | None, typer.Option(help="Such as ok, failed, unknown, blocked or rejected.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="7d, 12h, 30m, a date or a time.")] = None,
    until: Annotated[str | None, typer.Option(help="The same. A date takes in that whole day.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV for a spreadsheet.")] = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """List calls, newest first: who proposed and approved each, and what came of it."""
    if as_csv and as_json:
        raise ConfigError("Give --csv or --json, not both.")
    wanted: dict[str, Any] = {"tool": tool, "approved_by": approved_by, "outcome": outcome}
    wanted |= {"source": source and source.value, "since": moment("--since", since)}
    wanted["until"] = moment("--until", until, end_of_day=True)
    stdout = sys.stdout.buffer
    with client(agent) as twogear:
        found = twogear.audit_calls(**wanted, csv=stdout if as_csv else None)
    if as_csv:
        return
    if as_json:
        say_json(found)
        return
    rows = (
        (
            *(f"{call.at.astimezone():%Y-%m-%d %H:%M}", call.job, call.seq, call.source),
            *(", ".join(call.approved_by) or None, call.outcome),
            _call(call),
        )
        for call in found
    )
    say_table(
        ("WHEN", "JOB", "RECORD", "SOURCE", "APPROVED BY", "OUTCOME", "CALL"), rows, empty="No call matches."
    )


def _verify_file(file: Path, public_key: str | None) -> "Verification":
    from twogear.engine.audit.export import verify_export
    from twogear.schemas.api import Verification

    try:
        with file.open("rb") as lines:
            return Verification(**verify_export(lines, public_key))
    except OSError as error:
        raise ConfigError(
            f"{file} cannot be read: {error.strerror}. Name a file from `twogear audit export`."
        ) from None


@app.command()
def verify(
    job_id: OptionalJob = None,
    file: Annotated[Path | None, typer.Option(help="Verify this export instead, with no services.")] = None,
    public_key: Annotated[str | None, typer.Option(help="The key that must have signed the export.")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Verify every chain. Exit 1 names the first broken record."""
    if (file and job_id) or (public_key and not file):
        raise ConfigError("Give a JOB to verify in the database, or --file (and --public-key) for an export.")
    if file:
        result = _verify_file(file, public_key)
    else:
        with client(agent) as twogear:
            result = twogear.audit_verify(job_id)
    if as_json:
        say_json(result)
    elif result.broken:
        say(f"BROKEN: {result.broken.message}.")
    else:
        say(f"Verified {result.records:,} records of {result.jobs:,} job{'' if result.jobs == 1 else 's'}.")
    if result.ok and file and not public_key:
        tell(
            f"Signed by {result.signed_by}. Anyone can sign: pass --public-key to require yours.",
            color="yellow",
        )
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def export(
    job_id: OptionalJob = None,
    out: Annotated[Path | None, typer.Option(help="Write to this file, not to stdout.")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Export the audit as signed JSON Lines."""
    if out and out.is_dir():
        raise ConfigError(f"{out} is a folder. Give --out the name of a file.")
    stdout = sys.stdout.buffer
    with client(agent) as twogear:
        if out is None:
            twogear.audit_export(stdout, job_id)
            return
        # An export that fails halfway must not replace a good one.
        draft = out.with_name(f"{out.name}.part")
        try:
            with draft.open("w+b") as file:
                twogear.audit_export(file, job_id)
                file.seek(0)
                public_key = json.loads(file.readline())["public_key"]
            draft.replace(out)
        except OSError as error:
            raise ConfigError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
        finally:
            with suppress(OSError):
                draft.unlink()
    if as_json:
        say_json({"file": str(out), "public_key": public_key})
    else:
        say(f"Wrote {out}, signed by {public_key}.")


@app.command()
def erase(job_id: JobId, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Erase an ended job's content for good. Its chain still verifies."""
    with client(agent) as twogear:
        job = twogear.audit_erase(job_id)
    if as_json:
        say_json(job)
    else:
        say(f"The content of job {job.id} is erased.")
