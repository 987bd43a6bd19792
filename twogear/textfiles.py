"""Reading the text files that people write, however their editor saved them."""

import codecs
import re
from pathlib import Path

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


def read_text(path: Path) -> str:
    """The file's text, with no byte order mark and with `\\n` ending each line.

    Legacy encodings are refused, not guessed: the same byte is a different letter in each of them.
    """
    data = _read_bytes(path)
    encoding = next((name for signature, name in _SIGNATURES if re.match(signature, data)), "utf-8")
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
