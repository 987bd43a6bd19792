"""Reading a question, and rows that are labelled for it."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from twogear.engine.errors import ConfigError
from twogear.system1.asking.forms import ChoiceQuestion, TextQuestion, YesNoQuestion, text_of
from twogear.system1.asking.trained import QUESTION, Labelled
from twogear.system1.rows import BadRow, read_rows
from twogear.textfiles import read_json

_SAMPLE = '{"type": "choice", "criteria": {"billing": null, "shipping": null}}'
_YES_NO = dict.fromkeys(("yes", "y", "1"), "true") | dict.fromkeys(("no", "n", "0"), "false")


def read_question(path: Path) -> TextQuestion:
    remedy = f"Write one question as a request holds it, like {_SAMPLE}."
    try:
        question = QUESTION.validate_python(read_json(path, remedy))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:2])) or "type"
        raise ConfigError(f"{path}: `{field}` is wrong: {first['msg']}. {remedy}") from None
    if len(question.options) < 2:
        raise ConfigError(f"{path}: with one option there is nothing to learn. Give `criteria` two or more.")
    if not all(name.isprintable() and name.strip() for name in question.options):
        raise ConfigError(f"{path}: an option's name is empty, or holds a control character. Rename it.")
    return question


def read_labelled(path: Path, question: TextQuestion) -> list[Labelled]:
    options = question.options
    spellings = dict(_YES_NO) if isinstance(question, YesNoQuestion) else {}
    if not isinstance(question, ChoiceQuestion):
        spellings |= {_folded(description): name for name, description in options.items() if description}
    spellings |= {_folded(name): name for name in options} | {name: name for name in options}

    def parse(row: dict[str, Any]) -> Labelled:
        if not (text := text_of(row["text"] if "text" in row else row.get("state"))):
            raise BadRow("the row has no `text` or `state`. Write it there, or delete the row.")
        label = text_of(row.get("label"))
        forms = (label, _folded(label), _as_whole_number(label))
        if (name := next((spellings[form] for form in forms if form in spellings), None)) is None:
            found = f"the label {label[:100]!r} is no option" if label else "the row has no `label`"
            raise BadRow(f"{found}. Give one of: {', '.join(list(options)[:20])}.")
        return text, name

    if not (rows := read_rows(path, ("text", "label"), parse)):
        raise ConfigError(
            f"""{path}: the file has no rows. Add some, like {{"text": "...", "label": "..."}}."""
        )
    return rows


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _as_whole_number(label: str) -> str:
    """Spreadsheets and data frames write 2 as 2.0."""
    with suppress(ValueError):
        if (number := float(label)).is_integer():
            return f"{number:.0f}"
    return label
