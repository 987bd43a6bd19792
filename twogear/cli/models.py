"""Training and measuring System 1, with no services."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from twogear.cli.options import AsJson
from twogear.cli.terminal import say, say_json, say_table, tell
from twogear.engine.errors import ConfigError

app = typer.Typer()

_FIGURES = {
    "accuracy": ("Accuracy", "first candidate right, of the rows that have a tool"),
    "ece": ("ECE", "gap between confidence and accuracy, on those rows"),
    "brier": ("Brier score", "mean squared error of the confidence, on those rows"),
    "coverage": ("Coverage", "routed, of all rows"),
    "error": ("Error", "wrong tool or arguments, of the rows routed"),
    "out_of_scope_routed": ("Out of scope", "routed, of the rows that have no tool"),
}
_QUESTION_FIGURES = {
    "accuracy": ("Accuracy", ".1%", "likeliest option right"),
    "ece": ("ECE", ".1%", "gap between its probability and accuracy"),
    "brier": ("Brier score", ".3f", "mean squared error of that probability"),
    "distance": ("Distance", ".2f", "mean levels between the score and the label"),
}


def _progress(title: str, steps: Sequence[Any]) -> Iterable[Any]:
    if len(steps) > 1 and sys.stderr.isatty():
        with typer.progressbar(steps, label=title, file=sys.stderr, show_pos=True) as bar:
            yield from bar
        return
    tell(f"{title}...")
    for done, step in enumerate(steps, start=1):
        yield step
        if len(steps) > 20 and done * 4 // len(steps) > (done - 1) * 4 // len(steps):
            tell(f"  {done} of {len(steps)}")


@app.command()
def train(
    examples: Annotated[Path, typer.Option(help="Rows of text and tool, or label: JSON Lines, JSON or CSV.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    tools: Annotated[
        Path | None, typer.Option(help="A JSON list of {name, description, inputSchema}.")
    ] = None,
    question: Annotated[
        Path | None, typer.Option(help="In place of --tools: a question of /v1/systemone, as JSON.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A random sample of real requests, labelled. Only it can certify.")
    ] = None,
    max_error: Annotated[float, typer.Option(help="The bound on wrong calls. 1 takes a best guess.")] = 0.05,
    out_of_scope: Annotated[
        float | None, typer.Option(help="The expected share of requests that no tool fits, from 0 to 1.")
    ] = None,
    encoder: Annotated[str | None, typer.Option(help="A Hugging Face model's name, or a folder.")] = None,
    epochs: Annotated[int, typer.Option(min=0, help="Fine-tune the encoder (needs the extra `train`).")] = 0,
    as_json: AsJson = False,
) -> None:
    """Fit and calibrate a System 1 bundle, or a head for one question."""
    from twogear.learning.train import bundles
    from twogear.settings import read_settings
    from twogear.system1.data.examples import read_examples
    from twogear.system1.data.toolsfile import read_tools
    from twogear.system1.data.training_set import TrainingSet, read_calibration

    if question and not tools:
        from twogear.learning.train.questions import train_question

        if epochs or out_of_scope is not None:
            raise ConfigError("--epochs and --out-of-scope are for tools. Leave them out with --question.")
        options: dict[str, Any] = {"encoder": encoder, "max_error": max_error, "progress": _progress}
        report = train_question(question, examples, calibration, out, read_settings().cache, **options)
        counts = f"{report['options']} options, {report['examples']} examples"
        if as_json:
            say_json(report)
        else:
            say(f"Wrote {out}: version {report['version']}, {counts}.\n{report['summary']}")
            say("To serve it, list the folder under `system1.questions` in the agent file.")
        return
    if question or not tools:
        raise ConfigError(
            "Give either --tools, to train a router, or --question, to train a question's head."
        )
    catalog = read_tools(tools)
    names = {tool.name for tool in catalog}
    rows, held_out = (
        read_examples(examples, names),
        read_calibration(calibration, names) if calibration else [],
    )
    data = TrainingSet(catalog, rows, max_error, out_of_scope, held_out)
    with redirect_stdout(sys.stderr):
        report = bundles.train(
            data, out, read_settings().cache, encoder=encoder, epochs=epochs, progress=_progress
        )
    if as_json:
        say_json(report)
        return
    say(f"Wrote {out}: version {report['version']}, {len(catalog)} tools, {len(rows)} examples.")
    if report["parity"] is not None:
        say(
            f"The {report['precision']} ONNX encoder matches torch's with a cosine of at least {report['parity']:.4f}."
        )
    say(report["summary"])


@app.command("eval")
def evaluate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Labelled rows that the model has not seen.")],
    model: Annotated[Path, typer.Option(help="A bundle's folder, or a trained question's.")],
    plots: Annotated[Path | None, typer.Option(help="Where to draw. [default: plots/ in the bundle]")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a bundle's accuracy, calibration, coverage and error."""
    from twogear.learning.train.evaluation import figures_of, figures_of_certificate, outcomes_of
    from twogear.learning.train.plots import draw_plots
    from twogear.system1.bundle import Bundle
    from twogear.system1.data.examples import read_examples
    from twogear.system1.data.masking import masked_row
    from twogear.system1.questions.files import MANIFEST as QUESTION_MANIFEST

    if (model / QUESTION_MANIFEST).is_file():
        _evaluate_question(model, file, plots, as_json)
        return
    bundle = Bundle.load(model)
    if bundle.stale:
        raise ConfigError(f"The bundle {model} is stale: {bundle.stale}. Run `twogear train` again.")
    data = bundle.training_set
    rows = read_examples(file, {tool.name for tool in data.tools})
    if not rows:
        raise ConfigError(f"{file}: the file has no rows. Add labelled ones, as in an examples file.")
    known = {masked_row(row).text.casefold() for row in (*data.examples, *data.calibration)}
    if seen := sum(masked_row(row).text.casefold() in known for row in rows):
        tell(f"{seen} of {len(rows)} rows were also in training, which flatters the figures.", color="yellow")
    outcomes = outcomes_of(bundle.router(data, None), _progress("Deciding", rows))
    try:
        drawn = [str(path) for path in draw_plots(outcomes, data.max_error, plots or model / "plots")]
    except OSError as error:
        drawn = []
        tell(f"The plots cannot be written ({error.strerror}). Name a folder with --plots.", color="yellow")
    shown = figures_of_certificate(bundle.trained.certificate)
    limits = {
        "max_error": data.max_error,
        "threshold": shown["threshold"],
        "certified": shown["certified"],
    }
    figures = figures_of(outcomes) | limits | {"plots": drawn}
    (say_json if as_json else _say_figures)(figures)


def _evaluate_question(model: Path, file: Path, plots: Path | None, as_json: bool) -> None:
    from twogear.learning.train.questions import evaluate_question

    if plots:
        raise ConfigError("Plots are drawn for bundles only. Leave --plots out.")
    figures = evaluate_question(model, file, _progress)
    if as_json:
        say_json(figures)
        return
    say(f"{figures['rows']} rows.\n")
    for key, (name, form, meaning) in _QUESTION_FIGURES.items():
        if key in figures:
            say(f"{name:<13}{figures[key]:>7{form}}  {meaning}")


def _say_figures(figures: dict[str, Any]) -> None:
    limits = "uncertified, so it takes only familiar requests"
    if figures["certified"]:
        error = f"{figures['max_error'] * 100:g}%"
        limits = (
            f"certified against the calibration file for an error of {error}, from {figures['threshold']:g}"
        )
    elif figures["max_error"] >= 1:
        limits = "it takes its best guess"
    say(f"{figures['rows']} rows, {figures['out_of_scope_rows']} with no tool; {limits}.\n")
    for key, (name, meaning) in _FIGURES.items():
        if (value := figures[key]) is not None:
            say(f"{name:<13}{value:>7{'.3f' if key == 'brier' else '.1%'}}  {meaning}")
    if reasons := figures["not_routed"]:
        say(f"\nNot routed: {', '.join(f'{reason} {count}' for reason, count in reasons.items())}")
    say("")
    confused = (
        (each["tool"] or "(no tool)", each["taken_for"], each["rows"]) for each in figures["confused"]
    )
    say_table(("TOOL", "TAKEN FOR", "ROWS"), confused, empty="No tool was taken for another.")
    if figures["plots"]:
        say(f"\nPlots: {', '.join(figures['plots'])}")
