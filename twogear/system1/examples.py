"""Labelled requests, read from JSON Lines or CSV as people save them."""

import csv
import difflib
import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twogear.engine.contracts import AgentState, Risk
from twogear.engine.errors import ConfigError
from twogear.textfiles import read_text

_ROW = '{"text": "Where is my order?", "tool": "get_order"}'
_NO_TOOL = ("", "null", "none")

Rows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True)
class Example:
    text: str
    tool: str | None
    """None: no tool applies."""
    args: dict[str, Any] | None = None
    state: AgentState | None = None
    """The whole state, where the row gave one. `text` is then its objective."""
    risk: Risk | None = None
    """How risky this very call is, which may be more than its tool's class."""


class _BadRow(Exception):
    """A line number and what is wrong there."""


def read_examples(path: Path, tools: Collection[str]) -> list[Example]:
    content = read_text(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or content.lstrip().startswith("{")
    try:
        return [_example(line, row, tools) for line, row in (_json_rows if is_json else _csv_rows)(content)]
    except _BadRow as bad:
        raise ConfigError(f"{path}:{bad.args[0]}: {bad.args[1]}") from None


def _json_rows(content: str) -> Rows:
    # Not `splitlines`, which also splits at separators that JSON allows inside a string.
    for line, text in enumerate(content.split("\n"), start=1):
        if not text.strip():
            continue
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise _BadRow(
                line, f"this is not JSON ({cause}). Write one object a line, like {_ROW}."
            ) from None
        if not isinstance(row, dict):
            raise _BadRow(line, f"this is not an object. Write one a line, like {_ROW}.")
        yield line, {key.strip().lower(): value for key, value in row.items()}


def _csv_rows(content: str) -> Rows:
    for delimiter in ",;\t":
        records = _records(content, delimiter)
        try:
            line, header = next(records)
        except StopIteration:
            return
        except _BadRow:  # Quoted names parse only with the right delimiter.
            line = 1
            continue
        names = [name.strip().lower() for name in header]
        if "text" in names and "tool" in names:
            break
    else:
        raise _BadRow(
            line, "there are no `text` and `tool` columns. Start the file with the header text,tool."
        )
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise _BadRow(line, f"more cells than columns. Put quotes around text that holds {delimiter!r}.")
        yield line, dict(zip(names, cells, strict=False))


def _records(content: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            # Excel may name its delimiter on a line of its own.
            if any(cell.strip() for cell in cells) and not (line == 1 and cells[0].startswith("sep=")):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadRow(line, f"this is not CSV ({error}). Check the row's quotes.") from None


def _example(line: int, row: dict[str, Any], tools: Collection[str]) -> Example:
    text = row.get("text")
    if not isinstance(text, str) or not text.strip():
        raise _BadRow(line, "the row has no `text`. Write the request there, or delete the row.")
    if "tool" not in row or not isinstance(row["tool"], str | None):
        raise _BadRow(line, "the row names no `tool`. Give a tool's name, or null if none applies.")
    return Example(
        text.strip(), _tool(line, (row["tool"] or "").strip(), tools), _args(line, row.get("args"))
    )


def _tool(line: int, name: str, tools: Collection[str]) -> str | None:
    if name in tools:
        return name
    if name.lower() in _NO_TOOL:
        return None
    by_lower_case = {tool.lower(): tool for tool in tools}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)
    hint = f"The nearest is {by_lower_case[nearest[0]]!r}. " if nearest else ""
    raise _BadRow(line, f"there is no tool named {name!r}. {hint}Correct the name, or list it under `tools`.")


def _args(line: int, args: Any) -> dict[str, Any] | None:
    try:
        args = json.loads(args.strip() or "null") if isinstance(args, str) else args
    except (ValueError, RecursionError):
        pass
    else:
        if args is None or isinstance(args, dict):
            return args
    raise _BadRow(line, '`args` is not an object. Write it like {"order_id": "A-1042"}, or leave it out.')
