"""The embedded Postgres server."""

import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from twogear.engine.errors import Unavailable
from twogear.launch.embedded.files import write_private
from twogear.launch.embedded.lease import Server
from twogear.launch.embedded.process import LOOPBACK, Process, birth_of, server_environment
from twogear.launch.embedded.programs import Programs


def _stand_in() -> pwd.struct_passwd | None:
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("nobody")
    except KeyError:
        raise Unavailable(
            "Postgres refuses to run as root, and there is no user `nobody` to run it as. "
            "Run twogear as an ordinary user, or set TWOGEAR_DATABASE_URL."
        ) from None


def hand_over(path: Path) -> None:
    """Gives Postgres's account a file or folder of ours, with all that it holds."""
    if not (user := _stand_in()) or path.stat().st_uid == user.pw_uid:
        return
    try:
        for each in (*path.rglob("*"), path):  # The top last: it marks the work as done.
            os.chown(each, user.pw_uid, user.pw_gid, follow_symlinks=False)
    except OSError as error:
        raise Unavailable(
            f"Postgres refuses to run as root, and {path} cannot be given to `nobody` ({error.strerror}). "
            "Run twogear as an ordinary user, or set TWOGEAR_DATABASE_URL."
        ) from None


def command_for(program: Path, data: Path) -> list[str]:
    """The start of a command that runs `program` under Postgres's account, able to reach `data`."""
    if not (user := _stand_in()):
        return [str(program)]
    on_the_way = (*data.parents, program, *program.parents)
    closed = next((str(path) for path in on_the_way if not path.stat().st_mode & stat.S_IXOTH), "")
    script = Path(__file__).with_name("leave_root.py")
    return [sys.executable, "-IS", str(script), str(user.pw_uid), str(user.pw_gid), closed, str(program)]


_PACKAGE = "postgresql"
_OLDEST_MAJOR = 14
_DOWNLOADED_MAJOR = 18
_USER = _DATABASE = "twogear"
_SSL_REQUEST = struct.pack("!ii", 8, 80877103)
_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",  # A socket's path may not be as long as a home's.
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "200",
    "log_checkpoints": "off",
}


class Postgres(Server):
    name = "postgres"
    setting = "TWOGEAR_DATABASE_URL"
    port_count = 1
    stop_signal = signal.SIGINT  # Fast shutdown: it checkpoints, so the next start has nothing to recover.

    def __init__(self, home: Path, programs: Programs) -> None:
        super().__init__(home)
        self._programs = programs
        self._data = self.folder / "data"
        self._password = self.folder / "password"
        self._last_program = self.folder / "program"

    def make_folder(self) -> None:
        self.folder.mkdir(exist_ok=True)

    def prepare(self, ports: Sequence[int]) -> list[str]:
        program = self.program() or self._download()
        if not self._data.exists():
            self._create_cluster(program)
        write_private(self._last_program, str(program))
        hand_over(self._data)
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        return [*command_for(program, self._data), "-D", str(self._data), f"-p{ports[0]}", *settings]

    def answers(self, process: Process, ports: Sequence[int]) -> bool:
        try:
            lines = (self._data / "postmaster.pid").read_text().splitlines()
            if len(lines) < 8 or lines[0] != str(process.pid) or lines[7].strip() != "ready":
                return False
            # The file also says "ready" of a server that is being killed.
            with socket.create_connection((LOOPBACK, ports[0]), timeout=2) as connection:
                connection.sendall(_SSL_REQUEST)
                return bool(connection.recv(1))
        except OSError:
            return False

    def address(self, ports: Sequence[int]) -> str:
        return f"postgresql://{_USER}:{self._password.read_text()}@{LOOPBACK}:{ports[0]}/{_DATABASE}"

    def clear_remains(self) -> None:
        lock_file = self._data / "postmaster.pid"
        if not lock_file.exists():
            return
        # A busy backend outlives a killed postmaster, and keeps a new one from starting.
        backends = []
        for candidate in psutil.process_iter():
            with suppress(psutil.Error):
                process = Process(candidate.pid, birth_of(candidate.pid))
                if candidate.name() == "postgres" and candidate.cwd() == str(self._data):
                    backends.append(process)
        for backend in backends:
            backend.send(signal.SIGKILL)
        for backend in backends:
            backend.ends_within(10)
        # Postgres would take whatever has that pid now for a running server.
        lock_file.unlink(missing_ok=True)

    def has_data(self) -> bool:
        return self._data.exists()

    def program(self) -> Path | None:
        """A data directory can be opened only by its own major version, whatever PATH holds today."""
        wanted = self._data_major()
        candidates = [Path(folder, "postgres") for folder in os.get_exec_path() if folder]
        if wanted and self._last_program.exists():
            candidates.insert(0, Path(self._last_program.read_text()))
        for candidate in candidates:
            major = _major_of(candidate)
            if major and (major == wanted if wanted else major >= _OLDEST_MAJOR):
                return candidate.resolve()
        folder = self._programs.installed(_PACKAGE, wanted or _DOWNLOADED_MAJOR)
        return folder and folder / "postgres"

    def _download(self) -> Path:
        wanted = self._data_major()
        major = wanted or _DOWNLOADED_MAJOR
        remedy = (
            f"put Postgres {major} on PATH: no other version can open {self._data}"
            if wanted
            else f"put Postgres's `postgres` and `initdb` on PATH, or set {self.setting}"
        )
        return self._programs.install(_PACKAGE, major, remedy=remedy) / "postgres"

    def _data_major(self) -> int | None:
        if not self._data.exists():
            return None
        try:
            return int((self._data / "PG_VERSION").read_text())
        except (FileNotFoundError, ValueError):
            raise Unavailable(
                f"{self._data} is not a Postgres data directory. "
                "Restore it from a backup, or remove it to start with an empty database."
            ) from None

    def _create_cluster(self, program: Path) -> None:
        """Builds it aside and moves it into place, so that an interrupted attempt is never opened."""
        for abandoned in self.folder.glob("unfinished-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        password = secrets.token_hex(24)
        write_private(self._password, password)
        staging = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self.folder))
        try:
            write_private(staging / "password", password)
            hand_over(staging)
            data = ["-D", str(staging / "data")]
            initdb = command_for(program.with_name("initdb"), staging)
            access = [f"--username={_USER}", f"--pwfile={staging / 'password'}", "--auth=scram-sha-256"]
            self._set_up([*initdb, *data, *access, "--encoding=UTF8", "--locale=C"])
            single = [*command_for(program, staging), "--single", *data, "--exit_on_error=on"]
            self._set_up([*single, "postgres"], f"CREATE DATABASE {_DATABASE}\n")
            (staging / "data").rename(self._data)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _set_up(self, command: list[str], script: str = "") -> None:
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, cwd="/", env=server_environment()
        )
        if done.returncode:
            raise Unavailable(
                f"The local database could not be created in {self.folder}. {done.stderr.strip()}\n"
                f"To use another server, set {self.setting}."
            )


def _major_of(program: Path) -> int | None:
    try:
        if not program.resolve().with_name("initdb").is_file():
            return None
        done = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.search(r"\(PostgreSQL\) (\d+)", done.stdout)
    return int(version[1]) if version else None
