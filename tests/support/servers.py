"""The tests' Postgres and Temporal: the real servers, set up for data that nobody needs afterwards."""

import asyncio
import hashlib
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch
from urllib.parse import urlsplit

import asyncpg

from twogear.launch.embedded import Services, postgres, temporal
from twogear.settings import Settings
from twogear.store import migrate


@contextmanager
def throwaway_services(home):
    """They never wait for the disk. Tests of durability start servers of their own."""
    prepare = temporal.Temporal.prepare

    def without_sync(self, ports):
        return [word.replace("synchronous=FULL", "synchronous=OFF") for word in prepare(self, ports)]

    relaxed = dict.fromkeys(("fsync", "synchronous_commit", "full_page_writes", "jit"), "off")
    services = Services(Settings(home=home))
    with patch.dict(postgres._SETTINGS, relaxed), patch.object(temporal.Temporal, "prepare", without_sync):
        services.start()
    try:
        yield services
    finally:
        services.stop()


def url_of(url, database):
    return urlsplit(url)._replace(path=f"/{database}").geturl()


@cache
def migrated_template(url):
    """A database to copy. It is named for its migrations, so that several checkouts can share a server."""
    name = "template_" + hashlib.sha256(repr(sorted(migrate._scripts().items())).encode()).hexdigest()[:16]

    async def build():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute("SELECT pg_advisory_lock(hashtext($1))", name)
            if not await connection.fetchval("SELECT true FROM pg_database WHERE datname = $1", name):
                await connection.execute(f"DROP DATABASE IF EXISTS {name}_new")
                await connection.execute(f"CREATE DATABASE {name}_new")
                await migrate.migrate(url_of(url, f"{name}_new"))
                await connection.execute(f"ALTER DATABASE {name}_new RENAME TO {name}")
        finally:
            await connection.close()

    asyncio.run(build())
    return name
