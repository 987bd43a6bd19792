"""Writing the home's small files so that a crash leaves the old text or the new."""

import os
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    """The caller holds the lock that guards `path`."""
    draft = path.with_name(path.name + ".new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
