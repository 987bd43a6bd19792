"""Twogear in its production shape on this machine: an API and workers as processes, on real services."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Self

import twogear
from benchmarks.cpu import cpu_ms
from twogear.engine.policy.roles import EVERY_ROLE, Principal
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.launch.embedded import Services
from twogear.launch.embedded.process import pick_ports
from twogear.settings import Settings
from twogear.store import keys
from twogear.store.database import Database, connect
from twogear.store.migrate import migrate

_OWNER = Principal(DEFAULT_TENANT, "benchmark", frozenset({EVERY_ROLE}))


class Cluster:
    def __init__(self, folder: Path, agent: dict[str, Any]) -> None:
        self.folder = folder
        (folder / "agent.yaml").write_text(json.dumps(agent), encoding="utf-8")
        self.services = Services(Settings(home=folder / "home", database_url=None, temporal_address=None))
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        self.services.start()
        try:
            (self._port,) = pick_ports(1)
            self.url = f"http://127.0.0.1:{self._port}"
            self.key = self.key_for("benchmark")
            self.api = self.ready(self.start_api())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self.services.stop()

    def client(self, agent: Path | None = None) -> twogear.Client:
        return twogear.Client(self.url, self.key, agent=agent or self.folder)

    def key_for(self, name: str, *roles: str, tenant: str = "default") -> str:
        async def create() -> str:
            await migrate(self.services.database_url)
            async with Database(self.services.database_url) as database:
                return await keys.create(database, _OWNER, tenant, name, list(roles), None)

        return asyncio.run(create())

    def cpu_ms(self) -> float:
        """What the API, the workers, Postgres and Temporal have used so far."""
        ours = [process.pid for process in self._processes if process.poll() is None]
        return sum(map(cpu_ms, [*ours, *self.services.pids().values()]))

    def value(self, query: str) -> Any:
        async def fetch() -> Any:
            connection = await connect(self.services.database_url)
            try:
                await connection.execute("SET search_path = twogear")
                return await connection.fetchval(query)
            finally:
                await connection.close()

        return asyncio.run(fetch())

    def start_api(self) -> subprocess.Popen[bytes]:
        return self._start("serve", "--port", str(self._port), "--agent", ".")

    def start_worker(self, *options: str) -> subprocess.Popen[bytes]:
        return self._start("worker", *options)

    def ready(self, process: subprocess.Popen[bytes]) -> subprocess.Popen[bytes]:
        self.greeting(process)
        return process

    def greeting(self, process: subprocess.Popen[bytes]) -> bytes:
        """The line that a process prints once it is ready."""
        if not (line := process.stdout and process.stdout.readline()):
            raise RuntimeError(f"It did not start:\n{(self.folder / 'log').read_text()[-2000:]}")
        threading.Thread(target=self._drain, args=(process,), daemon=True).start()
        return line

    def _drain(self, process: subprocess.Popen[bytes]) -> None:
        """Temporal's core writes its warnings to stdout, and a worker freezes once that pipe is full."""
        with (self.folder / "log").open("ab", buffering=0) as log:
            log.writelines(process.stdout or ())

    def _start(self, *words: str) -> subprocess.Popen[bytes]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ("TWOGEAR_URL", "TWOGEAR_API_KEY")
        }
        environment["TWOGEAR_DATABASE_URL"] = self.services.database_url
        environment["TWOGEAR_TEMPORAL_ADDRESS"] = self.services.temporal_address or ""
        return self.start_other([sys.executable, "-m", "twogear", *words, "--json"], environment)

    def start_other(self, command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
        """Any program that should share the cluster's folder and log, and end with it."""
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=log
            )
        self._processes.append(process)
        return process
