"""Reading the files that people write."""

import json
import re
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError


def read_text(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8") -> str:
    """The file's text, with no byte order mark and with `\\n` ending each line.

    An encoding other than Unicode's must be named: the same byte is a different letter in each of them.
    """
    data = read_bytes(path)
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = f"the byte 0x{error.object[error.start]:02X} is not valid {encoding or error.encoding.upper()}"
        raise ConfigError(f"{path}:{line}: {byte}, so the file has another encoding. {remedy}.") from None
    except (LookupError, ValueError):
        raise ConfigError(f"{path}: {encoding!r} is no encoding of text. Name one like cp1252.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: this is not text: it holds a zero byte. {remedy}.")
    # Joining files leaves a mark at the start of each part.
    return re.sub("(?m)^\ufeff+", "", re.sub(r"\r\r?\n|\r", "\n", text))


def read_json(path: Path, remedy: str) -> Any:
    """`remedy` says what the file should hold."""
    if not (text := read_text(path)).strip():
        raise ConfigError(f"{path}: the file is empty. {remedy}")
    try:
        return loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}:{getattr(error, 'lineno', 1)}: {not_json(error)} {remedy}") from None


def not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "this JSON is too large or too deep."
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    where = f"at {found!r} in line {error.lineno}" if found else "at its end"
    rules = "JSON takes only straight double quotes, and no comment or trailing comma"
    return f"this is not JSON ({error.msg.removesuffix(' at')}, {where}). {rules}."


def check_python_encoding(path: Path) -> None:
    """Python's own messages speak of null bytes or of a codec, and not of how the file was saved."""
    try:
        is_readable = "\0" not in decode_source(read_bytes(path))
    except (SyntaxError, UnicodeDecodeError):
        is_readable = False
    if not is_readable:
        read_text(path)
        raise ConfigError(f"{path}: Python cannot read the encoding of this file. Save it as UTF-8.")


def read_bytes(path: Path) -> bytes:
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
