"""Asking the person at the terminal what a waiting job should do."""

from typing import TYPE_CHECKING, Literal

import typer

from twogear.cli.terminal import tell
from twogear.cli.timeline import item_lines
from twogear.engine.errors import Conflict, Forbidden

if TYPE_CHECKING:
    from twogear.cli.client import CommandClient
    from twogear.engine.views import Item, Job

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
