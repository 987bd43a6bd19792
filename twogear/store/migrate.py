"""Versioned migrations. A released file is never changed."""

from importlib.resources import files

import asyncpg

from twogear.engine.errors import ConfigError
from twogear.store.database import APP_ROLE, Connection, connect


def _scripts() -> dict[int, tuple[str, str]]:
    found = (entry for entry in (files(__package__) / "migrations").iterdir() if entry.name.endswith(".sql"))
    return {int(entry.name[:4]): (entry.name, entry.read_text(encoding="utf-8")) for entry in found}


async def _version(connection: Connection) -> int:
    if await connection.fetchval("SELECT to_regclass('twogear.migrations')") is None:
        return 0
    version: int = await connection.fetchval("SELECT coalesce(max(version), 0) FROM twogear.migrations")
    return version


async def _ensure_role(connection: Connection) -> None:
    # Roles belong to the cluster, so another database's migration may create it at the same moment.
    await connection.execute(f"""
        DO $$ BEGIN
            IF to_regrole('{APP_ROLE}') IS NULL THEN CREATE ROLE {APP_ROLE} NOLOGIN; END IF;
        EXCEPTION WHEN duplicate_object OR unique_violation THEN NULL;
        END $$;
        DO $$ BEGIN
            SET LOCAL ROLE {APP_ROLE};
            RESET ROLE;
        EXCEPTION WHEN insufficient_privilege THEN GRANT {APP_ROLE} TO CURRENT_USER;
        END $$""")


async def migrate(url: str) -> list[str]:
    """Apply what is missing, all of it or none, and name it."""
    connection = await connect(url)
    try:
        async with connection.transaction():
            await connection.execute("SELECT pg_advisory_xact_lock(847201, 2)")
            version = await _version(connection)
            missing = sorted((number, *script) for number, script in _scripts().items() if number > version)
            if missing:
                await _ensure_role(connection)
                await connection.execute("""
                    CREATE SCHEMA IF NOT EXISTS twogear;
                    SET LOCAL search_path = twogear;
                    CREATE TABLE IF NOT EXISTS migrations (
                        version integer PRIMARY KEY,
                        name text NOT NULL,
                        applied_at timestamptz NOT NULL DEFAULT now())""")
            for number, name, script in missing:
                await connection.execute(script)
                await connection.execute(
                    "INSERT INTO migrations (version, name) VALUES ($1, $2)", number, name
                )
            return [name for _, name, _ in missing]
    except asyncpg.InsufficientPrivilegeError as error:
        raise ConfigError(
            f"This Postgres user may not migrate: {error.args[0]}. Use the database's owner. If that user may not "
            f"create roles, have an administrator run: CREATE ROLE {APP_ROLE} NOLOGIN; GRANT {APP_ROLE} TO <owner>."
        ) from None
    finally:
        await connection.close()


async def require_migrated(url: str) -> None:
    """A newer schema is accepted: migrations only add, so that old workers can finish during a deploy."""
    connection = await connect(url)
    try:
        async with connection.transaction():
            if await connection.fetchval("SELECT to_regnamespace('twogear')"):
                await connection.execute(f"SET LOCAL ROLE {APP_ROLE}")
            version, needed = await _version(connection), max(_scripts())
    except asyncpg.InsufficientPrivilegeError:
        raise ConfigError(
            f"This Postgres user is not a member of {APP_ROLE}. Run: GRANT {APP_ROLE} TO <user>."
        ) from None
    finally:
        await connection.close()
    if version < needed:
        raise ConfigError(
            f"The database is at schema version {version}, not {needed}. Run `twogear migrate`."
        )
