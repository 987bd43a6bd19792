"""Commands that start and show jobs."""

import sys
from typing import Annotated

import typer

from twogear.cli.inbox import ask
from twogear.cli.options import AgentPath, AsJson, JobId, client, parse_json
from twogear.cli.terminal import one_line, say, say_json, say_table, tell
from twogear.cli.timeline import job_lines, report
from twogear.engine.errors import ConfigError

app = typer.Typer()

_EXIT_CODES = {"completed": 0, "running": 0, "waiting": 3}


def _pairs(option: str, pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise ConfigError(f"{option} {pair} has no name or no value. Write it as NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise ConfigError(f"{option} gives {name} twice. Give it once.")
    return found


@app.command()
def run(
    goal: Annotated[str | None, typer.Argument(metavar="[GOAL]")] = None,
    playbook: Annotated[
        str | None, typer.Option(metavar="NAME", help="Start this playbook, with no goal.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="K=V", help="A playbook's input: JSON, unless it is a string. Repeatable."
        ),
    ] = None,
    job_id: Annotated[str | None, typer.Option("--id", help="The same id is the same job.")] = None,
    context: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A trusted value. Repeatable.")
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Do not wait for the job.")] = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Start a job and follow it.

    Exit 0: completed. 1: ended otherwise. 2: bad usage or agent file. 3: waiting.
    """
    values, given = _pairs("--context", context), _pairs("--input", inputs)
    if goal is not None and (playbook or given):
        raise ConfigError("A job has a goal or a playbook. Drop the goal, or --playbook and --input.")
    if not (playbook or (goal and goal.strip())):
        raise ConfigError("The goal is empty. Say what the job should do, or name a --playbook.")
    with client(agent) as twogear:
        job = twogear.start(goal, playbook, given, job_id, values)
        if detach and not twogear.can_leave(job):
            tell("No stack is up to leave the job to, so it is followed here. `twogear dev` keeps one up.")
            detach = False
        try:
            job = job if detach else twogear.wait(job.id)
            while job.pending and not (detach or as_json) and sys.stdin.isatty() and sys.stderr.isatty():
                if (answered := ask(twogear, job)) is None:
                    break
                job = answered
        except (KeyboardInterrupt, typer.Abort):
            tell(f"\nThe job is kept. The same command with --id {job.id} follows it again.")
            raise typer.Exit(130) from None
        if detach and not as_json:
            say(job.id)
        else:
            report(job, as_json)
    raise typer.Exit(0 if detach and job.status == "waiting" else _EXIT_CODES.get(job.status, 1))


@app.command()
def jobs(
    status: Annotated[str | None, typer.Option(help="Only jobs with this status.")] = None,
    session: Annotated[
        str | None, typer.Option(help="Only the calls of this outside agent's session.")
    ] = None,
    before: Annotated[str | None, typer.Option(metavar="JOB", help="Only jobs older than this one.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000)] = 100,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with client(agent) as twogear:
        found = twogear.jobs(status=status, session=session, before=before, limit=limit)
    if as_json:
        say_json(found)
        return
    rows = (
        (
            job.id,
            job.status,
            f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
            job.usage.steps,
            one_line(job.goal or "(erased)", 60),
        )
        for job in found
    )
    say_table(("JOB", "STATUS", "STARTED", "STEPS", "GOAL"), rows, empty="No jobs.")
    if len(found) == limit:
        tell(f"There may be older jobs: --before {found[-1].id}")


@app.command()
def show(job_id: JobId, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Show a job, step by step."""
    with client(agent) as twogear:
        job = twogear.show(job_id)
        if as_json:
            say_json(job)
            return
        for line in job_lines(job, twogear.audit_show(job_id, full=False)):
            say(line)


@app.command()
def cancel(job_id: JobId, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """End a job. A write in flight is seen to its end first."""
    with client(agent) as twogear:
        report(twogear.cancel(job_id), as_json)


@app.command()
def send(
    job_id: JobId,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The event's name.")] = None,
    data: Annotated[str | None, typer.Option(metavar="JSON", help="The event's data.")] = None,
    text: Annotated[str | None, typer.Option(help="A message for the planner, instead of an event.")] = None,
    event_id: Annotated[str | None, typer.Option("--id", help="The same id counts once.")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Send a job an event, or steer it with a message. An event that comes early is kept."""
    value = parse_json("--data", data)
    with client(agent) as twogear:
        report(twogear.send(job_id, name, value, text=text, id=event_id), as_json)


@app.command()
def retry(
    job_id: JobId,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="K=V", help="A new limit, such as steps=50 or time=1h. Repeatable."),
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Go on with a failed or stopped job, and follow it. No write is repeated. Exit codes are as for `run`."""
    limits = _pairs("--budget", budget)
    with client(agent) as twogear:
        job = twogear.follow_on(twogear.retry(job_id, budget=limits))
        report(job, as_json)
    raise typer.Exit(_EXIT_CODES.get(job.status, 1))
