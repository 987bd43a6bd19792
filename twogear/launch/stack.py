"""The local stack: the services, the API and workers, for as long as one command or client needs them."""

import asyncio
import getpass
import secrets
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from twogear.engine.errors import ConfigError, TwogearError
from twogear.engine.policy.roles import EVERY_ROLE, Principal
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.faults import log
from twogear.launch.embedded import Services
from twogear.launch.home import Home
from twogear.settings import Settings

if TYPE_CHECKING:
    from twogear.agent import Agent
    from twogear.temporal import Running

T = TypeVar("T")


def _local_user() -> Principal:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = "unknown"
    return Principal(DEFAULT_TENANT, f"local:{name}", frozenset({EVERY_ROLE}))


class LocalStack:
    """Runs on an event loop of its own, so that it serves a plain script and a notebook alike."""

    def __init__(self, settings: Settings, key: str) -> None:
        self.key, self.url = key, ""
        self.workers: dict[str, Running] = {}
        self._settings = settings
        self._services: Services | None = None
        self._held, self._parts = ExitStack(), AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="twogear", daemon=True)
        self._thread.start()

    def serve(self, listener: socket.socket | None = None, *, agent: "Agent | None" = None) -> None:
        """Start the API. Temporal starts only if there is an agent to work for."""
        self._hold(temporal=agent is not None)
        self._call(self._start_api(listener, agent.name if agent else None))
        if agent:
            self.work_for(agent)

    def work_for(self, agent: "Agent") -> None:
        if agent.name not in self.workers:
            self._hold(temporal=True)
            self._call(self._start_worker(agent))
            if agent.source:
                Home(self._settings.home).remember_agent(agent.name, agent.source)

    def sign_in_link(self) -> str:
        """An address that opens the console with the stack's key, once."""
        from twogear.api.console.sign_in import link

        return self.url + self._call(link(self._service, self.key))

    def calls_key(self) -> str:
        """A key that can make calls and cannot approve them. It stays the same until it is revoked."""
        from twogear.store import keys

        home, database = Home(self._settings.home), self._service.database
        if self._call(keys.holder(database, keys.hash_of(key := home.calls_key()))) is None:
            name = f"mcp-client-{secrets.token_hex(2)}"
            key = self._call(
                keys.create(database, _local_user(), DEFAULT_TENANT, name, [], None, only="calls")
            )
            home.remember_calls_key(key)
        return key

    def _hold(self, *, temporal: bool) -> None:
        if self._services and (self._services.temporal_address or not temporal):
            return
        services = Services(self._settings, temporal=temporal)
        # The servers start while this process does its slow imports.
        with ThreadPoolExecutor(1) as importer:
            importer.submit(import_module, "twogear.api.app")
            if temporal:
                importer.submit(import_module, "twogear.worker.jobs")
            self._services = self._held.enter_context(services)

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, nothing more should start.

    async def _start_api(self, listener: socket.socket | None, default_agent: str | None) -> None:
        from twogear.api.app import listen, serving
        from twogear.api.service import Service
        from twogear.store import restores
        from twogear.store.database import Database
        from twogear.store.migrate import migrate, require_migrated

        assert self._services
        url = self._services.database_url
        try:
            await migrate(url)
        except ConfigError:
            await require_migrated(url)  # A user who may not migrate can still use a migrated database.
        database = await self._parts.enter_async_context(Database(url))
        await restores.check_identity(database)
        self._service = Service(self._settings, database, None, default_agent, (self.key, _local_user()))
        self.url = await self._parts.enter_async_context(
            serving(self._service, listener or listen("127.0.0.1", 0))
        )

    async def _start_worker(self, agent: "Agent") -> None:
        from twogear import temporal
        from twogear.worker.jobs import job_worker

        assert self._services and self._services.temporal_address
        service = self._service
        if service.temporal is None:
            service.temporal = await temporal.connect(self._settings, self._services.temporal_address)
            self._parts.callback(asyncio.ensure_future(self._keep_alive(self._services)).cancel)
        worker = job_worker(agent, self._settings, service.database, service.temporal)
        self.workers[agent.name] = await self._parts.enter_async_context(worker)

    async def _keep_alive(self, services: Services) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await asyncio.to_thread(services.revive)
            except TwogearError as error:
                log.warning("%s", error)

    def close(self) -> None:
        try:
            self._call(self._parts.aclose())
        finally:
            self._held.close()
            self._loop.call_soon_threadsafe(self._loop.stop)
