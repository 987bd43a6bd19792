"""One process's hold on one shared server.

Three files in the server's folder carry the protocol:

- `holders.lock`: every holder keeps a shared lock on it. Whoever can own it is alone.
- `changes.lock`: owned while joining, leaving, starting or stopping, so those never overlap.
- `server.json`: the ports, and the process from just before it runs until it has been stopped.
"""

import json
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from twogear.engine.errors import Unavailable
from twogear.launch.embedded.files import FileLock, is_unheld, owning, pause, write_private
from twogear.launch.embedded.process import Process, is_free, pick_ports, server_environment, spawn


class Server(ABC):
    name: ClassVar[str]
    setting: ClassVar[str]
    """The variable that names an existing server to use in place of this one."""
    port_count: ClassVar[int]
    stop_signal: ClassVar[int]
    environment: ClassVar[Mapping[str, str]] = {}

    def __init__(self, home: Path) -> None:
        self.folder = home / self.name
        self.log = home / "logs" / f"{self.name}.log"

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def program(self) -> Path | None:
        """The program that would be run. None if it must first be downloaded."""

    @abstractmethod
    def has_data(self) -> bool: ...

    @abstractmethod
    def prepare(self, ports: Sequence[int]) -> list[str]:
        """Gets the program and the data ready, and returns the command that runs the server."""

    @abstractmethod
    def answers(self, process: Process, ports: Sequence[int]) -> bool: ...

    @abstractmethod
    def address(self, ports: Sequence[int]) -> str: ...

    def note_ready(self) -> None:  # noqa: B027
        """Called before anybody is given the address."""

    def clear_remains(self) -> None:  # noqa: B027
        """Removes what a killed server left behind."""


_START_SECONDS = 120
_ORPHAN_SECONDS = 10
_STOP_SECONDS = 30
_LOG_BYTES = 10_000_000


@dataclass(frozen=True)
class _Record:
    ports: list[int] = field(default_factory=list)
    process: Process | None = None


class Lease:
    def __init__(self, server: Server, stopping: threading.Event) -> None:
        self._server = server
        self._stopping = stopping
        self._holders = server.folder / "holders.lock"
        self._changes = server.folder / "changes.lock"
        self._record = server.folder / "server.json"
        self._hold: FileLock | None = None

    def take(self) -> None:
        self._server.make_folder()
        with owning(self._changes, self._stopping):
            alone = is_unheld(self._holders)
            self._hold = FileLock(self._holders)
            self._hold.share()
            self._ensure_running(alone=alone)

    def revive(self) -> None:
        record = self._read()
        if record.process and self._is_up(record.process, record.ports):
            return
        with owning(self._changes, self._stopping):
            self._ensure_running(alone=False)

    def release(self) -> None:
        """Stops the server if that leaves it with no holder, whether or not this lease was taken."""
        if self._hold:
            with owning(self._changes, threading.Event()):
                self._hold.close()
                self._hold = None
                self._stop_if_unheld()
        elif self._record.exists():
            lock = FileLock(self._changes)
            try:
                if lock.try_own():  # Otherwise somebody else is seeing to the server.
                    self._stop_if_unheld()
            finally:
                lock.close()

    def address(self) -> str:
        return self._server.address(self._read().ports)

    def pid(self) -> int | None:
        process = self._read().process
        return process.pid if process and process.is_running() else None

    def _ensure_running(self, *, alone: bool) -> None:
        record = self._read()
        if process := record.process:
            if self._comes_up(process, record.ports, _ORPHAN_SECONDS if alone else _START_SECONDS):
                return
            if process.is_running() and not alone:
                raise self._failure(f"(process {process.pid}) does not answer")
            self._stop(record, signal.SIGKILL)
        self._launch(self._choose_ports(record.ports, may_move=alone))

    def _choose_ports(self, last: list[int], *, may_move: bool) -> list[int]:
        taken = [port for port in last if not is_free(port)]
        if last and not taken:
            return last
        if last and not may_move:
            raise Unavailable(
                f"The local {self._server.name} server has died, and another program has taken its port, "
                f"{taken[0]}. Stop every twogear command that uses this home, then start again."
            )
        return pick_ports(self._server.port_count)

    def _launch(self, chosen: list[int]) -> None:
        server = self._server
        command = server.prepare(chosen)
        server.log.parent.mkdir(mode=0o700, exist_ok=True)
        if server.log.exists() and server.log.stat().st_size > _LOG_BYTES:
            server.log.replace(server.log.with_suffix(".log.1"))
        process = spawn(
            command,
            folder=server.folder,
            environment={**server_environment(), **server.environment},
            log=server.log,
            record=lambda process: self._write(_Record(chosen, process)),
        )
        if not self._comes_up(process, chosen, _START_SECONDS):
            self._stop(_Record(chosen, process), signal.SIGKILL)
            raise self._failure("did not start")

    def _is_up(self, process: Process, on: list[int]) -> bool:
        return process.is_running() and self._server.answers(process, on)

    def _comes_up(self, process: Process, on: list[int], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_up(process, on):
            if not process.is_running() or time.monotonic() > deadline:
                return False
            pause(self._stopping)
        self._server.note_ready()
        return True

    def _stop_if_unheld(self) -> None:
        if is_unheld(self._holders):
            self._stop(self._read(), self._server.stop_signal)

    def _stop(self, record: _Record, first_signal: int) -> None:
        if not (process := record.process):
            return
        process.send(first_signal)
        if not process.ends_within(_STOP_SECONDS):
            process.send(signal.SIGKILL)
            if not process.ends_within(_STOP_SECONDS):
                raise self._failure(f"(process {process.pid}) cannot be stopped")
        self._server.clear_remains()
        self._write(_Record(record.ports))

    def _read(self) -> _Record:
        try:
            stored = json.loads(self._record.read_text())
            process = stored["process"] and Process(**stored["process"])
            if process and stored["inode"] != self._server.folder.stat().st_ino:
                # A copy of a running home: that process belongs to the original.
                process = Process(process.pid, birth=None)
            return _Record(stored["ports"], process)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return _Record()

    def _write(self, record: _Record) -> None:
        write_private(self._record, json.dumps(asdict(record) | {"inode": self._server.folder.stat().st_ino}))

    def _failure(self, what: str) -> Unavailable:
        server = self._server
        lines = server.log.read_text(errors="replace").splitlines()[-4:] if server.log.exists() else []
        return Unavailable(
            f"The local {server.name} server {what}. Put right what {server.log} reports, "
            f"or set {server.setting} to use another server." + "".join(f"\n  {line[:300]}" for line in lines)
        )
