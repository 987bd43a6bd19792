"""Commands for what waits for people."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from twogear.cli.options import AgentPath, AsJson, client, parse_arguments, parse_json
from twogear.cli.terminal import say, say_json, tell
from twogear.cli.timeline import item_lines, report
from twogear.engine.errors import ConfigError, Conflict, Forbidden

if TYPE_CHECKING:
    from twogear.cli.client import CommandClient
    from twogear.schemas.api import Item, Job

_OUTCOMES: dict[str, Literal["done", "retry", "failed"]] = {
    "done": "done",
    "retry": "retry",
    "failed": "failed",
}


def _prompt(question: str) -> str:
    return str(
        typer.prompt(f"{question} (Enter leaves it in the inbox)", default="", show_default=False, err=True)
    ).strip()


def _choice(question: str, choices: tuple[str, ...]) -> str | None:
    while typed := _prompt(f"{question} [{'/'.join(choices)}]").lower():
        if chosen := next((choice for choice in choices if choice.startswith(typed)), None):
            return chosen
    return None


def _decide(twogear: "CommandClient", item: "Item") -> "Job | None":
    if item.kind in ("question", "escalation"):
        text = _prompt("Your answer")
        return twogear.answer(item.id, text) if text else None
    if item.kind == "unknown_outcome":
        outcome = _choice("What became of it?", tuple(_OUTCOMES))
        return twogear.resolve(item.id, _OUTCOMES[outcome]) if outcome else None
    choice = _choice("Approve?", ("yes", "no"))
    return (
        None if choice is None else twogear.approve(item.id) if choice == "yes" else twogear.reject(item.id)
    )


def ask(twogear: "CommandClient", job: "Job") -> "Job | None":
    """The job once it has ended or waits again. None if the item is left for later."""
    for line in list(item_lines(job.pending[0]))[:-1]:
        tell(line, color="yellow")
    try:
        decided = _decide(twogear, job.pending[0])
    except Conflict as error:
        tell(str(error))
        decided = job
    except Forbidden as error:
        tell(str(error))
        return None
    return decided and twogear.follow_on(decided)


app = typer.Typer()

ItemId = Annotated[str, typer.Argument(metavar="ITEM")]
Reason = Annotated[str | None, typer.Option(help="Why. It goes on record.")]


@app.command()
def inbox(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """List what waits for a person, oldest first."""
    with client(agent) as twogear:
        items = twogear.inbox()
    if as_json:
        say_json(items)
    else:
        say("\n\n".join("\n".join(item_lines(item)) for item in items) or "Nothing waits.")


@app.command()
def approve(
    item: ItemId,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="Arguments to change. null removes one.")
    ] = None,
    reason: Reason = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Approve one exact call."""
    changes = parse_arguments(args)
    with client(agent) as twogear:
        report(twogear.approve(item, args=changes, reason=reason), as_json)


@app.command()
def reject(item: ItemId, reason: Reason = None, agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Reject a call, or stop a job that waits for an answer."""
    with client(agent) as twogear:
        report(twogear.reject(item, reason=reason), as_json)


@app.command()
def answer(
    item: ItemId,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]")] = None,
    tool: Annotated[str | None, typer.Option(help="Answer an escalation with a call to this tool.")] = None,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="That call's arguments.")] = None,
    reason: Reason = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question or an escalation."""
    arguments = parse_arguments(args)
    with client(agent) as twogear:
        report(twogear.answer(item, text, tool=tool, args=arguments, reason=reason), as_json)


@app.command()
def resolve(
    item: ItemId,
    done: Annotated[bool, typer.Option("--done", help="It took effect.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="It did not. Send it again.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="It did not. Go on without it.")] = False,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="With --done: what it returned.")] = None,
    reason: Reason = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Say what became of a call whose outcome is unknown."""
    if done + retry + failed != 1 or (result is not None and not done):
        raise ConfigError("Give exactly one of --done (which may have a --result), --retry and --failed.")
    outcome: Literal["done", "retry", "failed"] = "done" if done else "retry" if retry else "failed"
    value = parse_json("--result", result)
    with client(agent) as twogear:
        report(twogear.resolve(item, outcome, result=value, reason=reason), as_json)
