"""Agents' definitions and policies. A version never changes, so each is read once."""

import json
from datetime import datetime
from typing import Any

from twogear.engine.access import Principal
from twogear.engine.canonical import version_of
from twogear.engine.catalog import Definition
from twogear.engine.errors import Unavailable
from twogear.engine.policy import Policy
from twogear.engine.spec import PolicySpec
from twogear.store import register
from twogear.store.database import Connection, Database


def _is_intact(version: str, body: str | None) -> bool:
    try:
        return body is not None and version_of(json.loads(body)) == version.rpartition("@")[2]
    except ValueError:
        return False


def _intact(version: str, body: str) -> Any:
    if not _is_intact(version, body):
        raise Unavailable(f"The stored agent or policy {version} has been altered. Restore it from a backup.")
    return json.loads(body)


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
            json.dumps(definition.model_dump(mode="json", exclude_defaults=True)),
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
    """At start-up the file's policy is published only if the file changed, so a restart undoes nothing."""
    async with database.transaction(who.tenant, "changing_controls") as connection:
        newest = (
            "SELECT version FROM policies WHERE agent = $1 AND from_agent_file ORDER BY number DESC LIMIT 1"
        )
        if at_start_up and await connection.fetchval(newest, agent) == policy.version:
            return
        body = json.dumps(policy.body)
        await connection.execute(
            "INSERT INTO policies (agent, version, body, from_agent_file, published_by) VALUES ($1, $2, $3, $4, $5)",
            *(agent, policy.version, body, from_agent_file, who.name),
        )
        await register.enter(
            connection, "policy_published", {"agent": agent, "version": policy.version, "by": who.name}
        )


async def policy_history(connection: Connection, agent: str) -> list[dict[str, Any]]:
    rows = await connection.fetch(
        """SELECT agent, version, published_by, published_at, body AS policy
           FROM policies WHERE agent = $1 ORDER BY number DESC LIMIT 100""",
        agent,
    )
    return [dict(row) | {"policy": json.loads(row["policy"])} for row in rows]
