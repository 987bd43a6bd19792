"""Grows a database by copying its jobs in SQL. The copies list like real jobs, but their chains do not verify."""

import asyncpg

_NEW_UID = "md5(round || '/' || {0})::uuid"
_EARLIER = {"at": "source.at - round * interval '1 minute'"}
# For each table, the column that names the job, and the other columns that must differ in a copy.
_TABLES = {
    "jobs": ("uid", {"id": "source.id || '-' || round", "wake_at": "NULL"}),
    "audit": ("chain", _EARLIER),
    "content": ("chain", {}),
    "inbox": ("job", {"id": "source.id || '-' || round"}),
    "effects": ("job", {}),
    "calls": ("job", _EARLIER),
    "approvers": ("job", _EARLIER),
    "job_figures": ("job", {}),
}


async def grow(
    database_url: str, audit_rows: int, waiting: int | None = None, *, spare: str = "^$"
) -> dict[str, int]:
    """Copies every job whose id does not match `spare`, until there are so many rows and waiting jobs.

    Returns the size of each table.
    """
    # A replica runs no trigger, so the indexes into the audit are copied like the rest, which is quicker.
    settings = {"search_path": "twogear", "session_replication_role": "replica"}
    connection = await asyncpg.connect(database_url, server_settings=settings)
    try:
        jobs = await connection.fetch(
            "SELECT uid, number, records, ended_at IS NULL AS open FROM jobs WHERE id !~ $1", spare
        )
        missing = audit_rows - await connection.fetchval("SELECT count(*) FROM audit")
        rounds = {
            job: max(waiting // sum(each["open"] for each in jobs) - 1, 0)
            for job in jobs
            if waiting and job["open"]
        }
        missing -= sum(job["records"] * times for job, times in rounds.items())
        rest = [job for job in jobs if job not in rounds]
        rounds |= dict.fromkeys(rest, -(-missing // sum(job["records"] for job in rest)))
        await connection.execute(
            """CREATE TEMP TABLE copies AS SELECT original, place, generate_series(1, rounds) AS round
               FROM unnest($1::uuid[], $2::bigint[], $3::int[]) originals (original, place, rounds)""",
            *zip(*((job["uid"], job["number"], times) for job, times in rounds.items()), strict=True),
        )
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
                    SELECT {", ".join(values.values())} FROM copies JOIN {table} source ON source.{key} = original
                    {"ORDER BY round, place" if table in ("jobs", "inbox") else ""}"""
            )
        await connection.execute(
            "DELETE FROM waiting_items; SELECT index_item(inbox) FROM inbox WHERE outcome IS NULL"
        )
        await connection.execute("VACUUM ANALYZE")  # As autovacuum would have, had the rows come slowly.
        tables = ("audit", "jobs", "calls", "waiting_items")
        return {table: await connection.fetchval(f"SELECT count(*) FROM {table}") for table in tables}
    finally:
        await connection.close()
