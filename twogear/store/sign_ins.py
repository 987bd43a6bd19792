"""Sign-ins to the console. A token is its tenant's name and a secret, and stands for a key or a person."""

import re
import secrets
from dataclasses import dataclass
from datetime import timedelta

from twogear.engine.audit import register
from twogear.engine.canonical import version_of
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.fields import DEFAULT_TENANT, NAME_PATTERN
from twogear.store import links
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.keys import hash_of

LIFETIME = timedelta(hours=12)
LINK_LIFETIME = timedelta(hours=1)
PERSON_PREFIX = "sso/"
"""No key's name may hold a '/'."""


@dataclass(frozen=True)
class Person:
    """What the company's provider says of someone."""

    issuer: str
    subject: str
    handle: str
    roles: frozenset[str]


@dataclass(frozen=True)
class SignIn:
    key_hash: bytes
    person: Principal | None
    """None if it stands for a key."""
    is_due: bool
    """Whether it is time to ask the provider about this person again."""


def tenant_of(token: str) -> str:
    """A malformed token is looked up where there are no rows."""
    tenant = token.rpartition(".")[0]
    return tenant if re.fullmatch(NAME_PATTERN, tenant) else NO_TENANT


async def begin(connection: Connection, tenant: str, key_hash: bytes = b"", *, is_link: bool = False) -> str:
    token = f"{tenant}.{secrets.token_urlsafe(32)}"
    await connection.execute("DELETE FROM sign_ins WHERE expires_at <= now()")
    await connection.execute(
        "INSERT INTO sign_ins VALUES ($1, $2, $3, $4, now() + $5)",
        *(hash_of(token), tenant, key_hash, is_link, LINK_LIFETIME if is_link else LIFETIME),
    )
    return token


async def _name(connection: Connection, tenant: str, person: Person) -> str:
    """Enrols a newcomer. The register notes whom the name stands for, and each change of roles."""
    identity, roles = (tenant, person.issuer, person.subject), sorted(person.roles)
    plain = PERSON_PREFIX + person.handle
    known = "SELECT name, roles FROM people WHERE (tenant, issuer, subject) = ($1, $2, $3)"
    if (row := await connection.fetchrow(known, *identity)) and row["roles"] == roles:
        return str(row["name"])
    # An address may pass to someone else, who then needs another name.
    for wanted in (plain, f"{plain}#{version_of(identity)[:8]}"):
        enrol = "INSERT INTO people VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING"
        await connection.execute(enrol, *identity, wanted, roles)
    name: str = await connection.fetchval(
        "UPDATE people SET roles = $4 WHERE (tenant, issuer, subject) = ($1, $2, $3) RETURNING name",
        *(*identity, roles),
    )
    await links.enter(
        connection, register.SignedIn(name=name, issuer=person.issuer, subject=person.subject, roles=roles)
    )
    return name


async def vouch(
    connection: Connection, token: str, person: Person, tokens: bytes, good_for: timedelta
) -> Principal:
    """Keep what the provider has just said about the person who holds this token."""
    name = await _name(connection, tenant_of(token), person)
    await connection.execute(
        "UPDATE sign_ins SET person = $2, tokens = $3, check_at = now() + $4 WHERE hash = $1",
        *(hash_of(token), name, tokens, good_for),
    )
    return Principal(tenant_of(token), name, person.roles)


async def lock_tokens(connection: Connection, token: str) -> bytes | None:
    """A refresh token may work only once, so one request at a time gets it."""
    query = "SELECT tokens FROM sign_ins WHERE hash = $1 FOR UPDATE"
    tokens: bytes | None = await connection.fetchval(query, hash_of(token))
    return tokens


async def find(database: Database, token: str) -> SignIn | None:
    async with database.transaction(tenant := tenant_of(token)) as connection:
        row = await connection.fetchrow(
            """SELECT key_hash, name, roles, check_at <= now() AS due FROM sign_ins LEFT JOIN people ON name = person
               WHERE hash = $1 AND NOT is_link AND expires_at > now()""",
            hash_of(token),
        )
    if row is None:
        return None
    person = Principal(tenant, row["name"], frozenset(row["roles"])) if row["name"] else None
    return SignIn(row["key_hash"], person, bool(row["due"]))


async def redeem(database: Database, link: str) -> str | None:
    """Trade a link's token for a sign-in's. Of several tries, one succeeds."""
    async with database.transaction(tenant := tenant_of(link)) as connection:
        key_hash = await connection.fetchval(
            "DELETE FROM sign_ins WHERE hash = $1 AND is_link AND expires_at > now() RETURNING key_hash",
            hash_of(link),
        )
        return None if key_hash is None else await begin(connection, tenant, key_hash)


async def end(database: Database, token: str) -> None:
    async with database.transaction(tenant_of(token)) as connection:
        await connection.execute("DELETE FROM sign_ins WHERE hash = $1", hash_of(token))


async def installation(database: Database) -> str:
    """A name that every process on this database agrees on, and that other databases do not share."""
    async with database.transaction(DEFAULT_TENANT) as connection:
        return version_of(await links.chain(connection))[:8]
