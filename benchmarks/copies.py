"""Grows a database by copying its jobs in SQL. The copies list like real jobs, but their chains do not verify."""

import asyncpg

_NEW_UID = "md5(round || '/' || {0})::uuid"
# For each table, the column that names the job, and the other columns that must differ in a copy.
_TABLES = {
    "jobs": ("uid", {"id": "source.id || '-' || round", "wake_at": "NULL"}),
    "audit": ("chain", {}),
    "content": ("chain", {}),
    "inbox": ("job", {"id": "source.id || '-' || round"}),
    "effects": ("job", {}),
}


async def grow(database_url: str, audit_rows: int) -> dict[str, int]:
    """Copies every job until there are at least so many audit rows. Returns the size of each table."""
    connection = await asyncpg.connect(database_url, server_settings={"search_path": "twogear"})
    try:
        await connection.execute(
            "CREATE TEMP TABLE originals AS SELECT uid AS original, number AS place FROM jobs"
        )
        present = await connection.fetchval("SELECT count(*) FROM audit")
        in_a_round = await connection.fetchval(
            "SELECT count(*) FROM audit JOIN originals ON chain = original"
        )
        rounds = -((present - audit_rows) // in_a_round)
        for table, (key, changed) in _TABLES.items():
            columns = await connection.fetchval(
                """SELECT array_agg(column_name::text) FROM information_schema.columns
                   WHERE (table_schema, table_name, is_identity, is_generated) = ('twogear', $1, 'NO', 'NEVER')""",
                table,
            )
            values = {name: f'source."{name}"' for name in columns} | changed
            values[key] = _NEW_UID.format(f"source.{key}")
            await connection.execute(
                f"""INSERT INTO {table} ({", ".join(f'"{name}"' for name in values)})
                    SELECT {", ".join(values.values())}
                    FROM generate_series(1, $1) round, originals JOIN {table} source ON source.{key} = original
                    ORDER BY round, place""",
                rounds,
            )
        await connection.execute("VACUUM ANALYZE")  # As autovacuum would have, had the rows come slowly.
        return {table: await connection.fetchval(f"SELECT count(*) FROM {table}") for table in _TABLES}
    finally:
        await connection.close()
