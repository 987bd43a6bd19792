"""Starting and signalling server processes, which outlive the process that started them."""

import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from twogear.engine.errors import Unavailable

LOOPBACK = "127.0.0.1"

# Below the ephemeral range, where outgoing connections and servers that ask for any port would take
# the port of a server that is down, or not up yet.
_CANDIDATES = range(15000, 32000)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def pick_ports(count: int) -> list[int]:
    ports: set[int] = set()
    for _ in range(1000):
        if is_free(port := secrets.choice(_CANDIDATES)):
            ports.add(port)
        if len(ports) == count:
            return list(ports)
    raise Unavailable(f"No port on {LOOPBACK} can be opened. Check that the loopback interface is up.")


@dataclass(frozen=True)
class Process:
    """A pid and the moment it began. A later process that is given the same pid is not this one."""

    pid: int
    birth: str | None

    def is_running(self) -> bool:
        return self.birth is not None and birth_of(self.pid) == self.birth

    def send(self, signal: int) -> None:
        if self.is_running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal)

    def ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.is_running():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True


def birth_of(pid: int) -> str | None:
    """None when the process has ended, even if its parent has not collected it yet."""
    try:
        if sys.platform == "linux":
            # Ticks since boot: psutil's creation time moves when the clock is set.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            state, threads, ticks = fields[0], int(fields[17]), int(fields[19])
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # A dying process keeps its sockets and files until its last thread has gone.
            return None if state in b"ZX" and threads <= 1 else f"{boot}/{ticks}"
        else:  # noqa: RET505 (mypy reads the platform test only in this form)
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except (OSError, psutil.Error):
        return None


def server_environment() -> dict[str, str]:
    """Keeps the user's secrets, and PG* and TEMPORAL_* settings meant for other servers, out."""
    kept = ("PATH", "HOME", "USER", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    return {name: os.environ[name] for name in kept if name in os.environ} | {"LC_ALL": "C"}


def spawn(
    command: Sequence[str],
    *,
    folder: Path,
    environment: Mapping[str, str],
    log: Path,
    record: Callable[[Process], None],
) -> Process:
    """Runs `command` only once `record` has returned, so a crash here leaves no unknown server."""
    with log.open("ab") as output:
        child = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r go && exec "$@"', "sh", *command],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C in this terminal must not reach a shared server.
        )
    assert child.stdin
    with child.stdin:
        process = Process(child.pid, birth_of(child.pid))
        threading.Thread(target=child.wait, name="services-reaper", daemon=True).start()
        record(process)
        child.stdin.write(b"\n")
    return process
