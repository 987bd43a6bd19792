"""Commands for a tenant's models: where they stand, retraining and promotion."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from twogear.cli.options import AgentPath, AsJson, client
from twogear.cli.terminal import say, say_json, tell
from twogear.engine.errors import ConfigError

if TYPE_CHECKING:
    from twogear.schemas.learning import Judgement, Learning, Model

app = typer.Typer()


def _model_lines(title: str, model: "Model", origin: str) -> Iterator[tuple[str, str]]:
    role = (
        "acts"
        if model.share == 1
        else f"acts in {model.share * 100:g}% of jobs"
        if model.share
        else "shadows"
    )
    yield (
        title,
        f"{model.version} ({origin}) {role}; sure in {model.routes} of {model.decisions} recent decisions",
    )
    if model.shadowed_tools:
        yield "", f"only shadows {', '.join(model.shadowed_tools)}"
    if error := model.live_error:
        yield (
            "",
            f"live error: {error.wrong} of {error.labelled} sampled calls, so at most {error.at_most:.1%}",
        )
    elif model.share:
        yield "", "live error: unknown until `twogear review` has labelled a sample"


def _judgement_lines(judged: "Judgement") -> Iterator[tuple[str, str]]:
    rival = (
        f" (the champion: {judged.champion_routed}, {judged.champion_wrong} wrongly)"
        if judged.champion
        else ""
    )
    yield "", f"of {judged.rows} unseen labels it routes {judged.routed}, {judged.wrong} wrongly{rival}"
    if not judged.certified:
        yield "", "uncertified: with so few labels it would take low-risk tools only"
    for line in judged.refusals or ["It passes. `twogear promote` makes it the champion."]:
        yield "", line


def _lines(learning: "Learning") -> Iterator[tuple[str, str]]:
    if champion := learning.champion:
        yield from _model_lines(
            "Champion", champion, "promoted" if champion.promoted else "from the agent file"
        )
    else:
        yield "Champion", "none: System 1 is off"
    if learning.challenger:
        yield from _model_lines("Challenger", learning.challenger, "trained on labels")
    if learning.judgement:
        yield from _judgement_lines(learning.judgement)
    yield "Labels", str(learning.labels)
    signals = (f"{signal.replace('_', ' ')} {count}" for signal, count in learning.feedback.items() if count)
    yield "Feedback", ", ".join(signals) or "none"
    for alert in learning.alerts:
        yield "Alert", alert.message


def _show(learning: "Learning", as_json: bool) -> None:
    if as_json:
        say_json(learning)
    else:
        say("\n".join(f"{title:<12}{text}" for title, text in _lines(learning)))


@app.command()
def learning(
    check: Annotated[bool, typer.Option("--check", help="Look for drift first.")] = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Show the champion, the challenger, the live error and alerts. Exits 1 while an alert stands."""
    with client(agent) as twogear:
        found = twogear.learning(check=check)
    _show(found, as_json)
    if found.alerts:
        raise typer.Exit(1)


@app.command()
def retrain(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Train a challenger on the labels. It decides beside the champion, and executes nothing."""
    tell("Training and judging...")
    with client(agent) as twogear:
        found = twogear.retrain()
    if found.challenger is None:
        tell("The champion has already learned from every label, so there is no challenger.")
    _show(found, as_json)


@app.command()
def promote(
    canary: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Give it only this share of jobs, like 0.1.")
    ] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="End the canary, or go back to the former champion.")
    ] = False,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Make the challenger the champion. Exits 1 if it breaks the error bound or the regression suite."""
    if canary is not None and rollback:
        raise ConfigError("--rollback takes no share. Give --canary or --rollback, not both.")
    if canary is not None and not 0 < canary < 1:
        raise ConfigError(
            f"--canary {canary:g} is not between 0 and 1. Write 10% as 0.1, or leave it out for all."
        )
    with client(agent) as twogear:
        found = twogear.rollback() if rollback else twogear.promote(canary=canary)
    promoted = found.challenger if canary else found.champion
    if not rollback and promoted and not promoted.share:
        tell("It still only shadows, since the agent file says `system1.mode: shadow`.", color="yellow")
    _show(found, as_json)
