"""Programs from conda-forge, installed once into the cache that all homes share."""

import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from twogear.engine.errors import Unavailable
from twogear.launch.embedded.files import FileLock, owning, pause, write_private


class Programs:
    def __init__(self, cache: Path, stopping: threading.Event) -> None:
        self._root = cache / "programs"
        self._stopping = stopping

    def installed(self, package: str, major: int) -> Path | None:
        """The folder that holds the package's programs, if it has been downloaded."""
        prefix = self._prefix(package, major)
        return prefix / "bin" if _is_complete(prefix) else None

    def install(self, package: str, major: int, *, remedy: str) -> Path:
        """Returns the folder that holds the package's programs."""
        prefix = self._prefix(package, major)
        if not _is_complete(prefix):
            self._root.mkdir(parents=True, exist_ok=True)
            # One lock for all packages, so that two progress displays never share the terminal.
            with owning(self._root / "install.lock", self._stopping) as lock:
                if not _is_complete(prefix) and (cause := self._download(package, major, prefix, lock)):
                    raise Unavailable(
                        f"{package} {major} could not be installed from conda-forge ({cause}). "
                        f"Check the network and try again, or {remedy}."
                    )
        return prefix / "bin"

    def _prefix(self, package: str, major: int) -> Path:
        return self._root / f"{package}-{major}-{platform.machine()}"

    def _download(self, package: str, major: int, prefix: Path, lock: FileLock) -> str | None:
        """Returns the cause of a failure."""
        print(f"Downloading {package} {major} from conda-forge into {prefix} (once)...", file=sys.stderr)
        scratch = self._root / "downloads"
        for unfinished in (prefix, scratch):
            shutil.rmtree(unfinished, ignore_errors=True)
        # A process of its own can be called off at any moment. It inherits the lock, so that if this
        # one is killed nobody clears the folder under it.
        script = Path(__file__).with_name("download.py")
        with subprocess.Popen(
            [sys.executable, "-P", str(script), f"{package} {major}.*", str(prefix), str(scratch)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[lock.descriptor],
        ) as child:
            try:
                while child.poll() is None:
                    pause(self._stopping)
            finally:
                child.kill()
            cause = child.communicate()[0].strip()
        shutil.rmtree(scratch, ignore_errors=True)
        if child.returncode:
            return cause or f"the installer ended with status {child.returncode}"
        write_private(prefix / "complete", str(prefix))
        return None


def _is_complete(prefix: Path) -> bool:
    # The programs have their folder built in, so a cache that was moved is installed again.
    marker = prefix / "complete"
    return marker.exists() and marker.read_text() == str(prefix)
