"""A whole database as one small file, with no need for pg_dump."""

import asyncio
import hashlib
import io
import json
import zipfile
from unittest.mock import patch

import asyncpg

from twogear.settings import read_settings
from twogear.store import migrate
from twogear.store.learning import models
from twogear.system1.encoder.model import load_encoder

# The migrations fill the first. The second holds the default encoder, which is too large to keep here.
_LEFT_OUT = ("migrations", "encoders")


def migration_digests():
    return {name: hashlib.sha256(sql.encode()).hexdigest() for name, sql in migrate._scripts().values()}


def _connected(url, use):
    async def run():
        connection = await asyncpg.connect(url, server_settings={"search_path": "twogear"})
        try:
            async with connection.transaction(isolation="repeatable_read"):
                await use(connection)
        finally:
            await connection.close()

    asyncio.run(run())


def save(url, path):
    async def dump(connection):
        tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'twogear'")
        counters = await connection.fetch("SELECT sequencename, last_value FROM pg_sequences")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            facts = {"migrations": migration_digests(), "sequences": {n: v for n, v in counters if v}}
            archive.writestr("facts.json", json.dumps(facts))
            for table in sorted({row[0] for row in tables}.difference(_LEFT_OUT)):
                await connection.copy_from_table(table, output=(rows := io.BytesIO()))
                archive.writestr(f"{table}.tsv", rows.getvalue())

    _connected(url, dump)


def restore(path, url):
    """At the schema version that it was saved at. Returns the digests of those migrations."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    facts = json.loads(files.pop("facts.json"))
    scripts = {number: each for number, each in migrate._scripts().items() if each[0] in facts["migrations"]}
    _connected(url, lambda connection: connection.execute("DROP SCHEMA IF EXISTS twogear CASCADE"))
    with patch.object(migrate, "_scripts", lambda: scripts):
        asyncio.run(migrate.migrate(url))
    encoder = load_encoder(None, read_settings().cache)

    async def load(connection):
        await connection.execute("SET session_replication_role = replica; SET twogear.tenant = ''")
        for name, rows in files.items():
            await connection.execute(f"DELETE FROM {name.removesuffix('.tsv')}")
            await connection.copy_to_table(name.removesuffix(".tsv"), source=io.BytesIO(rows))
        # This stands for an upgrade in place, and a restore would start halted.
        if "installation.tsv" in files:
            await connection.execute("UPDATE installation SET identity = NULL")
        for name, value in facts["sequences"].items():
            await connection.execute("SELECT setval($1::text, $2)", name, value)
        await models.save_encoder(
            connection, encoder.digest, encoder.graph.read_bytes(), encoder.tokenizer.read_bytes()
        )

    _connected(url, load)
    return facts["migrations"]
