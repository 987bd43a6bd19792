"""The kill switch."""

from dataclasses import dataclass
from typing import Any

from twogear.engine.errors import Forbidden, NotFound
from twogear.engine.policy.roles import OPERATOR, Principal
from twogear.store import jobs, links
from twogear.store.database import NO_TENANT, Connection, Database

_EVERY_TOOL = ""


@dataclass(frozen=True)
class Switches:
    """The halts that bear on one tenant."""

    tools: frozenset[str]
    system1: bool

    @property
    def everything(self) -> bool:
        return _EVERY_TOOL in self.tools

    def stop(self, tool: str) -> bool:
        return self.everything or tool in self.tools


async def halts(connection: Connection, who: Principal) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        f"""SELECT nullif(tenant, '') AS tenant, nullif(tool, '') AS tool, system1, halted_by, halted_at
           FROM {"every_halt()" if who.has(OPERATOR) else "halts"} ORDER BY halted_at"""
    )
    return [dict(row) for row in rows]


async def flip(
    database: Database, who: Principal, *, halt: bool, tenant: str | None, tool: str | None, system1: bool
) -> list[dict[str, Any]]:
    """Set or lift one halt, and return those that still stand."""
    switch = (tenant or NO_TENANT, tool or _EVERY_TOOL, system1)
    async with database.transaction(switch[0], "changing_controls") as connection:
        if tenant and not await connection.fetchval("SELECT true FROM tenants"):
            raise NotFound(f"There is no tenant {tenant!r}. A tenant comes with its first key.")
        if halt:
            insert = "INSERT INTO halts VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING RETURNING true"
            changed = await connection.fetchval(insert, *switch, who.has(OPERATOR), who.name)
        else:
            delete = "DELETE FROM halts WHERE (tenant, tool, system1) = ($1, $2, $3) RETURNING by_operator"
            changed = await connection.fetch(delete, *switch)
            if any(row["by_operator"] for row in changed) and not who.has(OPERATOR):
                raise Forbidden("An operator set this halt. Ask an operator to lift it.")
            await jobs.wake_held(connection, tenant=switch[0])
        await links.act_as(connection, tenant or who.tenant)
        if changed:
            data = {
                "tenant": tenant,
                "tool": tool,
                "system1": system1,
                "by": who.name,
                "by_tenant": who.tenant,
            }
            await links.enter(connection, "halted" if halt else "resumed", data)
        return await halts(connection, who)


async def count_fallback(connection: Connection, agent: str) -> int:
    """Count one more decision that System 1's outage sends to the LLM, and return this hour's total."""
    total: int = await connection.fetchval(
        """INSERT INTO fallbacks VALUES ($1, date_trunc('hour', now()), 1)
           ON CONFLICT (agent, hour) DO UPDATE SET decisions = fallbacks.decisions + 1 RETURNING decisions""",
        agent,
    )
    return total
