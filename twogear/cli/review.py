"""`twogear review`: labelling decisions by keyboard or by flags, and exporting the labels."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twogear.cli.options import AgentPath, AsJson, client, parse_arguments
from twogear.cli.terminal import one_line, say, say_json, say_table, tell
from twogear.cli.timeline import call_text
from twogear.engine.canonical import dumps
from twogear.engine.errors import ConfigError, Conflict, InvalidRequest

if TYPE_CHECKING:
    from twogear.client.api import Client
    from twogear.schemas.learning import LabelExport, ReviewItem

app = typer.Typer()

_NONE = "none"
_NOTHING = "No decision needs a label. Run more jobs first."
_WHO = {"system1": "System 1", "system2": "the LLM", "human": "a person", "code": "code"}
_KEYS = "Enter confirms, 1-5 picks, n no tool, t types a tool, s skips, b goes back, q quits."


@app.command()
def review(
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID=TOOL", help="Label a decision, or a job's first; `none` for no tool. Repeatable."
        ),
    ] = None,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="With one --label: its arguments.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="With --label: overrule another person's.")
    ] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only list, even on a terminal.")] = False,
    useful: Annotated[int, typer.Option(min=0, max=500, help="How many disputed, rare or unsure ones.")] = 15,
    sample: Annotated[int, typer.Option(min=0, max=500, help="How many of System 1's calls, at random.")] = 5,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the labels for `twogear train` and `eval`.")
    ] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Label decisions: which tool should have come next?"""
    if bool(label) + listing + (export is not None) > 1:
        raise ConfigError("--label, --list and --export each do one thing. Give only one of them.")
    if args is not None and len(label or ()) != 1:
        raise ConfigError("--args belongs to one label. Give exactly one --label with it.")
    given, arguments = [_parse(each) for each in label or ()], parse_arguments(args)
    with client(agent) as twogear:
        if export is not None:
            _export(twogear.labels(), export, as_json)
        elif given:
            stored = []
            for decision, tool in given:
                stored.append(twogear.label(decision, tool, args=arguments, replace=replace))
                # At once, so that a mistake in a later label does not hide that this one is stored.
                (tell if as_json else say)(f"{stored[-1].id} is labelled {tool or _NONE}.")
            if as_json:
                say_json(stored)
        else:
            items = twogear.review(useful=useful, sample=sample)
            if as_json:
                say_json(items)
            elif listing or not items or not (sys.stdin.isatty() and sys.stderr.isatty()):
                _list(items)
            else:
                _ask_each(twogear, items)


def _parse(text: str) -> tuple[str, str | None]:
    decision, _, tool = text.rpartition("=")
    if not decision or not tool:
        raise ConfigError(
            f"--label {text!r} is not ID=TOOL. Write it like ticket-881:2=refund, or ticket-881=none."
        )
    return decision, None if tool == _NONE else tool


def _export(labels: "LabelExport", folder: Path, as_json: bool) -> None:
    files = {
        "tools.json": json.dumps(labels.tools, indent=1),
        # Not examples.jsonl, which would overwrite the agent's own in its folder.
        "labels.jsonl": "".join(f"{dumps(row)}\n" for row in labels.examples),
        "regression.jsonl": "".join(f"{dumps(row)}\n" for row in labels.regression),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write to the folder {folder} ({error.strerror}). Name another.") from None
    counts = {"labels": len(labels.examples), "regression": len(labels.regression)}
    if as_json:
        say_json(counts | {"files": [str(folder / name) for name in files]})
    else:
        say(
            f"Wrote to {folder}: tools.json, labels.jsonl ({counts['labels']} rows) "
            f"and regression.jsonl ({counts['regression']} rows)."
        )


def _list(items: list["ReviewItem"]) -> None:
    def row(item: "ReviewItem") -> tuple[str | None, ...]:
        after = [event.name for event in item.events if event.type == "tool_result"]
        return (
            item.id,
            item.why,
            item.suggested or _NONE,
            after[-1] if after else None,
            one_line(item.goal, 70),
        )

    say_table(("ID", "WHY", "SUGGESTED", "AFTER", "REQUEST"), map(row, items), empty=_NOTHING)


def _item_lines(item: "ReviewItem") -> Iterator[str]:
    yield f"  {one_line(item.goal, 1000)}"
    for event in item.events:
        if event.type == "tool_call":
            yield f"    called {one_line(call_text(event.name, event.args), 200)}"
        else:
            yield f"    {'the user said' if event.type == 'user_message' else 'got'} {one_line(event.text or '', 200)}"
    picks = (f"{key} {each.tool} {each.probability:.0%}" for key, each in enumerate(item.candidates, start=1))
    yield f"  {'   '.join([*picks, 'n no tool'])}"
    yield f"  Next: {item.suggested or 'no tool'}? (suggested by {_WHO[item.suggested_by]})"


def _ask_each(twogear: "Client", items: list["ReviewItem"]) -> None:
    """Each label is stored as it is given, so leaving loses none."""
    tell(_KEYS)
    at, shown, labelled = 0, None, set()
    while at < len(items):
        item = items[at]
        if shown != at:
            about = ", ".join([item.why, *item.signals]).replace("_", " ")
            tell(f"\n{at + 1} of {len(items)}  {item.id}  [{about}]", color="cyan")
            tell("\n".join(_item_lines(item)))
            shown = at
        answers = {str(key): each.tool for key, each in enumerate(item.candidates, start=1)}
        answers |= dict.fromkeys("\r\ny", item.suggested or _NONE) | {"n": _NONE}
        try:
            key = typer.getchar().lower()
        except (KeyboardInterrupt, EOFError):
            break
        if key in ("q", ""):
            break
        if key in ("s", "b"):
            at = at + 1 if key == "s" else max(at - 1, 0)
            continue
        tool = typer.prompt("  Tool", err=True).strip() if key == "t" else answers.get(key)
        if tool is None:
            tell(f"  {_KEYS}")
            continue
        try:
            twogear.label(item.id, None if tool == _NONE else tool)
        except (InvalidRequest, Conflict) as error:
            tell(f"  {error}", color="red")
            continue
        tell(f"  Labelled {tool}.", color="green")
        labelled.add(item.id)
        at += 1
    say(f"Labelled {len(labelled)} of {len(items)}. `twogear retrain` trains a challenger on the labels now.")
    for alert in twogear.learning().alerts if labelled else ():
        tell(alert.message, color="yellow")
