"""Noticing that the database has gone back in time, and keeping jobs from repeating what it has forgotten."""

from datetime import datetime

from twogear.engine.job.commands import JobRef
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.faults import log
from twogear.store import links, switches
from twogear.store.database import NO_TENANT, Connection, Database

# A dump that is loaded anywhere changes one of these. A failover to a standby changes none.
_IDENTITY = """
    SELECT concat_ws('/', {cluster}, oid, 'audit'::regclass::oid) FROM pg_database WHERE datname = current_database()
"""


async def _identity(connection: Connection) -> str:
    may_ask = await connection.fetchval("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')")
    cluster = "(SELECT system_identifier FROM pg_control_system())" if may_ask else "NULL"
    identity: str = await connection.fetchval(_IDENTITY.format(cluster=cluster))
    return identity


async def _notice(connection: Connection, evidence: str) -> None:
    """The caller is changing the controls, so no claim is under way, and none follows without seeing this."""
    await connection.execute(
        "UPDATE installation SET identity = $1, restore_noticed_at = clock_timestamp()",
        await _identity(connection),
    )
    open_jobs = await connection.fetchval("SELECT mark_open_jobs_restored()")
    await links.act_as(connection, NO_TENANT)
    await switches.halt_after_restore(connection)
    log.warning(
        "The database seems to have been restored from a backup: %s. Everything is halted. Halts, policies, "
        "revoked keys and erasures since the backup are lost: repeat them, then run `twogear resume`. "
        "A person will be asked before the next write of each of the %d open jobs.",
        *(evidence, open_jobs),
    )


async def check_identity(database: Database) -> None:
    """Every process does this as it starts."""
    async with database.transaction(NO_TENANT) as connection:
        identity = await _identity(connection)
        await connection.execute("UPDATE installation SET identity = $1 WHERE identity IS NULL", identity)
        if await connection.fetchval("SELECT identity FROM installation") == identity:
            return
    async with database.transaction(DEFAULT_TENANT, "changing_controls") as connection:
        if await connection.fetchval("SELECT identity FROM installation") != identity:
            await _notice(connection, "it is not the database that Twogear last ran on")


async def declare(database: Database) -> None:
    """For a restore that leaves no trace, as when Temporal was restored to the same moment."""
    async with database.transaction(DEFAULT_TENANT, "changing_controls") as connection:
        await _notice(connection, "an operator says so")


async def workflow_is_ahead(database: Database, ref: JobRef) -> None:
    """A workflow has seen records that its job's chain lacks."""
    async with database.transaction(ref.tenant, "changing_controls") as connection:
        # A job that is flagged, or has just put that on record, is covered by an earlier notice.
        covered = await connection.fetchval(
            """SELECT restored OR ended_at IS NOT NULL OR EXISTS (
                   SELECT FROM audit, installation
                   WHERE (chain, seq) = (uid, records - 1) AND created_at < restore_noticed_at
                       AND at > greatest(restore_noticed_at, now() - interval '10 minutes'))
               FROM jobs WHERE uid = $1""",
            ref.uid,
        )
        if covered is False:
            await _notice(connection, f"Temporal has seen more of the job {ref.uid} than it holds")


async def compare(
    database: Database, agent: str, ref: JobRef, started_at: datetime, ended_at: datetime | None
) -> None:
    """Hold one of Temporal's workflows against its job, which is stored before it starts and before it ends."""
    # A workflow from before this database knew the agent belongs to some earlier database.
    since_last_notice = """SELECT $2 > greatest(created_at, restore_noticed_at) FROM agents, installation
                           WHERE name = $1"""
    async with database.transaction(ref.tenant) as connection:
        never_ended = await connection.fetchval(
            """SELECT ended_at IS NULL AND NOT EXISTS (SELECT FROM audit WHERE chain = uid AND kind = 'ended')
               FROM jobs WHERE uid = $1""",
            ref.uid,
        )
    if never_ended is None:
        evidence, at = f"Temporal has a job, {ref.uid}, that it lacks", started_at
    elif never_ended and ended_at:
        evidence, at = f"Temporal has seen the end of its open job {ref.uid}", ended_at
    else:
        return
    async with database.transaction(DEFAULT_TENANT, "changing_controls") as connection:
        if await connection.fetchval(since_last_notice, agent, at):
            await _notice(connection, evidence)
