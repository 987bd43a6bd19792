"""The embedded Temporal server: the CLI's development server, on SQLite."""

import http.client
import platform
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import ClassVar

from twogear.engine.errors import Unavailable
from twogear.launch.embedded.lease import Server
from twogear.launch.embedded.process import LOOPBACK, Process
from twogear.launch.embedded.programs import Programs

_PACKAGE = ("temporalio-cli", 1)
_DATABASE = "temporal.db"
_DYNAMIC_CONFIG = {
    "system.enableActivityEagerExecution": "true",
    "history.transferProcessorMaxPollRPS": "1000",  # By default tasks are handed on in 50 ms ticks.
    "matching.enableFairness": "true",
}


class Temporal(Server):
    name = "temporal"
    setting = "TWOGEAR_TEMPORAL_ADDRESS"
    port_count = 2  # gRPC, then HTTP.
    stop_signal = signal.SIGKILL  # SIGTERM takes seconds, and all that it acknowledged is already synced.
    environment: ClassVar[Mapping[str, str]] = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}

    def __init__(self, home: Path, programs: Programs, namespace: str) -> None:
        super().__init__(home)
        self._programs = programs
        self._namespace = namespace
        self._unfinished = self.folder / "unfinished"

    def make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def prepare(self, ports: Sequence[int]) -> list[str]:
        program = self.program() or self._download()
        # The server writes its schema only into a new file, so a half-written one has to go.
        if not self.has_data():
            self._unfinished.touch()
            for part in self.folder.glob(f"{_DATABASE}*"):
                part.unlink()
        return [
            str(program),
            *("server", "start-dev", "--headless", "--disable-config-file", "--disable-config-env"),
            *(f"--ip={LOOPBACK}", f"--port={ports[0]}", f"--http-port={ports[1]}"),
            f"--namespace={self._namespace}",
            f"--db-filename={_DATABASE}",  # Relative, because it is put into a URI unescaped.
            *("--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"),
            *(f"--dynamic-config-value={name}={value}" for name, value in _DYNAMIC_CONFIG.items()),
        ]

    def answers(self, process: Process, ports: Sequence[int]) -> bool:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, ports[1], timeout=2)) as connection:
                connection.request("GET", "/api/v1/namespaces/default")
                return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False

    def note_ready(self) -> None:
        self._unfinished.unlink(missing_ok=True)

    def address(self, ports: Sequence[int]) -> str:
        return f"{LOOPBACK}:{ports[0]}"

    def has_data(self) -> bool:
        return (self.folder / _DATABASE).exists() and not self._unfinished.exists()

    def program(self) -> Path | None:
        if found := shutil.which("temporal"):
            return Path(found).absolute()
        folder = self._programs.installed(*_PACKAGE)
        return folder and folder / "temporal"

    def _download(self) -> Path:
        remedy = f"put the Temporal CLI (`temporal`) on PATH, or set {self.setting}"
        if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
            raise Unavailable(f"conda-forge has no Temporal for Intel Macs: {remedy}.")
        return self._programs.install(*_PACKAGE, remedy=remedy) / "temporal"
