"""The kill switch."""

from dataclasses import dataclass
from typing import Any

from twogear.engine.audit import register
from twogear.engine.errors import Forbidden, NotFound
from twogear.engine.policy.roles import OPERATOR, Principal
from twogear.engine.spec.fields import DEFAULT_TENANT
from twogear.store import jobs, links
from twogear.store.database import NO_TENANT, Connection, Database

_EVERY_TOOL = ""
_Switch = tuple[str, str, bool]
"""The tenant, the tool, and whether it is System 1 that stops."""

RESTORE = "twogear/restore"
"""Who halts after a restore. No key can have this name."""
_RESTORE = Principal(DEFAULT_TENANT, RESTORE, frozenset({OPERATOR}))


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
    database: Database,
    who: Principal,
    *,
    halt: bool,
    tenant: str | None,
    tool: str | None,
    system1: bool,
    set_by: str | None = None,
) -> list[dict[str, Any]]:
    """Set or lift the caller's own halt, or lift that of `set_by`. Returns those that still stand."""
    switch = (tenant or NO_TENANT, tool or _EVERY_TOOL, system1)
    async with database.transaction(switch[0], "changing_controls") as connection:
        if tenant and not await connection.fetchval("SELECT true FROM tenants"):
            raise NotFound(f"There is no tenant {tenant!r}. A tenant comes with its first key.")
        changed = await (_set(connection, who, switch) if halt else _lift(connection, who, switch, set_by))
        await links.act_as(connection, tenant or who.tenant)
        if changed:
            await _record(connection, register.Halted if halt else register.Resumed, who, switch)
        return await halts(connection, who)


async def halt_after_restore(connection: Connection) -> None:
    everything = (NO_TENANT, _EVERY_TOOL, False)
    await _set(connection, _RESTORE, everything)
    await links.act_as(connection, DEFAULT_TENANT)
    await _record(connection, register.Halted, _RESTORE, everything)


async def _set(connection: Connection, who: Principal, switch: _Switch) -> bool:
    insert = """INSERT INTO halts (tenant, tool, system1, by_operator, halted_by, by_tenant)
                VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING RETURNING true"""
    return bool(await connection.fetchval(insert, *switch, who.has(OPERATOR), who.name, who.tenant))


async def _lift(connection: Connection, who: Principal, switch: _Switch, set_by: str | None) -> bool:
    of_switch = "FROM halts WHERE (tenant, tool, system1) = ($1, $2, $3)"
    standing = await connection.fetch(f"SELECT halted_by, by_tenant, by_operator {of_switch}", *switch)
    within_reach = [row for row in standing if who.has(OPERATOR) or not row["by_operator"]]
    if set_by:
        lifted = [row for row in within_reach if row["halted_by"] == set_by]
    else:
        # A halt that release 0.1 stored does not name its owner's tenant.
        own = [row for row in within_reach if row[:2] in ((who.name, who.tenant), (who.name, ""))]
        lifted = own or [row for row in within_reach if row["halted_by"] == RESTORE]
    if not lifted and len(within_reach) < len(standing):
        raise Forbidden("An operator set this halt. Ask an operator to lift it.")
    for row in lifted:
        await connection.execute(
            f"DELETE {of_switch} AND (halted_by, by_tenant, by_operator) = ($4, $5, $6)", *switch, *row
        )
    if lifted:
        await jobs.wake_held(connection, tenant=switch[0])
    return bool(lifted)


async def _record(
    connection: Connection, kind: type[register.Switched], who: Principal, switch: _Switch
) -> None:
    tenant, tool, system1 = switch
    entry = kind(tenant=tenant or None, tool=tool or None, system1=system1, by=who.name, by_tenant=who.tenant)
    await links.enter(connection, entry)


async def count_fallback(connection: Connection, agent: str) -> int:
    """Count one more decision that System 1's outage sends to the LLM, and return this hour's total."""
    total: int = await connection.fetchval(
        """INSERT INTO fallbacks VALUES ($1, date_trunc('hour', now()), 1)
           ON CONFLICT (agent, hour) DO UPDATE SET decisions = fallbacks.decisions + 1 RETURNING decisions""",
        agent,
    )
    return total
