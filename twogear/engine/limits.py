"""The limits on size and nesting, and on what a workspace may hold. docs/explanation/guarantees.md lists them."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from twogear.engine.errors import InvalidRequest, TooLarge

MAX_REQUEST_BYTES = 8 * 2**20
MAX_ARGUMENT_BYTES = 4 * 2**20
MAX_RESULT_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_CHILDREN = 10_000
"""Of one job and its descendants together."""
MAX_PARALLEL = 200
MAX_GENERATIONS = 4
MAX_NAME_CHARACTERS = 200
"""Of an event."""
MAX_EVENT_BYTES = 2**20
MAX_UNREAD_EVENTS = 1000
MAX_MESSAGE_CHARACTERS = 16_000
MAX_UNREAD_MESSAGES = 100
MAX_WAIT_SECONDS = 3650 * 86400


def too_deep(value: Any, limit: int = MAX_DEPTH) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [part for part in level if isinstance(part, dict | list)]
        if not containers:
            return False
        level = [
            child for part in containers for child in (part.values() if isinstance(part, dict) else part)
        ]
    return True


MAX_FILE_BYTES = 5 * 2**20
"""As base64, a file of this size still fits in a request."""
MAX_WORKSPACE_BYTES = 100 * 2**20
MAX_WORKSPACE_FILES = 1000
MAX_PATH_BYTES = 255

WRITTEN = "workspace_files"
"""A tool's result lists the paths that it wrote under this key. A response cites those files."""


@dataclass(frozen=True)
class File:
    path: str
    size: int
    written_at: datetime


def confined(path: str) -> str:
    """The path in its one spelling. It is also safe for a client to join to a folder of its own."""
    # Control and format characters, and lone surrogates.
    if any(unicodedata.category(character) in ("Cc", "Cf", "Cs") for character in path):
        raise InvalidRequest("A file's path may hold no control character. Use a name like notes/a.txt.")
    parts = [part for part in unicodedata.normalize("NFC", path).split("/") if part not in ("", ".")]
    plain = "/".join(parts)
    if len(plain.encode()) > MAX_PATH_BYTES:
        raise InvalidRequest(f"A file's path may be {MAX_PATH_BYTES} bytes long. Use a shorter one.")
    rooted = path.startswith("/") or plain.startswith("~/") or plain[1:2] == ":"
    if rooted or "\\" in path or any(not part.strip(". ") for part in parts):
        raise InvalidRequest(
            f"{path[:MAX_PATH_BYTES]!r} is not inside the workspace. Use a relative path like notes/a.txt, "
            "with no '..' or backslash."
        )
    if not parts or path.endswith("/"):
        raise InvalidRequest("The path names no file. Use one like notes/a.txt.")
    return plain


def require_room(held: Iterable[File], added: Mapping[str, int]) -> None:
    """Refuse files, given as paths and sizes, that a workspace could not take beside those that it holds."""
    sizes = {file.path: file.size for file in held} | dict(added)
    for path, size in added.items():
        if size > MAX_FILE_BYTES:
            raise TooLarge(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB. Split it into smaller files.")
        for other in sizes:
            if other.startswith(f"{path}/") or path.startswith(f"{other}/"):
                raise InvalidRequest(f"{path} clashes with {other}: a file is no folder. Use another path.")
    if len(sizes) > MAX_WORKSPACE_FILES or sum(sizes.values()) > MAX_WORKSPACE_BYTES:
        raise TooLarge(
            f"The workspace is full: it holds {MAX_WORKSPACE_FILES} files and {MAX_WORKSPACE_BYTES // 2**20} MiB. "
            "Overwrite a file, or start a new conversation."
        )
