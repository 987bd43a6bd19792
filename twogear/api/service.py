"""What the routes share."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.types import Scope
from temporalio.client import Client

from twogear import temporal
from twogear.api.access import require_access
from twogear.api.guards import RateLimiter
from twogear.api.watcher import Watcher
from twogear.engine.errors import InvalidRequest, NotFound, Unauthenticated, Unavailable
from twogear.engine.job.commands import JobRef
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.catalog import Definition
from twogear.schemas.api import to_json
from twogear.settings import Settings
from twogear.store import agents, jobs, keys
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.journal import Edit, Journal


@dataclass
class Service:
    settings: Settings
    database: Database
    temporal: Client | None
    """None when only Postgres is up. Changes then wait for a worker's reconciler."""
    default_agent: str | None = None
    local_key: tuple[str, Principal] | None = None
    """The local stack's key. It lives in this process, not in the database."""

    def __post_init__(self) -> None:
        if self.local_key:
            self.local_key = self.local_key[0], replace(self.local_key[1], local=True)
        self.journal = Journal(self.database, self.wake)
        self.versions = self.journal.versions
        self.watcher = Watcher(self.database)
        self.rate_limiter = RateLimiter(self.settings.rate_limit)
        self.long_reads = asyncio.Semaphore(2)
        """Verifications and exports take turns, and leave the pool to everything else."""
        self._agents: list[str] = []

    def transaction(self, who: Principal) -> AbstractAsyncContextManager[Connection]:
        return self.database.transaction(who.tenant)

    async def key_holder(self, key_hash: bytes, request: Scope | None) -> Principal | None:
        """Every key becomes a principal here, whatever the protocol, so this is where keys are confined."""
        if self.local_key and hmac.compare_digest(key_hash, keys.hash_of(self.local_key[0])):
            return self.local_key[1]
        if who := await keys.holder(self.database, key_hash):
            require_access(who, request)
        return who

    async def authenticate(self, key: str, request: Scope | None = None) -> Principal:
        if who := await self.key_holder(keys.hash_of(key), request):
            return who
        raise Unauthenticated("This key is unknown or revoked. `twogear keys create` makes a new one.")

    async def agent(self, named: str | None) -> str:
        name = named or self.default_agent
        if name and name in (self.default_agent, *self._agents):
            return name
        async with self.database.transaction(NO_TENANT) as connection:
            self._agents = await agents.names(connection)
        if not self._agents:
            raise NotFound("No worker has registered an agent yet. Start `twogear worker --agent PATH`.")
        if name is None and len(self._agents) > 1:
            raise InvalidRequest(
                f"There are several agents. Name one with --agent: {', '.join(self._agents)}."
            )
        if name and name not in self._agents:
            raise NotFound(
                f"No worker has registered {name!r}. Start one, or use: {', '.join(self._agents)}."
            )
        return name or self._agents[0]

    async def definition(self, connection: Connection, agent: str) -> Definition:
        """As the agent's newest worker registered it."""
        version = await connection.fetchval("SELECT version FROM agents WHERE name = $1", agent)
        if version is None:
            raise NotFound(f"No worker has registered {agent!r}. Start `twogear worker --agent PATH`.")
        return await self.versions.definition(connection, version)

    async def job(self, who: Principal, job_id: str) -> JobRef:
        async with self.transaction(who) as connection:
            return await jobs.find(connection, job_id)

    async def view(self, ref: JobRef) -> dict[str, Any]:
        async with self.database.transaction(ref.tenant, "snapshot") as connection:
            return await jobs.view(connection, ref)

    @asynccontextmanager
    async def change(self, ref: JobRef, about: str) -> AsyncIterator[Edit]:
        async with self.journal.edit(ref, by_workflow=False) as edit:
            yield edit
        await self.wake(edit.job.state.agent, ref, about, ended=edit.job.state.ended)

    async def wake(self, agent: str, ref: JobRef, about: str, ended: bool = False) -> None:
        # The change is already stored, with a note that has the reconciler resend a lost signal.
        if self.temporal:
            with suppress(Unavailable):
                await temporal.wake(self.temporal, agent, ref, about, ended=ended)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Shared = Annotated[Service, Depends(_service)]


async def _caller(
    request: Request,
    service: Shared,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Principal:
    if bearer is None:
        raise Unauthenticated("No key was sent. Set TWOGEAR_API_KEY, or send `Authorization: Bearer KEY`.")
    who = await service.authenticate(bearer.credentials, request.scope)
    service.rate_limiter.admit(who)
    return who


Caller = Annotated[Principal, Depends(_caller)]


def reply(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


async def large_reply(value: Any, status: int = 200) -> Response:
    """For what may hold a tool's whole result, which would keep the loop from other callers."""
    return await asyncio.to_thread(reply, value, status)


def storable_name(text: str) -> str:
    """For names that Postgres keeps as text, and that appear in paths and on terminals."""
    if re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff/]", text) or text.strip(". ") == "":
        raise ValueError(
            "it needs a character other than dots and spaces, and may hold no '/' or control character"
        )
    return text
