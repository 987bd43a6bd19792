"""Agents' definitions, policies and pinned MCP descriptors. A version never changes, so each is read once."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from twogear.engine.audit import chain, register
from twogear.engine.canonical import dumps, json_of, loads, version_of
from twogear.engine.errors import Conflict, InvalidRequest, NotFound, Unavailable
from twogear.engine.policy.roles import Principal
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import Floors, PolicySpec
from twogear.engine.spec.catalog import Definition, Descriptor, difference, signed_bytes
from twogear.faults import log
from twogear.store import jobs, links
from twogear.store.database import Connection, Database


def _is_intact(version: str, body: str | None) -> bool:
    try:
        return body is not None and version_of(loads(body)) == version.rpartition("@")[2]
    except ValueError:
        return False


def _intact(version: str, body: str) -> Any:
    if not _is_intact(version, body):
        raise Unavailable(f"The stored agent or policy {version} has been altered. Restore it from a backup.")
    return loads(body)


async def intact_versions(connection: Connection) -> dict[str, bool]:
    """For each stored definition and policy, whether it is still what its version names."""
    found: dict[str, bool] = {}
    async for version, body in connection.cursor(
        "SELECT version, body FROM definitions UNION ALL SELECT version, body FROM policies"
    ):
        found[version] = found.get(version, True) and _is_intact(version, body)
    return found


class Versions:
    def __init__(self) -> None:
        self._definitions: dict[str, Definition] = {}
        self._policies: dict[str, Policy] = {}

    async def definition(self, connection: Connection, version: str) -> Definition:
        if version not in self._definitions:
            body = await connection.fetchval("SELECT body FROM definitions WHERE version = $1", version)
            self._definitions[version] = Definition.model_validate(_intact(version, body))
        return self._definitions[version]

    async def definitions(
        self, connection: Connection, versions: Iterable[str | None]
    ) -> dict[str, Definition]:
        return {each: await self.definition(connection, each) for each in set(versions) if each}

    async def policy(self, connection: Connection, version: str) -> Policy:
        if version not in self._policies:
            body = await connection.fetchval("SELECT body FROM policies WHERE version = $1 LIMIT 1", version)
            self._policies[version] = Policy(PolicySpec.model_validate(_intact(version, body)))
        return self._policies[version]


async def save(connection: Connection, definition: Definition) -> None:
    await connection.execute(
        "INSERT INTO definitions VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        *(
            definition.version,
            definition.name,
            dumps(json_of(definition, exclude_defaults=True)),
        ),
    )


async def announce(connection: Connection, definition: Definition) -> None:
    await save(connection, definition)
    upsert = "INSERT INTO agents VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET version = $2"
    await connection.execute(upsert, definition.name, definition.version)


async def registered(connection: Connection, agent: str) -> Definition | None:
    version = await connection.fetchval("SELECT version FROM agents WHERE name = $1", agent)
    return None if version is None else await Versions().definition(connection, version)


async def names(connection: Connection) -> list[str]:
    return [row[0] for row in await connection.fetch("SELECT name FROM agents ORDER BY name")]


async def listing(connection: Connection) -> list[tuple[str, str, datetime]]:
    """Each agent's name, its definition's version and when it was first registered, oldest first."""
    rows = await connection.fetch("SELECT name, version, created_at FROM agents ORDER BY created_at, name")
    return [(row[0], row[1], row[2]) for row in rows]


async def has_tool(connection: Connection, tool: str) -> bool:
    bodies = await connection.fetch(
        "SELECT body FROM definitions WHERE strpos(body, $1) > 0", json.dumps(tool)
    )
    return any(tool in json.loads(row[0]).get("tools", {}) for row in bodies)


async def publish(
    database: Database,
    who: Principal,
    agent: str,
    policy: Policy,
    *,
    from_agent_file: bool,
    at_start_up: bool = False,
) -> None:
    """A person's policy replaces the one in force. A deploy's is added to what a person applied.

    A worker that starts with an unchanged file publishes nothing, so a restart undoes nothing.
    """
    async with database.transaction(who.tenant, "changing_controls") as connection:
        file_version, applied = None, None
        if at_start_up:
            file_version, applied = policy.version, await applied_policy(connection, agent)
            if applied:
                log.warning("%s", applied.notice)
            if await _deployed_version(connection, agent) == file_version:
                return
            if applied:
                policy = Policy(_both(applied.spec, policy.spec))
        await connection.execute(
            """INSERT INTO policies (agent, version, body, from_agent_file, published_by, file_version, applied)
               VALUES ($1, $2, $3, $4, $5, $6, $7)""",
            *(agent, policy.version, json.dumps(policy.body), from_agent_file, who.name),
            *(file_version, applied and applied.number),
        )
        await links.enter(
            connection, register.PolicyPublished(agent=agent, version=policy.version, by=who.name)
        )


# Release 0.1 marked a deploy's row only by its author.
_IS_DEPLOYED = "(file_version IS NOT NULL OR (from_agent_file AND published_by = 'agent file'))"


@dataclass(frozen=True)
class AppliedPolicy:
    number: int
    spec: PolicySpec
    notice: str


async def _deployed_version(connection: Connection, agent: str) -> str | None:
    version: str | None = await connection.fetchval(
        f"""SELECT coalesce(file_version, version) FROM policies
            WHERE agent = $1 AND {_IS_DEPLOYED} ORDER BY number DESC LIMIT 1""",
        agent,
    )
    return version


async def applied_policy(connection: Connection, agent: str) -> AppliedPolicy | None:
    """The policy of a person's that still holds, by itself or combined with the agent file's."""
    row = await connection.fetchrow(
        f"""SELECT * FROM policies WHERE number = (
                SELECT CASE WHEN {_IS_DEPLOYED} THEN applied ELSE number END AS holds
                FROM policies WHERE agent = $1 ORDER BY number DESC LIMIT 1)""",
        agent,
    )
    if row is None:
        return None
    # Whoever applies the deployed file's own policy hands control back to the file.
    if row["from_agent_file"] and row["version"] == await connection.fetchval(
        f"""SELECT coalesce(file_version, version) FROM policies
            WHERE agent = $1 AND {_IS_DEPLOYED} AND number < $2 ORDER BY number DESC LIMIT 1""",
        *(agent, row["number"]),
    ):
        return None
    notice = (
        f"The policy {row['version']}, which {row['published_by']} applied to {agent}, still holds. If the "
        "agent file's policy has changed since, both hold. `twogear policy apply` leaves only the file's."
    )
    return AppliedPolicy(
        row["number"], PolicySpec.model_validate(_intact(row["version"], row["body"])), notice
    )


def _both(applied: PolicySpec, deployed: PolicySpec) -> PolicySpec:
    """Rules only ever restrict, so the stricter of two policies has the rules of both and the higher floors."""
    one, other = applied.confidence_floor, deployed.confidence_floor
    low = one.low if one.low == other.low else max(one.for_risk("low"), other.for_risk("low"))
    names = dict.fromkeys(filter(None, (applied.policy_id, deployed.policy_id)))
    return PolicySpec(
        policy_id="+".join(names) or None,
        confidence_floor=Floors(low=low, medium=max(one.medium, other.medium)),
        rules=[*applied.rules, *(rule for rule in deployed.rules if rule not in applied.rules)],
    )


async def policy_history(connection: Connection, agent: str) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        """SELECT agent, version, published_by, published_at, body AS policy
           FROM policies WHERE agent = $1 ORDER BY number DESC LIMIT 100""",
        agent,
    )
    return [dict(row) | {"policy": json.loads(row["policy"])} for row in rows]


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
        and not chain.verify(signed_by, row["signature"], signed_bytes(agent, accepted))
    ):
        accepted = None
    change = None if accepted == offered else _text(offered)
    if (change, signed_by) != (row["offered"], row["signed_by"]):
        update = "UPDATE catalog SET offered = $3, signed_by = $4 WHERE (agent, tool) = ($1, $2)"
        await connection.execute(update, agent, offered.name, change, signed_by)
    return accepted


async def pinned_tools(connection: Connection, agent: str) -> list[dict[str, Any]]:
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
        row = None if "\0" in seen.name else await connection.fetchrow(select, agent, seen.name)
        if row is None:
            raise NotFound(f"{agent} has no MCP tool {seen.name!r}. `twogear catalog show` lists them.")
        if _descriptor(row[0]) != seen:
            raise Conflict(f"{seen.name} has changed again. Review it with `twogear catalog show`.")
        if row["signed_by"] and not chain.verify(row["signed_by"], signature, signed_bytes(agent, seen)):
            raise InvalidRequest(
                f"{seen.name} must be signed by {row['signed_by']}. Pass its private key with --key."
            )
        await connection.execute(
            """UPDATE catalog SET accepted = $3, accepted_by = $4, signature = $5, offered = NULL
               WHERE (agent, tool) = ($1, $2)""",
            *(agent, seen.name, _text(seen), who.name, signature),
        )
        await jobs.wake_held(connection, agent=agent)
        entry = register.ToolAccepted(
            agent=agent, tool=seen.name, descriptor=seen.version, signature=signature, by=who.name
        )
        await links.enter(connection, entry)
