"""Finding an encoder's files: in the user's folder, in the cache, or on the Hugging Face hub."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from twogear.engine.errors import ConfigError, Unavailable

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = tuple(
    f"{folder}{name}.onnx" for name in ("model_quantized", "model_int8", "model") for folder in ("onnx/", "")
)
"""Where a model's graph may be, int8 first."""

_ALIASES = dict.fromkeys(("all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"), DEFAULT_ENCODER)
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_USE_A_FOLDER = "set system1.encoder to a folder that holds tokenizer.json and an ONNX model"
_ANSWER_SECONDS = 10


class NoGraph(ConfigError):
    """The model exists, but has not been exported to ONNX."""


def _in_cache(given: str | None, cache: Path) -> tuple[str, Path]:
    name = _ALIASES.get(given, given) if given else DEFAULT_ENCODER
    return name, cache / "encoders" / name.replace("/", "--")


def is_at_hand(name_or_folder: str | None, cache: Path) -> bool:
    """Whether `model_folder` would download nothing."""
    name, folder = _in_cache(name_or_folder, cache)
    return Path(name).expanduser().is_dir() or folder.is_dir()


def model_folder(name_or_folder: str | None, cache: Path, also: Sequence[str] = ()) -> Path:
    """`also` names further files to download."""
    if name_or_folder and (folder := Path(name_or_folder).expanduser()).is_dir():
        return folder
    name, folder = _in_cache(name_or_folder, cache)
    if not _HUB_NAME.fullmatch(name):
        raise ConfigError(
            f"The encoder {name!r} is neither a folder nor a model name like {DEFAULT_ENCODER}. "
            f"Correct the name, or {_USE_A_FOLDER}."
        )
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
                _download(name, Path(scratch) / "model", also)
                # The folder appears whole or not at all, so its presence is all that a warm start checks.
                (Path(scratch) / "model").rename(folder)
        except OSError as error:
            if not folder.is_dir():  # Else another process finished the same download first.
                raise Unavailable(
                    f"Cannot store the encoder in {folder.parent} ({error.strerror}). "
                    "Set TWOGEAR_CACHE to a folder that can be written to."
                ) from None
    return folder


def _download(name: str, folder: Path, also: Sequence[str]) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # Imported here because it takes longer than loading the model does.
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    def size_of(file: str) -> int | None:
        # Unlike a download, this is not retried, so a hub that is down is reported at once.
        try:
            return get_hf_file_metadata(hf_hub_url(name, file), timeout=_ANSWER_SECONDS).size or 0
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (401, 403, 404):
                return None
            raise

    try:
        if size_of("tokenizer.json") is None:
            # torch can build a tokenizer.json from an older vocabulary file.
            raise (ConfigError if size_of("config.json") is None else NoGraph)(
                f"The encoder {name!r} is not a folder, and the hub offers no such model with a "
                f"tokenizer.json. Correct the name, set HF_TOKEN if it is private, or {_USE_A_FOLDER}."
            )
        for graph in ONNX_FILES:
            if (size := size_of(graph)) is not None:
                break
        else:
            raise NoGraph(
                f"The model {name!r} has no ONNX file. Export it with `twogear train --encoder`, "
                f"or {_USE_A_FOLDER}."
            )
        print(f"Downloading the encoder {name} ({size / 1e6:.0f} MB, once)", file=sys.stderr, flush=True)
        for file in ("tokenizer.json", graph, *also):
            hf_hub_download(name, file, local_dir=folder)
    except ConfigError:
        raise
    except Exception as error:  # The client lets its HTTP library's errors through, whichever that is.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unavailable(
            f"Cannot download the encoder {name} ({cause}). Check the network and HF_ENDPOINT, "
            f"or {_USE_A_FOLDER}."
        ) from None
