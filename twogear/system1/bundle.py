"""A bundle: a folder that holds a fitted System 1, its encoder, and what a refit needs."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from twogear.engine.canonical import dumps
from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import catalog_version
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.toolsfile import entry_of, read_tools
from twogear.system1.data.training_set import RECIPE, TrainingSet
from twogear.system1.encoder.model import Encoder, RememberingEncoder, encoder_in
from twogear.system1.router import Router
from twogear.system1.tensors import pack, unpack
from twogear.system1.trained import TrainedModel

FORMAT = 2
"""Format 1 has the same files, with its rows unmasked."""
_MANIFEST = "bundle.json"
_LEARNED = ("heads.json", "heads.safetensors", "vectors.safetensors")
_TRAIN_AGAIN = "Copy it again, or make it anew with `twogear train`."


@dataclass(frozen=True)
class Bundle:
    folder: Path
    encoder: Encoder
    training_set: TrainingSet
    trained: TrainedModel
    stale: str | None
    """Why its calibration no longer holds, if it does not."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = _manifest(folder)
        try:
            facts, heads = (_checked(folder, name, manifest) for name in _LEARNED[:2])
            tools = read_tools(folder / "tools.json")
            examples, calibration = (
                read_examples(folder / name, {tool.name for tool in tools})
                for name in ("examples.jsonl", "calibration.jsonl")
            )
            limits = manifest["max_error"], manifest["out_of_scope"]
            data = TrainingSet(tools, examples, *limits, calibration)
            encoder, bound_to = encoder_in(folder / "encoder"), manifest["encoder"]
            if encoder.identity != bound_to["identity"]:
                stale = f"its encoder is not the {bound_to['precision']} one that it was calibrated with"
            elif data.version(encoder, manifest["recipe"]) != manifest["version"]:
                stale = "its tools, rows or limits were edited"
            else:
                stale = None
            if stale or data.version(encoder) == manifest["version"]:
                trained = TrainedModel.from_parts(json.loads(facts), unpack(heads)[0])
            else:  # A release with another recipe made it. All that a fit needs is here.
                trained = TrainedModel.fit(RememberingEncoder(encoder, known_vectors(folder, encoder)), data)
        except (OSError, ValueError, KeyError, TypeError, ConfigError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition(". ")[0]
            raise ConfigError(f"The bundle {folder} is damaged ({cause}). {_TRAIN_AGAIN}") from None
        return cls(folder, encoder, data, trained, stale)

    def router(self, data: TrainingSet, cache: Path | None, encoder: Encoder | None = None) -> Router:
        """For its own training set, or else refitted for this one. The folder is never changed.

        `encoder` is its own on some back end. One that computes other numbers is calibrated anew.
        """
        encoder = encoder or self.encoder
        unchanged = data is self.training_set and encoder is self.encoder
        if self.stale or unchanged or data.version(encoder) == self.trained.version:
            why = (
                self.stale
                and f"the bundle {self.folder} is stale, since {self.stale}. Run `twogear train` again."
            )
            return self.trained.router(encoder, data, why)
        remembering = RememberingEncoder(encoder, known_vectors(self.folder, encoder))
        return TrainedModel.cached(remembering, data, cache).router(encoder, data)


def known_vectors(folder: Path, encoder: Encoder) -> dict[str, Any] | None:
    """Those that a bundle here has from this encoder. They only save time, so none is no error."""
    try:
        manifest = _manifest(folder)
        if manifest["encoder"]["identity"] != encoder.identity:
            return None
        return unpack(_checked(folder, "vectors.safetensors", manifest))[0]
    except (OSError, ValueError, KeyError, TypeError, ConfigError):
        return None


def prepare_folder(folder: Path) -> None:
    """Makes sure, before the work of a fit, that a bundle can be saved here."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        has_files = any(not path.name.startswith(".") for path in folder.iterdir())
    except OSError as error:
        raise ConfigError(f"Cannot write to the folder {folder} ({error.strerror}). Name another.") from None
    if has_files and not (folder / _MANIFEST).is_file():
        raise ConfigError(f"{folder} holds files and is not a bundle. Name a new folder, or an empty one.")


def save_bundle(
    folder: Path, name: str, encoder: RememberingEncoder, data: TrainingSet, trained: TrainedModel
) -> None:
    facts, arrays = trained.to_parts()
    files = {
        "heads.json": json.dumps(facts).encode(),
        "heads.safetensors": pack(arrays, {}),
        "vectors.safetensors": pack(encoder.stored(), {}),
        "tools.json": json.dumps([entry_of(tool) for tool in data.tools], indent=1).encode(),
        "examples.jsonl": _lines(data.masked.examples),
        "calibration.jsonl": _lines(data.masked.calibration),
    }
    manifest = {
        "format": FORMAT,
        "version": trained.version,
        "recipe": RECIPE,
        "encoder": {"name": name, "identity": encoder.identity, "precision": encoder.precision},
        "catalog_version": catalog_version(data.tools),
        "max_error": data.max_error,
        "out_of_scope": data.out_of_scope,
        "sha256": {file: hashlib.sha256(files[file]).hexdigest() for file in _LEARNED},
    }
    files[_MANIFEST] = json.dumps(manifest, indent=1).encode()
    try:
        # The old bundle stays whole until the new one is written. The manifest moves last.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            (new := Path(scratch) / "encoder").mkdir()
            for source in (encoder.graph, encoder.tokenizer):
                shutil.copyfile(source, new / source.name)
            for file, content in files.items():
                (new.parent / file).write_bytes(content)
            if (folder / "encoder").exists():
                (folder / "encoder").rename(new.parent / "old")
            for file in ("encoder", *files):
                (new.parent / file).replace(folder / file)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the bundle to {folder} ({error.strerror}). Name another folder."
        ) from None


def _lines(examples: Sequence[Example]) -> bytes:
    return "".join(f"{dumps(example.row())}\n" for example in examples).encode()


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).is_file():
        raise ConfigError(
            f"{folder} is not a bundle: it has no {_MANIFEST}. Name the folder that `twogear train --out` wrote."
        )
    try:
        manifest = dict(json.loads((folder / _MANIFEST).read_bytes()))
        newer = manifest["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"The bundle {folder} is damaged ({_MANIFEST} is unreadable). {_TRAIN_AGAIN}"
        ) from None
    if newer:
        raise ConfigError(
            f"The bundle {folder} has format {manifest['format']}, and this Twogear reads up to {FORMAT}. "
            "Upgrade Twogear, or train the bundle with this one."
        )
    return manifest


def _checked(folder: Path, name: str, manifest: dict[str, Any]) -> bytes:
    if not (folder / name).is_file():
        raise ValueError(f"it has no {name}")
    content = (folder / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest["sha256"][name]:
        raise ValueError(f"{name} does not match its checksum")
    return content
