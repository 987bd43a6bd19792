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


_STATES = {
    "certified": "certified",
    "familiar": "familiar only",
    "shadow": "in shadow",
    "withdrawn": "withdrawn",
}
_NAMED = 6


def _model_lines(title: str, model: "Model", origin: str) -> Iterator[tuple[str, str]]:
    role = (
        "acts"
        if model.share == 1
        else f"acts in {model.share * 100:g}% of jobs"
        if model.share
        else "shadows"
    )
    took = f"; it took {model.routes} of {model.decisions} recent decisions" if model.share else ""
    yield title, f"{model.version} ({origin}) {role}{took}"
    yield "", model.assurance
    if error := model.live_error:
        yield (
            "",
            f"Live error: {error.wrong} of {error.labelled} checked calls, so at most {error.at_most:.1%}.",
        )
    alike: dict[tuple[str, str | None], list[str]] = {}
    for tool in model.tools:
        alike.setdefault((tool.state, tool.needs), []).append(tool.tool)
    for (state, needs), names in alike.items():
        more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
        yield (
            "",
            f"{', '.join(names[:_NAMED])}{more}: {_STATES[state]}.{f' Needed: {needs}' if needs else ''}",
        )


def _judgement_lines(judged: "Judgement") -> Iterator[tuple[str, str]]:
    rival = (
        f" (the champion: {judged.champion_routed}, {judged.champion_wrong} wrongly)"
        if judged.champion
        else ""
    )
    yield "", f"Of {judged.rows} unseen labels it takes {judged.routed}, {judged.wrong} wrongly{rival}."
    if judged.pending:
        yield "", f"A worker has yet to score {judged.pending} more."
    passes = f"It may be promoted: `twogear promote --model {judged.challenger}`."
    for line in judged.refusals or [passes]:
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
    yield "Labels", f"{learning.labels} from people, {learning.planner_labels} from the planner"
    if learning.champion:
        yield "Sample", f"{learning.sample} labelled; it takes {learning.sample_rate * 100:g}% of decisions"
        more = learning.rows_until_training
        due = f"starts after {more} more labels" if more else "is due"
        yield "Training", learning.training.step if learning.training else due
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
    """Show what each model may do, on what evidence, and alerts. Exits 1 while an alert stands."""
    with client(agent) as twogear:
        found = twogear.learning(check=check)
    _show(found, as_json)
    if found.alerts:
        raise typer.Exit(1)


@app.command()
def retrain(agent: AgentPath = None, as_json: AsJson = False) -> None:
    """Train a challenger on the labels. It is tried on the live sample, and executes nothing."""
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
    model: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Only if this is still the model to promote or roll back."),
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Make the challenger the champion. Exits 1 if the evidence is against it."""
    if canary is not None and rollback:
        raise ConfigError("--rollback takes no share. Give --canary or --rollback, not both.")
    if canary is not None and not 0 < canary < 1:
        raise ConfigError(
            f"--canary {canary:g} is not between 0 and 1. Write 10% as 0.1, or leave it out for all."
        )
    with client(agent) as twogear:
        found = twogear.rollback(model=model) if rollback else twogear.promote(canary=canary, model=model)
    promoted = found.challenger if canary else found.champion
    if not rollback and promoted and not promoted.share:
        tell("It still only shadows, since the agent file says `system1.mode: shadow`.", color="yellow")
    _show(found, as_json)
