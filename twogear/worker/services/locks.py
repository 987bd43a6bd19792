"""File locks. The kernel drops them when their holder dies, so none is ever stale."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twogear.engine.errors import Unavailable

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
