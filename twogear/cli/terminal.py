"""Writing to the terminal. Results go to stdout, progress to stderr."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import typer

from twogear.engine.invisible import reveal


def safe(text: str) -> str:
    """Users, tools and LLMs write this text. None of it may move the cursor or reorder what is shown."""
    return reveal(text.replace("\r\n", "\n"), lambda character: ascii(character)[1:-1])


def one_line(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 3]}..."


def say(text: str) -> None:
    # Not sys.stdout, which points at stderr while a tool runs in this process.
    typer.echo(safe(text), file=_RESULTS)


def tell(text: str, *, color: str | None = None) -> None:
    typer.secho(safe(text), fg=color, err=True)


def say_json(value: Any) -> None:
    from twogear.schemas.api import to_json

    say(to_json(value))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    # A line break in a cell could pass for a row of its own.
    lines = [[safe("-" if cell is None else " ".join(str(cell).split())) for cell in row] for row in rows]
    if not lines:
        say(empty)
        return
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    for line in (header, *lines):
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


_RESULTS = sys.stdout
