"""Connections, and transactions that row-level security confines to one tenant."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

import asyncpg

from twogear.engine.errors import ConfigError, InvalidRequest, Unavailable
from twogear.engine.spec.fields import NAME_PATTERN

if TYPE_CHECKING:
    Connection: TypeAlias = (
        asyncpg.Connection[asyncpg.Record] | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
    )
else:
    Connection = asyncpg.Connection

NO_TENANT = ""
APP_ROLE = "twogear_app"
_CONNECT_SECONDS = 5
_POOL_WAIT_SECONDS = 30

Mode = Literal["plain", "snapshot", "under_controls", "changing_controls"]
# Jobs act under a shared lock, and switches, policies and pins change under the exclusive one.
# So once such a change has committed, no transaction that read the old value is still open.
_BEGIN: dict[Mode, str] = {
    "plain": "BEGIN ISOLATION LEVEL READ COMMITTED",
    "snapshot": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "under_controls": "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '30s';"
    " SELECT pg_advisory_xact_lock_shared(847201, 1)",
    "changing_controls": "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(847201, 1)",
}

_OUTAGES = (
    OSError,
    TimeoutError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.TransactionRollbackError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.ObjectNotInPrerequisiteStateError,  # The database accepts no connections.
)


def unreachable(url: str, error: BaseException) -> Unavailable:
    place = urlsplit(url).netloc.rpartition("@")[2] or "its socket"
    return Unavailable(
        f"Postgres at {place} cannot be used: {str(error) or 'no answer in time'}. "
        "Check that it is running, and that TWOGEAR_DATABASE_URL is right."
    )


async def connect(url: str) -> "asyncpg.Connection[asyncpg.Record]":
    try:
        return await asyncpg.connect(url, timeout=_CONNECT_SECONDS)
    except ValueError:
        raise ConfigError(
            "TWOGEAR_DATABASE_URL is not a Postgres address. Write it as postgresql://user:password@host:port/database."
        ) from None
    except (*_OUTAGES, asyncpg.PostgresError) as error:
        raise unreachable(url, error) from None


async def _prepare(connection: Connection) -> None:
    await connection.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")


async def _keep_as_is(connection: Connection) -> None:
    """Every setting is local to its transaction, so the pool's reset would be a wasted round trip."""


class Database:
    def __init__(self, url: str) -> None:
        self._url = url

    async def __aenter__(self) -> Self:
        self._pool = await asyncpg.create_pool(
            self._url,
            min_size=0,
            max_size=10,
            timeout=_CONNECT_SECONDS,
            command_timeout=120,
            init=_prepare,
            reset=_keep_as_is,
        )
        return self

    async def __aexit__(self, *_: Any) -> None:
        self._pool.terminate()

    @asynccontextmanager
    async def transaction(self, tenant: str, mode: Mode = "plain") -> AsyncIterator[Connection]:
        # The name goes into the statement below, which saves a round trip, so it must be a plain one.
        if tenant != NO_TENANT and not re.fullmatch(NAME_PATTERN, tenant):
            raise InvalidRequest(f"{tenant!r} is no tenant's name. Use letters, digits, '_', '.' and '-'.")
        try:
            async with self._pool.acquire(timeout=_POOL_WAIT_SECONDS) as connection:
                try:
                    await connection.execute(
                        f"{_BEGIN[mode]}; SET LOCAL ROLE {APP_ROLE}; SET LOCAL search_path = twogear;"
                        f" SET LOCAL twogear.tenant = '{tenant}'"
                    )
                    yield connection
                except Exception:
                    await connection.execute("ROLLBACK")
                    raise
                except BaseException:
                    connection.terminate()  # Cancelled: closing rolls back without waiting on the server.
                    raise
                await self.commit(connection)
        except _OUTAGES as error:
            if isinstance(error, asyncpg.exceptions._base.DataError):
                raise  # A value that a query cannot take is a fault of ours, not an outage.
            raise unreachable(self._url, error) from None

    async def commit(self, connection: Connection) -> None:
        await connection.execute("COMMIT")
