"""Rows from JSON Lines, JSON, CSV or a workbook, as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from twogear.engine.canonical import number
from twogear.engine.errors import ConfigError
from twogear.textfiles import not_json, read_bytes, read_text

_SAMPLE = {"text": "Where is my order?", "tool": "get_order", "label": "shipping"}
_TEXTS = ("utterance", "query", "request", "message", "question", "sentence", "input", "prompt")
_TICKET_TEXTS = ("subject", "summary", "description", "body")
_LABELS = ("tool", "label", "intent", "category", "class")
_OTHER_NAMES = {"text": _TEXTS + _TICKET_TEXTS, "tool": _LABELS, "label": _LABELS}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_TITLE_ROWS = 20
_UNIT_SEPARATOR = "\x1f"
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_OTHER_ENCODING = (
    "Save it as UTF-8 or as a workbook, or name its encoding (Excel's is often cp1252) "
    "under `system1.encoding` in an agent file"
)

Rows = Iterator[tuple[int, dict[str, Any]]]
Parsed = TypeVar("Parsed")


class BadRow(Exception):
    """What is wrong with a row, and the remedy."""


class _BadLine(Exception):
    """A line number and what is wrong there."""


@dataclass(frozen=True)
class _Columns:
    required: Sequence[str]
    named: Mapping[str, str]
    """For a column of ours, what the user says that the file calls it."""

    def renamed(self, found: Iterable[str]) -> list[str]:
        """The file's names as ours. A usual name stands in for a missing one, unless several could."""
        names = [name.strip().lower() for name in found]
        for ours in dict.fromkeys((*self.named, *self.required)):
            if ours in self.named:
                theirs = self.named[ours].strip().lower()
                names = [ours if name == theirs else "" if name == ours else name for name in names]
            elif ours not in names:
                usual = [name for name in names if name in _OTHER_NAMES[ours]]
                names = [ours if [name] == usual else name for name in names]
        return names

    def header_in(self, lines: Iterable[Sequence[str]]) -> int | None:
        """A title may stand above the header, and our own names count before the usual ones."""
        fitting = [
            (not set(self.required) <= {name.strip().lower() for name in cells}, index)
            for index, cells in enumerate(lines)
            if set(self.required) <= set(self.renamed(cells))
        ]
        return min(fitting)[1] if fitting else None

    def no_header(self, lines: Iterable[Sequence[str]]) -> _BadLine:
        wanted = [self.named.get(name, name) for name in self.required]
        widest: Sequence[str] = max(lines, key=lambda cells: sum(map(bool, cells)), default=())
        found = ", ".join(repr(name[:30]) for name in widest[:20] if name)
        return _BadLine(
            1,
            f"no row names the columns {' and '.join(f'`{name}`' for name in wanted)} (the widest row has "
            f"{found or 'nothing'}). Give the file the header {','.join(wanted)}, "
            "or name its columns under `system1.columns` in an agent file.",
        )


def read_rows(
    path: Path,
    required: Sequence[str],
    parse: Callable[[dict[str, Any]], Parsed],
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> list[Parsed]:
    """A table must have the `required` columns. `parse` gets keys in lower case, and may raise BadRow."""
    wanted, line, parsed = _Columns(required, columns or {}), 1, []
    if path.suffix.lower() in _WORKBOOKS:
        rows = _workbook_rows(path, wanted)
    else:
        content = read_text(path, encoding, _OTHER_ENCODING)
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"\s*(\[\s*)?\{", content)
        rows = _json_rows(content, wanted) if is_json else _csv_rows(content, wanted)
    try:
        for line, row in rows:  # noqa: B007
            parsed.append(parse(row))
    except _BadLine as bad:
        raise ConfigError(f"{path}:{bad.args[0]}: {bad.args[1]}") from None
    except BadRow as bad:
        raise ConfigError(f"{path}:{line}: {bad}") from None
    return parsed


def _json_rows(content: str, columns: _Columns) -> Rows:
    """Objects one after another, each on one line or on several, and within brackets or not."""
    content, decoder = content.rstrip(), json.JSONDecoder(parse_float=number)
    at = counted = 0
    if content.lstrip().startswith("[") and content.endswith("]"):
        at, content = content.index("[") + 1, content[:-1]
    line, sample = 1, json.dumps({name: _SAMPLE[name] for name in columns.required})
    while (gap := _BETWEEN_ROWS.match(content, at)) and (at := gap.end()) < len(content):
        line, counted = line + content.count("\n", counted, at), at
        try:
            row, at = decoder.raw_decode(content, at)
        except (ValueError, RecursionError) as error:
            raise _BadLine(line, f"{not_json(error)} Write one object a line, like {sample}.") from None
        if not isinstance(row, dict):
            raise _BadLine(line, f"this is not an object. Write one a line, like {sample}.")
        # A row that gives a whole state has no text, and its other keys are notes.
        is_state = row.keys() & {"state", "objective"} and "text" not in columns.named
        rest = _Columns([name for name in columns.required if name != "text"], columns.named)
        yield line, dict(zip((rest if is_state else columns).renamed(row), row.values(), strict=True))


def _table_rows(
    header: list[str], top: int, below: Iterable[tuple[int, list[str]]], columns: _Columns
) -> Rows:
    names = columns.renamed(header)
    if twice := [name for name in columns.required if names.count(name) > 1]:
        raise _BadLine(top, f"two columns are named `{twice[0]}`. Rename one.")
    repeated = [name.strip().lower() for name in header]  # As in joined files.
    for line, cells in below:
        if any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != repeated:
            yield line, dict(zip(names, cells, strict=False))


def _csv_rows(content: str, columns: _Columns) -> Rows:
    if not content.strip():
        return
    lines = content.rstrip("\n").split("\n")
    if lines[-1] == "```":  # The end of a Markdown fence, whose start passes for a title.
        lines.pop()
    readings = [
        (index, delimiter, cells)
        for index, text in enumerate(lines[:_MAX_TITLE_ROWS])
        for delimiter in ",;\t|"
        for cells in csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    if (found := columns.header_in(cells for _, _, cells in readings)) is None:
        raise columns.no_header(cells for _, _, cells in readings)
    index, delimiter, header = readings[found]
    names = columns.renamed(header)
    if len(names) == 1:  # Nothing shows its delimiter, and a comma in a row is part of the text.
        delimiter = _UNIT_SEPARATOR
    yield from _table_rows(header, index + 1, _records(lines, index, delimiter, names), columns)


def _records(
    lines: list[str], header: int, delimiter: str, names: list[str]
) -> Iterator[tuple[int, list[str]]]:
    below = (f"{text}\n" for text in lines[header + 1 :])
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, place = header + 2, names.index("text")
    may_be_cut = (
        names[place + 1 : place + 2] not in ([], ["tool"], ["label"]) and f"{delimiter} " not in lines[header]
    )
    quote_it = f"Put quotes around text that holds {delimiter!r}"
    try:
        for cells in reader:
            following = header + 2 + reader.line_num
            if any(cell.strip() for cell in cells[len(names) :]):
                raise _BadLine(line, f"more cells than columns. {quote_it}.")
            if may_be_cut and _is_cut(cells[place : place + 2], delimiter, lines[line - 1 : following - 1]):
                raise _BadLine(
                    line, f"the text seems to go on in the column `{names[place + 1]}`. {quote_it}."
                )
            yield line, cells
            line = following
    except csv.Error as error:
        raise _BadLine(line, f"this is not CSV ({error}). Check the row's quotes.") from None


def _is_cut(cells: list[str], delimiter: str, written: list[str]) -> bool:
    """Whether a delimiter after unquoted text reads as punctuation: "Hello, where" or "1,000 times"."""
    if len(cells) < 2 or not all(cells):
        return False
    text, rest = cells
    within_a_number = text[-1].isdigit() and re.match(r"\d{2,3} \w", rest)
    return any(f"{text}{delimiter}{rest if within_a_number else f' {rest}'}" in line for line in written)


def _workbook_rows(path: Path, columns: _Columns) -> Rows:
    sheets = _sheets(path)
    tops = {name: columns.header_in(rows[:_MAX_TITLE_ROWS]) for name, rows in sheets.items()}
    fitting = {name: top for name, top in tops.items() if top is not None}
    if not fitting:
        raise columns.no_header(cells for rows in sheets.values() for cells in rows[:_MAX_TITLE_ROWS])
    if len(fitting) > 1:
        listed = " and ".join(map(repr, fitting))
        raise ConfigError(f"{path}: the sheets {listed} each hold such rows. Join them, or hide all but one.")
    ((name, top),) = fitting.items()
    rows = sheets[name]
    yield from _table_rows(rows[top], top + 1, enumerate(rows[top + 1 :], top + 2), columns)


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = {}
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        for each in workbook.sheets_metadata:
            if (each.typ, each.visible) != (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                continue
            sheet = workbook.get_sheet_by_name(each.name)
            sheets[each.name] = rows = [
                list(map(_shown, row)) for row in sheet.to_python(skip_empty_area=False)
            ]
            # A label that is merged down several rows is stored in the first, and means them all.
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
    except CalamineError as error:
        raise ConfigError(
            f"{path}: this workbook cannot be read ({error}). Save it again with no password, or as CSV."
        ) from None
    return sheets


def _shown(cell: Any) -> str:
    return f"{cell:.0f}" if isinstance(cell, float) and cell.is_integer() else str(cell)
