"""The home's small files: writes that a crash cannot tear, and locks that die with their holder."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twogear.engine.errors import Unavailable


def write_private(path: Path, text: str) -> None:
    """The caller holds the lock that guards `path`."""
    draft = path.with_name(path.name + ".new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


POLL_SECONDS = 0.02


def pause(stopping: threading.Event) -> None:
    """One turn of a wait that `stopping` calls off."""
    if stopping.wait(POLL_SECONDS):
        raise Unavailable("The local services were stopped while they were starting.")


class FileLock:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def share(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)

    def try_own(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        # Closing alone would leave the lock with any forked child.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)


@contextmanager
def owning(path: Path, stopping: threading.Event) -> Iterator[FileLock]:
    lock = FileLock(path)
    try:
        while not lock.try_own():
            pause(stopping)
        yield lock
    finally:
        lock.close()


def is_unheld(path: Path) -> bool:
    lock = FileLock(path)
    try:
        return lock.try_own()
    finally:
        lock.close()
