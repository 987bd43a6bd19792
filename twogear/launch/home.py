"""The files that commands keep in the home."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from twogear.engine.errors import ConfigError
from twogear.faults import log


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str
    agent: str
    agent_file: str | None


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Mode 0600 from its first moment.
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    Path(draft).replace(path)


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._connection, self._dev_lock = folder / "connection.json", folder / "dev.lock"

    @contextmanager
    def held_by_dev(self) -> Iterator[None]:
        """The lock goes with the process, so a `dev` that was killed is never mistaken for a live one."""
        if sys.platform == "win32":
            raise ConfigError("`twogear dev` does not run on Windows. Use WSL, or `serve` and `worker`.")
        import fcntl

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self._dev_lock.open("a")
        except OSError as error:
            raise ConfigError(
                f"{self.folder} cannot be written: {error.strerror}. Set TWOGEAR_HOME."
            ) from None
        with lock:
            for patience in reversed(range(10)):  # A command that is only looking holds it for an instant.
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not patience:
                        raise ConfigError(
                            f"`twogear dev` is already running on {self.folder}. Use it, stop it, or set TWOGEAR_HOME."
                        ) from None
                    time.sleep(0.05)
            self.withdraw()
            yield

    def publish(self, connection: Connection) -> None:
        _write_private(self._connection, json.dumps(asdict(connection), indent=2) + "\n")

    def withdraw(self) -> None:
        self._connection.unlink(missing_ok=True)

    def running_dev(self) -> Connection | None:
        try:
            with self._dev_lock.open() as lock:
                import fcntl  # Late, since Windows has neither it nor a `dev` to make the file.

                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return Connection(**json.loads(self._connection.read_text(encoding="utf-8")))
        except OSError:
            pass
        return None

    def dev_key(self, fresh: str) -> str:
        """The same key for every `dev` on this home, so that a restart does not lock programs out."""
        path = self.folder / "dev.key"
        if not path.exists():
            _write_private(path, fresh)
        return path.read_text(encoding="utf-8").strip() or fresh

    def calls_key(self) -> str:
        """The key that `dev` last printed for MCP clients, if any."""
        path = self.folder / "calls.key"
        return path.read_text(encoding="utf-8").strip() if path.exists() else ""

    def remember_calls_key(self, key: str) -> None:
        _write_private(self.folder / "calls.key", key)

    def remember_agent(self, name: str, source: Path) -> None:
        if (last := self.agent_file(name)) not in (None, source):
            log.warning(
                "On this home, %s was last run from %s. Its open jobs go on with %s.", name, last, source
            )
        _write_private(self.folder / "agents" / name, str(source))

    def agent_file(self, name: str) -> Path | None:
        """Where this agent was last run from, so that `approve` can bring its worker back."""
        note = self.folder / "agents" / name
        return Path(note.read_text(encoding="utf-8")) if note.exists() else None
