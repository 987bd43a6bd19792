"""Workspaces: one folder of files for each conversation, and uploads that wait to be attached. A file is a row."""

import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from twogear.engine.errors import NotFound, TooLarge
from twogear.engine.limits import File, confined, require_room
from twogear.store.database import Connection, Database


async def conversation_of(connection: Connection, job_id: str) -> tuple[str, str]:
    """A job's conversation or session, and its own uid. A job on its own is a conversation of one."""
    row = await connection.fetchrow(
        """SELECT coalesce(conversation, CASE WHEN session IS NOT NULL THEN family END, uid)::text, uid::text
           FROM jobs WHERE id = $1""",
        job_id,
    )
    if row is None:
        raise NotFound(f"There is no job {job_id!r}. `twogear jobs` lists them.")
    return row[0], row[1]


async def lock(connection: Connection, conversation: str) -> None:
    """Until the transaction ends, nobody else writes to this conversation's files, continues it or erases it."""
    await connection.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 847201))", conversation)


async def put(connection: Connection, conversation: str, job_uid: str, path: str, body: bytes) -> str:
    """Create or replace a file, and return its path as stored. It is erased with the job that last wrote it."""
    path = confined(path)
    await lock(connection, conversation)
    require_room(await listing(connection, conversation), {path: len(body)})
    await connection.execute(
        """INSERT INTO workspace_files (tenant, conversation, path, body, job)
           VALUES (current_setting('twogear.tenant'), $1, $2, $3, $4)
           ON CONFLICT (conversation, path) DO UPDATE SET body = $3, job = $4, written_at = now()""",
        *(conversation, path, body, job_uid),
    )
    return path


async def get(connection: Connection, conversation: str, path: str) -> bytes:
    body: bytes | None = await connection.fetchval(
        "SELECT body FROM workspace_files WHERE conversation = $1 AND path = $2", conversation, confined(path)
    )
    if body is None:
        raise NotFound(f"The workspace has no file {confined(path)!r}. List its files to see what it has.")
    return body


async def listing(connection: Connection, conversation: str) -> list[File]:
    rows = await connection.fetch(
        """SELECT path, octet_length(body), written_at FROM workspace_files
           WHERE conversation = $1 ORDER BY path COLLATE "C" """,
        conversation,
    )
    return [File(*row) for row in rows]


@dataclass(frozen=True)
class Workspaces:
    """The same for tools, which know a job by its tenant and id. Each call is a transaction."""

    database: Database

    async def put(self, tenant: str, job_id: str, path: str, body: bytes) -> str:
        async with self.database.transaction(tenant) as connection:
            return await put(connection, *await conversation_of(connection, job_id), path, body)

    async def get(self, tenant: str, job_id: str, path: str) -> bytes:
        async with self.database.transaction(tenant) as connection:
            return await get(connection, (await conversation_of(connection, job_id))[0], path)

    async def listing(self, tenant: str, job_id: str) -> list[File]:
        async with self.database.transaction(tenant) as connection:
            return await listing(connection, (await conversation_of(connection, job_id))[0])


KEPT_FOR = timedelta(hours=24)
MAX_TENANT_BYTES = 2**30


async def save(connection: Connection, tenant: str, filename: str, body: bytes) -> tuple[str, datetime]:
    await connection.execute("DELETE FROM uploads WHERE created_at < now() - $1::interval", KEPT_FOR)
    held = await connection.fetchval("SELECT coalesce(sum(octet_length(body)), 0) FROM uploads")
    if held + len(body) > MAX_TENANT_BYTES:
        raise TooLarge(
            f"This tenant's uploads would be over {MAX_TENANT_BYTES // 2**30} GiB. Delete some, or let them expire."
        )
    upload = f"file_{secrets.token_hex(16)}"
    insert = "INSERT INTO uploads VALUES ($1, $2, $3, $4) RETURNING created_at"
    return upload, await connection.fetchval(insert, tenant, upload, filename, body)


async def name_and_size(connection: Connection, upload: str) -> tuple[str, int] | None:
    row = await connection.fetchrow(
        "SELECT filename, octet_length(body) FROM uploads WHERE id = $1 AND created_at >= now() - $2::interval",
        *(upload, KEPT_FOR),
    )
    return (row[0], row[1]) if row else None


async def use(connection: Connection, upload: str, job_uid: str) -> bytes | None:
    body: bytes | None = await connection.fetchval(
        "UPDATE uploads SET used_by = used_by || $2::uuid WHERE id = $1 RETURNING body", upload, job_uid
    )
    return body


async def delete(connection: Connection, upload: str) -> bool:
    return await connection.execute("DELETE FROM uploads WHERE id = $1", upload) != "DELETE 0"
