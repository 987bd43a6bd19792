"""A page costs the same wherever it is. Row-level security keeps some expressions out of an index's bounds."""

import asyncio

from benchmarks.copies import grow
from tests.support.world import refund
from twogear.store import conversations, inbox, jobs
from twogear.store.database import Database
from twogear.store.learning import alerts

ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"


def test_a_page_far_from_the_start_does_not_read_the_rows_before_it(world):
    world.start(refund()).run("Refund order A-1")
    world.stop()
    url = world.settings.database_url
    assert asyncio.run(grow(url, 15_000))["jobs"] > 1500
    world.sql("UPDATE jobs SET conversation = uid")
    world.sql(
        """INSERT INTO drift_watches (tenant, agent, last_job)
           SELECT tenant, agent, max(number) FROM jobs GROUP BY 1, 2
           ON CONFLICT (tenant, agent) DO UPDATE SET last_job = excluded.last_job"""
    )
    world.sql("ANALYZE")
    ((tenant, agent, job, uid),) = world.sql(
        "SELECT tenant, agent, id, uid::text FROM jobs ORDER BY number OFFSET 100 LIMIT 1"
    )
    ((item,),) = world.sql("SELECT id FROM inbox ORDER BY number DESC OFFSET 100 LIMIT 1")

    async def rows_read():
        async with Database(url) as database, database.transaction(tenant) as connection:
            read = {}
            for name, page in {
                "jobs": jobs.newest(connection, status=None, before=job, limit=2),
                "conversations": conversations.newest(connection, agent=None, before=uid, limit=2),
                "inbox": inbox.pending(connection, after=item, limit=2),
                "drift": alerts.claim_check(connection, agent, after_seconds=0, after_jobs=2),
            }.items():
                before = await connection.fetchval(ROWS_READ)
                assert len(await page or []) == (0 if name == "drift" else 2)
                read[name] = await connection.fetchval(ROWS_READ) - before
            return read

    read = asyncio.run(rows_read())
    assert all(0 < rows < 100 for rows in read.values()), read
