"""Pinned descriptors of MCP tools."""

import json
from typing import Any

from twogear.engine import signatures
from twogear.engine.access import Principal
from twogear.engine.catalog import Descriptor
from twogear.engine.descriptors import difference, signed_bytes
from twogear.engine.errors import Conflict, InvalidRequest, NotFound
from twogear.store import jobs, register
from twogear.store.database import Connection, Database


def _text(descriptor: Descriptor) -> str:
    return json.dumps(descriptor.model_dump(mode="json"))


def _descriptor(text: str | None) -> Descriptor | None:
    return None if text is None else Descriptor.model_validate(json.loads(text))


async def pinned(
    connection: Connection, agent: str, offered: Descriptor, signed_by: str | None
) -> Descriptor | None:
    """The descriptor in force. A first sight pins it, unless it must be signed; a change is kept for review."""
    select = "SELECT accepted, signature, offered, signed_by FROM catalog WHERE (agent, tool) = ($1, $2)"
    row = await connection.fetchrow(select, agent, offered.name)
    if row is None:
        await connection.execute(
            "INSERT INTO catalog (agent, tool, accepted, accepted_by) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
            *(agent, offered.name, *((None, None) if signed_by else (_text(offered), "first sight"))),
        )
        return await pinned(connection, agent, offered, signed_by)
    accepted = _descriptor(row["accepted"])
    if (
        accepted
        and signed_by
        and not signatures.verify(signed_by, row["signature"], signed_bytes(agent, accepted))
    ):
        accepted = None
    change = None if accepted == offered else _text(offered)
    if (change, signed_by) != (row["offered"], row["signed_by"]):
        update = "UPDATE catalog SET offered = $3, signed_by = $4 WHERE (agent, tool) = ($1, $2)"
        await connection.execute(update, agent, offered.name, change, signed_by)
    return accepted


async def listing(connection: Connection, agent: str) -> list[dict[str, Any]]:
    tools = []
    for row in await connection.fetch("SELECT * FROM catalog WHERE agent = $1 ORDER BY tool", agent):
        accepted, offered = _descriptor(row["accepted"]), _descriptor(row["offered"])
        shown = offered or accepted
        tools.append(
            {key: row[key] for key in ("tool", "accepted_by", "signed_by")}
            | {"agent": agent, "held": offered is not None, "diff": offered and difference(accepted, offered)}
            | {"version": shown and shown.version, "descriptor": shown and shown.model_dump(mode="json")}
        )
    return tools


async def accept(
    database: Database, who: Principal, agent: str, seen: Descriptor, signature: str | None
) -> None:
    """Pin exactly the descriptor that the person was shown."""
    async with database.transaction(who.tenant, "changing_controls") as connection:
        select = "SELECT coalesce(offered, accepted), signed_by FROM catalog WHERE (agent, tool) = ($1, $2) FOR UPDATE"
        row = await connection.fetchrow(select, agent, seen.name)
        if row is None:
            raise NotFound(f"{agent} has no MCP tool {seen.name!r}. `twogear catalog show` lists them.")
        if _descriptor(row[0]) != seen:
            raise Conflict(f"{seen.name} has changed again. Review it with `twogear catalog show`.")
        if row["signed_by"] and not signatures.verify(row["signed_by"], signature, signed_bytes(agent, seen)):
            raise InvalidRequest(
                f"{seen.name} must be signed by {row['signed_by']}. Pass its private key with --key."
            )
        await connection.execute(
            """UPDATE catalog SET accepted = $3, accepted_by = $4, signature = $5, offered = NULL
               WHERE (agent, tool) = ($1, $2)""",
            *(agent, seen.name, _text(seen), who.name, signature),
        )
        await jobs.wake_held(connection, agent=agent)
        data = {
            "agent": agent,
            "tool": seen.name,
            "descriptor": seen.version,
            "signature": signature,
            "by": who.name,
        }
        await register.enter(connection, "tool_accepted", data)
