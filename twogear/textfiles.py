"""Reading the text files that people write, however their editor saved them."""

import codecs
import json
import re
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from twogear.engine.errors import ConfigError

# UTF-32 comes first because its little-endian mark begins with UTF-16's. Without a mark, the zero bytes
# of the first character give the width and the byte order away, as in the YAML and JSON standards.
_SIGNATURES = (
    (re.escape(codecs.BOM_UTF32_LE), "utf-32-le"),
    (re.escape(codecs.BOM_UTF32_BE), "utf-32-be"),
    (re.escape(codecs.BOM_UTF16_LE), "utf-16-le"),
    (re.escape(codecs.BOM_UTF16_BE), "utf-16-be"),
    (rb"[^\0]\0\0\0", "utf-32-le"),
    (rb"\0\0\0[^\0]", "utf-32-be"),
    (rb"[^\0]\0", "utf-16-le"),
    (rb"\0[^\0]", "utf-16-be"),
)
_END_OF_DOS_FILE = "\x1a"
MARKDOWN_FENCE = "this is a Markdown fence. Delete it, and the one at the other end"
# By what stands where the parser stopped.
_JSON_SLIPS = (
    ("```", MARKDOWN_FENCE),
    ("//|/\\*|#", "JSON has no comments. Delete this one"),
    ("['‘’“”„]", 'JSON takes only straight double quotes. Type them like "this"'),
    ("True|False|None", "this is Python's spelling. Write true, false or null"),
    (r"[^\S \t\n]", "this line has a special space. Type ordinary spaces"),
)


def read_text(path: Path) -> str:
    """The file's text, with no byte order mark and with `\\n` ending each line.

    Legacy encodings are refused, not guessed: the same byte is a different letter in each of them.
    """
    data = _read_bytes(path)
    encoding = _encoding_of(data)
    try:
        text = _with_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_newlines(data[: error.start].decode(encoding)).count("\n") + 1
        raise ConfigError(
            f"{path}:{line}: the byte 0x{data[error.start]:02X} is not valid {encoding.upper()}, "
            "and the file's encoding cannot be told for sure. Save it as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}:{line}: this is not text: it holds a zero byte. Save it as UTF-8 text.")
    # Joining files leaves a mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", text).removesuffix(_END_OF_DOS_FILE)


def read_json(path: Path, remedy: str) -> Any:
    """`remedy` says what the file should hold."""
    if not (text := read_text(path)).strip():
        raise ConfigError(f"{path}: the file is empty. {remedy}")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        said = json_slip(error) or f"this is not JSON ({getattr(error, 'msg', 'too large')}). {remedy}"
        raise ConfigError(f"{path}:{getattr(error, 'lineno', 1)}: {said}") from None


def json_slip(error: Exception) -> str | None:
    """The cause and the remedy, if it is one that comes with typing or pasting JSON."""
    if not isinstance(error, json.JSONDecodeError):
        return None
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    # Python stops at the bracket until 3.13, and at the comma from then on.
    if re.match(r",\s*[]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "JSON allows no comma before a closing bracket. Delete that comma."
    return next((f"{said}." for found, said in _JSON_SLIPS if re.match(found, rest)), None)


def check_python_encoding(path: Path) -> None:
    """Python's own messages speak of null bytes or of a codec, and not of how the file was saved."""
    data = _read_bytes(path)
    if (encoding := _encoding_of(data)) != "utf-8":
        raise ConfigError(
            f"{path}: the file is saved as {encoding.upper()}, which Python cannot run. Save it as UTF-8."
        )
    try:
        decode_source(data)  # A `coding:` line may name another encoding.
    except (SyntaxError, UnicodeDecodeError):
        read_text(path)


def _encoding_of(data: bytes) -> str:
    return next((name for signature, name in _SIGNATURES if re.match(signature, data)), "utf-8")


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise ConfigError(f"{path}: there is no such file. Create it, or correct the path.") from None
    except OSError as error:
        if path.is_dir():
            raise ConfigError(f"{path}: this is a folder, not a file. Name a file in it.") from None
        raise ConfigError(
            f"{path}: the file cannot be read ({error.strerror}). Check the path and its permissions."
        ) from None


def _with_newlines(text: str) -> str:
    return re.sub(r"\r*\n|\r", "\n", text) if "\r" in text else text
