"""Rows from JSON Lines, JSON or CSV files, as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from twogear.engine.errors import ConfigError
from twogear.textfiles import MARKDOWN_FENCE, json_slip, read_text

_SAMPLE = {"text": "Where is my order?", "tool": "get_order", "label": "shipping"}
_MAX_TITLE_ROWS = 20
_UNIT_SEPARATOR = "\x1f"
_BETWEEN_ROWS = re.compile(r"[\s,]*")

Rows = Iterator[tuple[int, dict[str, Any]]]
Parsed = TypeVar("Parsed")


class BadRow(Exception):
    """What is wrong with a row, and the remedy."""


class _BadLine(Exception):
    """A line number and what is wrong there."""


def read_rows(path: Path, columns: Sequence[str], parse: Callable[[dict[str, Any]], Parsed]) -> list[Parsed]:
    """`columns` are those that a CSV file must have. `parse` gets keys in lower case, and may raise BadRow."""
    content, line, parsed = read_text(path), 1, []
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"\s*(\[\s*)?\{", content)
    try:
        for line, row in _json_rows(content, columns) if is_json else _csv_rows(content, columns):  # noqa: B007
            parsed.append(parse(row))
    except _BadLine as bad:
        raise ConfigError(f"{path}:{bad.args[0]}: {bad.args[1]}") from None
    except BadRow as bad:
        raise ConfigError(f"{path}:{line}: {bad}") from None
    return parsed


def _json_rows(content: str, columns: Sequence[str]) -> Rows:
    """Objects one after another, each on one line or on several, and within brackets or not."""
    content, decoder = content.rstrip(), json.JSONDecoder()
    at = counted = 0
    if content.lstrip().startswith("[") and content.endswith("]"):
        at, content = content.index("[") + 1, content[:-1]
    line, sample = 1, json.dumps({name: _SAMPLE[name] for name in columns})
    while (gap := _BETWEEN_ROWS.match(content, at)) and (at := gap.end()) < len(content):
        line, counted = line + content.count("\n", counted, at), at
        try:
            row, at = decoder.raw_decode(content, at)
        except (ValueError, RecursionError) as error:
            cause, stopped = getattr(error, "msg", "too large"), getattr(error, "lineno", line)
            if slip := json_slip(error):
                raise _BadLine(stopped, slip) from None
            where = f", at line {stopped}" if stopped != line else ""
            raise _BadLine(
                line, f"this is not JSON ({cause}{where}). Write one object a line, like {sample}."
            ) from None
        if not isinstance(row, dict):
            raise _BadLine(line, f"this is not an object. Write one a line, like {sample}.")
        yield line, {key.strip().lower(): value for key, value in row.items()}


def _csv_rows(content: str, columns: Sequence[str]) -> Rows:
    if not content.strip():
        return
    lines = content.split("\n")
    if content.lstrip().startswith("```"):
        raise _BadLine(content.count("\n", 0, content.index("`")) + 1, f"{MARKDOWN_FENCE}.")
    # A spreadsheet may put a title, or the name of its delimiter, above the header.
    headers = [
        (index, delimiter, [name.strip().lower() for name in cells])
        for index, text in enumerate(lines[:_MAX_TITLE_ROWS])
        for delimiter in ",;\t|"
        for cells in csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    header = next((header for header in headers if set(columns) <= set(header[2])), None)
    if header is None:
        raise _BadLine(
            1,
            f"no row names the columns {' and '.join(f'`{name}`' for name in columns)}. "
            f"Start the file with the header {','.join(columns)}.",
        )
    index, delimiter, names = header
    if len(names) == 1:  # Nothing shows its delimiter, and a comma in a row is part of the text.
        delimiter = _UNIT_SEPARATOR
    if twice := [name for name in columns if names.count(name) > 1]:
        raise _BadLine(index + 1, f"two columns are named `{twice[0]}`. Rename one.")
    for line, cells in _records("\n".join(lines[index + 1 :]), delimiter, index + 2):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise _BadLine(line, f"more cells than columns. Put quotes around text that holds {delimiter!r}.")
        if [cell.strip().lower() for cell in cells] != names:  # Joined files repeat their header.
            yield line, dict(zip(names, cells, strict=False))


def _records(content: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _BadLine(line, f"this is not CSV ({error}). Check the row's quotes.") from None
