"""The tenant's register: one chain for all that is not inside a job."""

from typing import Any

from twogear.engine.records import Kind, Record
from twogear.store import links
from twogear.store.database import Connection


async def act_as(connection: Connection, tenant: str) -> None:
    """Move the transaction to another tenant. For an operator's changes, once they are authorized."""
    await connection.execute("SELECT set_config('twogear.tenant', $1, true)", tenant)


async def enter(connection: Connection, kind: Kind, data: dict[str, Any]) -> None:
    """Append to the current tenant's register. Call it last: it holds the tenant's lock until commit."""
    row = await connection.fetchrow(
        "SELECT id, register::text, records, head, clock_timestamp() FROM tenants FOR NO KEY UPDATE"
    )
    assert row is not None
    tenant, chain, records, head, now = row
    new = links.seal(tenant, chain, records, head, now, [Record(kind, data)])
    await links.insert(
        connection, new, "UPDATE tenants SET records = $12, head = $13", records + 1, new[0].hash
    )


async def chain(connection: Connection) -> str:
    found: str = await connection.fetchval("SELECT register::text FROM tenants")
    return found
