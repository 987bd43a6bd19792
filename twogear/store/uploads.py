"""Files that wait to be attached to a task."""

import secrets
from datetime import datetime, timedelta

from twogear.engine.errors import TooLarge
from twogear.store.database import Connection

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
