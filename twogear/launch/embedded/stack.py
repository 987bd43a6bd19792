"""Which services a command needs, and holding them together."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from twogear.engine.errors import Unavailable
from twogear.settings import Settings

if TYPE_CHECKING:
    from twogear.launch.embedded.lease import Lease, Server


class Services:
    """Holds Postgres and, unless `temporal` is false, Temporal. Any thread may call any method.

    A service that has an address in the settings is used as it is. The others run from the home.
    """

    database_url: str
    """Set by `start`."""
    temporal_address: str | None
    """Set by `start`. None when Temporal is neither wanted nor named in the settings."""

    def __init__(self, settings: Settings, *, temporal: bool = True) -> None:
        self._settings = settings
        self._embedded = {
            "postgres": settings.database_url is None,
            "temporal": temporal and settings.temporal_address is None,
        }
        self._home = settings.home.expanduser().resolve()
        self._leases: dict[str, Lease] = {}
        self._mutex = threading.Lock()
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Joins the home's servers, starting those that are down, and returns once they answer."""
        with self._mutex, self._explained():
            if not self._leases and any(self._embedded.values()):
                self._stopping.clear()
                self._leases = self._make_leases()
                try:
                    self._in_parallel([lease.take for lease in self._wanted().values()])
                except BaseException:
                    self._release()
                    raise
            addresses = {name: lease.address() for name, lease in self._wanted().items()}
            self.database_url = self._settings.database_url or addresses["postgres"]
            self.temporal_address = self._settings.temporal_address or addresses.get("temporal")
        return self

    def stop(self) -> None:
        """Lets go of the servers, and stops those that no other process holds."""
        self._stopping.set()
        with self._mutex, self._explained():
            self._release()

    def revive(self) -> None:
        """Restarts, on the same ports, any embedded server that has died. Does nothing after `stop`."""
        with self._mutex, self._explained():
            # One after the other: a failure here must not call off the other server's restart.
            for lease in self._wanted().values():
                lease.revive()

    def pids(self) -> dict[str, int]:
        """The embedded servers that are held and running, by name."""
        return {name: pid for name, lease in self._wanted().items() if (pid := lease.pid())}

    def programs(self) -> dict[str, Path | None]:
        """What `start` would run for each embedded server, or None where it would download it first."""
        with self._explained():
            return {
                server.name: server.program() for server in self._servers() if self._embedded[server.name]
            }

    def has_data(self) -> bool:
        """Whether every embedded server has run in this home before."""
        return all(server.has_data() for server in self._servers() if self._embedded[server.name])

    def _wanted(self) -> "dict[str, Lease]":
        return {name: lease for name, lease in self._leases.items() if self._embedded[name]}

    def _servers(self) -> "list[Server]":
        if sys.platform == "win32":
            raise Unavailable(
                "The embedded services do not run on Windows, and conda-forge has no Temporal for it. "
                "Use WSL, or set TWOGEAR_DATABASE_URL and TWOGEAR_TEMPORAL_ADDRESS."
            )
        # Imported late: these need POSIX, which a user of existing services may not have.
        from twogear.launch.embedded.postgres import Postgres
        from twogear.launch.embedded.programs import Programs
        from twogear.launch.embedded.temporal import Temporal

        programs = Programs(self._settings.cache.expanduser().resolve(), self._stopping)
        return [
            Postgres(self._home, programs),
            Temporal(self._home, programs, self._settings.temporal_namespace),
        ]

    def _make_leases(self) -> "dict[str, Lease]":
        servers = self._servers()
        from twogear.launch.embedded.lease import Lease

        self._home.mkdir(parents=True, exist_ok=True)
        if not (ignore := self._home / ".gitignore").exists():
            ignore.write_text("*\n")
        return {server.name: Lease(server, self._stopping) for server in servers}

    def _release(self) -> None:
        # Unwanted servers too: a killed process may have left one that nobody holds.
        leases, self._leases = self._leases, {}
        # No new threads, which an exiting interpreter refuses. Each is released even if another fails.
        failure = None
        for lease in reversed(leases.values()):
            try:
                lease.release()
            except BaseException as error:
                failure = error
        if failure:
            raise failure

    def _in_parallel(self, steps: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(thread_name_prefix="services") as pool:
            try:
                for future in as_completed([pool.submit(step) for step in steps]):
                    future.result()
            except BaseException:
                self._stopping.set()
                raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(
                f"The local services cannot be run from {self._home}: {error}. "
                "Set TWOGEAR_HOME and TWOGEAR_CACHE to folders that this user can write to."
            ) from error
