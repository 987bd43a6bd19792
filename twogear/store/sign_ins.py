"""Sign-ins to the console. A token is its tenant's name and a secret, and stands for a key."""

import re
import secrets
from dataclasses import dataclass
from datetime import timedelta

from twogear.engine.canonical import version_of
from twogear.engine.policy.roles import DEFAULT_TENANT, Principal
from twogear.engine.spec.fields import NAME_PATTERN
from twogear.store import links
from twogear.store.database import NO_TENANT, Database
from twogear.store.keys import hash_of

LIFETIME = timedelta(hours=12)
LINK_LIFETIME = timedelta(hours=1)


@dataclass(frozen=True)
class SignIn:
    key_hash: bytes
    holder: Principal | None
    """None if the database has no such live key."""


def _tenant_of(token: str) -> str:
    """A malformed token is looked up where there are no rows."""
    tenant = token.rpartition(".")[0]
    return tenant if re.fullmatch(NAME_PATTERN, tenant) else NO_TENANT


async def begin(database: Database, tenant: str, key_hash: bytes, *, is_link: bool = False) -> str:
    token = f"{tenant}.{secrets.token_urlsafe(32)}"
    async with database.transaction(tenant) as connection:
        await connection.execute("DELETE FROM sign_ins WHERE expires_at <= now()")
        await connection.execute(
            "INSERT INTO sign_ins VALUES ($1, $2, $3, $4, now() + $5)",
            *(hash_of(token), tenant, key_hash, is_link, LINK_LIFETIME if is_link else LIFETIME),
        )
    return token


async def find(database: Database, token: str) -> SignIn | None:
    async with database.transaction(tenant := _tenant_of(token)) as connection:
        row = await connection.fetchrow(
            """SELECT key_hash, name, roles
               FROM sign_ins LEFT JOIN keys ON keys.hash = key_hash AND revoked_at IS NULL
               WHERE sign_ins.hash = $1 AND NOT is_link AND expires_at > now()""",
            hash_of(token),
        )
    if row is None:
        return None
    holder = Principal(tenant, row["name"], frozenset(row["roles"])) if row["name"] else None
    return SignIn(row["key_hash"], holder)


async def redeem(database: Database, link: str) -> str | None:
    """Trade a link's token for a sign-in's. Of several tries, one succeeds."""
    async with database.transaction(tenant := _tenant_of(link)) as connection:
        key_hash = await connection.fetchval(
            "DELETE FROM sign_ins WHERE hash = $1 AND is_link AND expires_at > now() RETURNING key_hash",
            hash_of(link),
        )
    return None if key_hash is None else await begin(database, tenant, key_hash)


async def end(database: Database, token: str) -> None:
    async with database.transaction(_tenant_of(token)) as connection:
        await connection.execute("DELETE FROM sign_ins WHERE hash = $1", hash_of(token))


async def installation(database: Database) -> str:
    """A name that every process on this database agrees on, and that other databases do not share."""
    async with database.transaction(DEFAULT_TENANT) as connection:
        return version_of(await links.chain(connection))[:8]
