"""Connections, and transactions that row-level security confines to one tenant."""

import re
import secrets
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import asyncpg

from twogear.engine.canonical import dumps, loads
from twogear.engine.errors import ConfigError, InvalidRequest, Unavailable
from twogear.engine.spec.fields import NAME_PATTERN
from twogear.store.address import Address, parse
from twogear.store.shares import Shares

if TYPE_CHECKING:
    _Driver = asyncpg.Connection[asyncpg.Record]
    Connection: TypeAlias = _Driver | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]
else:
    _Driver = Connection = asyncpg.Connection

NO_TENANT = ""
APP_ROLE = "twogear_app"
_POOL_WAIT_SECONDS = 30
# After a failover the old server's sockets may stay open and say nothing. Only a time limit notices that.
ANSWER_SECONDS = 20.0
_LONG_READ_SECONDS = 120.0
_AS_THE_APP = f"SET {{0}} ROLE {APP_ROLE}; SET {{0}} search_path = twogear"

Mode = Literal["plain", "snapshot", "under_controls", "changing_controls"]
# A process that is frozen or cut off must lose its locks, before those who wait for them give up.
_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout ="
# Jobs act under a shared lock, and switches, policies and pins change under the exclusive one.
# So once such a change has committed, no transaction that read the old value is still open.
_BEGIN: dict[Mode, str] = {
    "plain": f"{_WRITE} '60s'",
    "snapshot": "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "under_controls": f"{_WRITE} '15s'; SELECT pg_advisory_xact_lock_shared(847201, 1)",
    "changing_controls": f"{_WRITE} '15s'; SELECT pg_advisory_xact_lock(847201, 1)",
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


class _Session(_Driver):
    def allow(self, seconds: float) -> None:
        """Set the time limit of each statement. asyncpg has no public way to change it."""
        self._config: Any = self._config._replace(command_timeout=seconds)

    def _get_unique_id(self, prefix: str) -> str:
        # asyncpg counts from 1 in each process, and behind a pooler processes share a server's names.
        return f"twogear_{prefix}_{secrets.token_hex(8)}"


def _unreachable(address: Address, error: BaseException) -> Unavailable:
    remedy = "Check that it is running, and that TWOGEAR_DATABASE_URL is right."
    if isinstance(error, ssl.SSLCertVerificationError):
        remedy = "Add sslrootcert=FILE to TWOGEAR_DATABASE_URL, with the certificate of its authority."
        if address.verifies_for_channel_binding:
            remedy += " Twogear meets channel_binding=require by verifying the server's certificate."
    return Unavailable(
        f"Postgres at {address.place} cannot be used: {str(error) or 'no answer in time'}. {remedy}"
    )


async def _open(address: Address, *, keep_statements: bool) -> _Session:
    """To the first of the hosts that will do."""
    for url in address.urls:
        try:
            return await asyncpg.connect(
                url,
                timeout=address.connect_seconds,
                statement_cache_size=100 if keep_statements else 0,
                connection_class=_Session,
            )
        except asyncpg.ClientConfigurationError as error:
            raise ConfigError(f"TWOGEAR_DATABASE_URL is wrong: {error.args[0]}. Correct it.") from None
        except (*_OUTAGES, asyncpg.PostgresError, ValueError) as error:
            failure = _unreachable(address, error)
    raise failure


async def connect(url: str) -> _Driver:
    """For a few statements. Behind a pooler they are safe only inside a transaction."""
    return await _open(parse(url), keep_statements=False)


async def _keep_as_is(connection: Connection) -> None:
    """A transaction's settings end with it, so the pool's reset would be a wasted round trip."""


class Database:
    def __init__(self, url: str) -> None:
        self._address = parse(url)
        self._is_pooled = False
        self._shares = Shares(shared=10, guaranteed=2)

    async def __aenter__(self) -> Self:
        self._pool = await asyncpg.create_pool(
            min_size=0, max_size=16, connect=self._connect, reset=_keep_as_is
        )
        return self

    async def __aexit__(self, *_: Any) -> None:
        self._pool.terminate()

    async def _connect(self, *_: Any, **__: Any) -> _Driver:
        """A pooler hands each transaction to another server process, which lacks our prepared statements."""
        keep_statements = not self._is_pooled
        session = await _open(self._address, keep_statements=keep_statements)
        try:
            session.allow(ANSWER_SECONDS)
            # A pooler makes up the process id that it tells its clients.
            is_direct = f"SELECT WHERE pg_backend_pid() = {session.get_server_pid()}"
            if not keep_statements or await session.execute(is_direct) == "SELECT 1":
                await session.set_type_codec("jsonb", encoder=dumps, decoder=loads, schema="pg_catalog")
                if keep_statements:
                    await session.execute(_AS_THE_APP.format("SESSION"))
                return session
        except BaseException:
            session.terminate()
            raise
        session.terminate()
        self._is_pooled = True
        return await self._connect()

    @asynccontextmanager
    async def transaction(self, tenant: str, mode: Mode = "plain") -> AsyncIterator[Connection]:
        # The name goes into the statement below, which saves a round trip, so it must be a plain one.
        if tenant != NO_TENANT and not re.fullmatch(NAME_PATTERN, tenant):
            raise InvalidRequest(f"{tenant!r} is no tenant's name. Use letters, digits, '_', '.' and '-'.")
        with self._explained():
            async with self._connection(tenant) as connection:
                await connection.execute(
                    f"{_BEGIN[mode]}; {_AS_THE_APP.format('LOCAL')}; SET LOCAL twogear.tenant = '{tenant}'"
                )
                if mode == "snapshot":
                    _allow(connection, _LONG_READ_SECONDS)
                yield connection
                await self.commit(connection)

    async def read(self, query: str, *values: Any) -> list[asyncpg.Record]:
        """One query of no tenant's. It takes one round trip, unless a pooler makes it need a transaction."""
        with self._explained():
            async with self._connection(NO_TENANT) as connection:
                if not self._is_pooled:
                    return await connection.fetch(query, *values)
        async with self.transaction(NO_TENANT) as connection:
            return await connection.fetch(query, *values)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _OUTAGES as error:
            if isinstance(error, asyncpg.exceptions._base.DataError):
                raise  # A value that a query cannot take is a fault of ours, not an outage.
            raise _unreachable(self._address, error) from None

    @asynccontextmanager
    async def _connection(self, tenant: str) -> AsyncIterator[Connection]:
        """One of the pool's, which goes back with no transaction open."""
        async with (
            self._shares.slot(tenant, timeout=_POOL_WAIT_SECONDS),
            self._pool.acquire(timeout=_POOL_WAIT_SECONDS) as connection,
        ):
            _allow(connection, ANSWER_SECONDS)
            try:
                yield connection
            except (TimeoutError, asyncpg.ReadOnlySQLTransactionError):
                # The server is silent, or no longer the primary. The other connections lead to it too.
                await self._pool.expire_connections()
                connection.terminate()
                raise
            except Exception:
                await _roll_back(connection)
                raise
            except BaseException:
                connection.terminate()  # Cancelled: closing rolls back without waiting on the server.
                raise

    async def commit(self, connection: Connection) -> None:
        await connection.execute("COMMIT")


def _allow(connection: Any, seconds: float) -> None:
    """The pool's proxy passes the call on to its `_Session`."""
    connection.allow(seconds)


async def _roll_back(connection: Connection) -> None:
    try:
        await connection.execute("ROLLBACK")
    except BaseException:
        connection.terminate()
        raise
