"""API keys, of which only hashes are stored, and the private keys on disk that sign exports."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from twogear.engine.audit import register
from twogear.engine.audit.chain import Signer, new_private_key
from twogear.engine.errors import ConfigError, Conflict, NotFound
from twogear.engine.policy.roles import EVERY_ROLE, OPERATOR, Only, Principal
from twogear.store import links
from twogear.store.database import Connection, Database


def new_key() -> str:
    return f"tg_{secrets.token_urlsafe(32)}"


def hash_of(key: str) -> bytes:
    # A key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode()).digest()


async def holder(database: Database, key_hash: bytes) -> Principal | None:
    for row in await database.read("SELECT tenant, name, roles, confined_to FROM live_key($1)", key_hash):
        return Principal(row["tenant"], row["name"], frozenset(row["roles"]), only=row["confined_to"])
    return None


def _require_operator_for(who: Principal, roles: list[str]) -> None:
    if {OPERATOR, EVERY_ROLE} & set(roles):
        who.require(OPERATOR, "manage an operator's key")


async def create(
    database: Database,
    who: Principal,
    tenant: str,
    name: str,
    roles: list[str],
    scope: str | None,
    *,
    only: Only | None = None,
) -> str:
    _require_operator_for(who, roles)
    key = new_key()
    async with database.transaction(tenant, "changing_controls" if scope else "plain") as connection:
        await connection.execute("INSERT INTO tenants (id) VALUES ($1) ON CONFLICT DO NOTHING", tenant)
        insert = """INSERT INTO keys (hash, tenant, name, roles, confined_to) VALUES ($1, $2, $3, $4, $5)
                    ON CONFLICT DO NOTHING RETURNING true"""
        if not await connection.fetchval(insert, hash_of(key), tenant, name, roles, only):
            raise Conflict(
                f"The tenant {tenant!r} has a key named {name!r}. Revoke it, or choose another name."
            )
        if scope:
            await connection.execute("UPDATE tenants SET scope = $1", scope)
            await links.enter(connection, register.ScopeSet(scope=scope, by=who.name, by_tenant=who.tenant))
        created = register.KeyCreated(
            tenant=tenant, name=name, roles=roles, only=only, by=who.name, by_tenant=who.tenant
        )
        # Also in its maker's register, which then shows that the tenant exists.
        for keeper in sorted({tenant, who.tenant}):
            await links.act_as(connection, keeper)
            await links.enter(connection, created)
    return key


async def revoke(connection: Connection, who: Principal, name: str) -> None:
    roles = await connection.fetchval(
        "UPDATE keys SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL RETURNING roles", name
    )
    if roles is None:
        raise NotFound(f"This tenant has no live key named {name!r}. `twogear keys list` shows its keys.")
    _require_operator_for(who, roles)
    await links.enter(connection, register.KeyRevoked(name=name, by=who.name, by_tenant=who.tenant))


async def listing(connection: Connection) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        "SELECT tenant, name, roles, confined_to AS only, created_at, revoked_at FROM keys ORDER BY created_at"
    )
    return [dict(row) for row in rows]


async def tenants(connection: Connection) -> list[str]:
    return [row[0] for row in await connection.fetch("SELECT tenant_ids()")]


_REMEDY = "Name an unencrypted Ed25519 key in PEM form: `openssl genpkey -algorithm ed25519` makes one."


def load_signer(path: Path, *, create: bool = False) -> Signer:
    try:
        if create and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # A link appears whole or not at all, and of two processes only the first makes it.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(new_private_key())
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return Signer(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"The signing key {path} cannot be used: {error.strerror}. {_REMEDY}") from None
    except ValueError:
        raise ConfigError(f"{path} is not a signing key. {_REMEDY}") from None
