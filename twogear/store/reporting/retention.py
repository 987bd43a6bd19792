"""Erasing the content of jobs that ended long ago."""

from datetime import timedelta

from twogear.engine.job.commands import JobRef
from twogear.store import jobs, keys
from twogear.store.database import NO_TENANT, Database

CHECK_SECONDS = 60
_ERASER = "retention"
# A job's descendants and the later jobs of its conversation repeat what it said, and go with it. So it waits for them.
_DUE = """
    SELECT job::text FROM job_figures JOIN jobs due ON uid = job
    WHERE unerased_since < now() - $2::interval AND agent = $1 AND ended_at < now() - $2::interval
        AND NOT EXISTS (
            WITH RECURSIVE gone AS (
                SELECT uid, ended_at FROM jobs
                WHERE uid = due.uid OR (conversation = due.conversation AND number > due.number)
                UNION SELECT jobs.uid, jobs.ended_at FROM jobs JOIN gone ON jobs.parent = gone.uid)
            SELECT FROM gone WHERE coalesce(ended_at >= now() - $2::interval, true))
    ORDER BY unerased_since LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
"""


async def erase_old(database: Database, agent: str, seconds: float) -> None:
    """One job a transaction, since an erasure holds the tenant's register until it commits."""
    async with database.transaction(NO_TENANT) as connection:
        tenants = await keys.tenants(connection)
    for tenant in tenants:
        while True:
            async with database.transaction(tenant) as connection:
                if (uid := await connection.fetchval(_DUE, agent, timedelta(seconds=seconds))) is None:
                    break
                await connection.execute("UPDATE job_figures SET unerased_since = NULL WHERE job = $1", uid)
                await jobs.erase(connection, JobRef(tenant, uid), _ERASER)
