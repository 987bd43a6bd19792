"""A trained question's folder: its head and its encoder. It holds no example's text."""

import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from twogear.engine.errors import ConfigError
from twogear.system1.asking.trained import QuestionHead
from twogear.system1.encoder import Encoder, digest_of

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
