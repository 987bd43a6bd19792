"""A question's files: its definition, its labelled rows, and the folder that training writes."""

import hashlib
import json
import shutil
import tempfile
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from twogear.engine.errors import ConfigError
from twogear.system1.data.rows import BadRow, read_rows
from twogear.system1.encoder.model import Encoder, digest_of
from twogear.system1.questions.forms import ChoiceQuestion, TextQuestion, YesNoQuestion, text_of
from twogear.system1.questions.trained import QUESTION, Labelled, QuestionHead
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


FORMAT = 1
MANIFEST = "head.json"
_HEAD, _GRAPH, _TOKENIZER = "head.safetensors", "model.onnx", "tokenizer.json"


@dataclass(frozen=True)
class QuestionFolder:
    """The encoder is checked, but not loaded: most heads share the agent's."""

    head: QuestionHead
    graph: Path
    tokenizer: Path
    digest: str

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise ConfigError(
                f"{folder} is not a trained question: it has no {MANIFEST}. "
                "Name the folder that `twogear train --question` wrote."
            )
        graph, tokenizer = folder / _GRAPH, folder / _TOKENIZER
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ConfigError(
                    f"The question in {folder} has format {manifest['format']}, and this Twogear reads up to "
                    f"{FORMAT}. Upgrade Twogear, or train the question with this one."
                )
            data = (folder / _HEAD).read_bytes()
            if hashlib.sha256(data).hexdigest() != manifest["sha256"]:
                raise ValueError(f"{_HEAD} does not match its checksum")
            if digest_of(graph.read_bytes(), tokenizer.read_bytes()) != manifest["encoder"]:
                raise ValueError("its encoder is not the one that it was trained with")
            return cls(QuestionHead.from_bytes(data), graph, tokenizer, manifest["encoder"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise ConfigError(
                f"The question in {folder} is damaged ({cause}). "
                "Copy it again, or make it anew with `twogear train --question`."
            ) from None


def check_folder(folder: Path) -> None:
    """Makes sure, before the work of a fit, that saving would destroy nothing."""
    taken = folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*")))
    if taken and not (folder / MANIFEST).is_file():
        raise ConfigError(
            f"{folder} exists, and is not a trained question. Name a new folder, or an empty one."
        )


def save_question(folder: Path, encoder: Encoder, head: QuestionHead) -> None:
    data = head.to_bytes()
    manifest = {"format": FORMAT, "version": head.version, "encoder": encoder.digest}
    manifest["sha256"] = hashlib.sha256(data).hexdigest()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The old head stays whole until the new one is written. The manifest moves last.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            new = Path(scratch)
            shutil.copyfile(encoder.graph, new / _GRAPH)
            shutil.copyfile(encoder.tokenizer, new / _TOKENIZER)
            (new / _HEAD).write_bytes(data)
            (new / MANIFEST).write_text(json.dumps(manifest, indent=1))
            for file in (_GRAPH, _TOKENIZER, _HEAD, MANIFEST):
                (new / file).replace(folder / file)
    except OSError as error:
        raise ConfigError(f"Cannot write to the folder {folder} ({error.strerror}). Name another.") from None
