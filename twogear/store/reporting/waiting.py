"""Choosing among the items that wait for a person."""

import re
from dataclasses import dataclass
from typing import Literal

from twogear.engine.policy.roles import ADMIN, EVERY_ROLE, Principal
from twogear.schemas.api import Item
from twogear.store import inbox
from twogear.store.database import Connection
from twogear.store.reporting.calls import Parameters

Order = Literal["oldest", "expiry"]


@dataclass(frozen=True)
class Filter:
    decider: Principal | None = None
    """Only the items that this person may approve or answer."""
    kind: str | None = None
    tool: str | None = None
    words: str = ""
    """Each must be in the item or its job's request, in any letter case."""


def _tests(wanted: Filter, bound: Parameters) -> str:
    tests = [f"{name} = {bound(value)}" for name in ("kind", "tool") if (value := getattr(wanted, name))]
    if who := wanted.decider:
        if EVERY_ROLE not in who.roles:
            roles = [*who.roles, *filter(who.has, [ADMIN])]
            tests.append(f"(role IS NULL OR role = ANY ({bound(roles)}))")
        tests.append("false" if who.only else f"{bound(who.name)} <> ALL (not_by)")
    for word in wanted.words.lower().split():
        if word.isascii():
            tests.append(f"strpos(text, {bound(word)}) > 0")
        else:
            cases = (f"(?:{re.escape(each)}|{re.escape(each.upper())})" for each in word)
            tests.append(f"text ~ {bound(''.join(cases))}")
    return " AND ".join(tests) or "true"


async def count(connection: Connection, wanted: Filter) -> int:
    tests = _tests(wanted, bound := Parameters())
    return int(await connection.fetchval(f"SELECT count(*) FROM waiting_items WHERE {tests}", *bound))


async def page(
    connection: Connection, wanted: Filter, order: Order, after: str | None, limit: int
) -> list[Item]:
    """`after` is the last item of the page before, which may have been decided since."""
    tests = _tests(wanted, bound := Parameters())
    place = "expires_at, number" if order == "expiry" else "number"
    if after:
        tests += f""" AND ({place}) > (SELECT {place} FROM (
            SELECT number, coalesce(to_timestamp((data ->> 'expires_at')::float8), 'infinity') AS expires_at
            FROM inbox JOIN audit ON (chain, audit.seq) = (job, inbox.seq) WHERE id = {bound(after)}) last)"""
    rows = await connection.fetch(
        f"""SELECT id, (SELECT job::text FROM inbox WHERE inbox.id = chosen.id)
            FROM (SELECT * FROM waiting_items WHERE {tests} ORDER BY {place} LIMIT {limit:d}) chosen
            ORDER BY {place}""",
        *bound,
    )
    items = {
        each["id"]: Item(**each) for each in await inbox.pending(connection, jobs=[row[1] for row in rows])
    }
    return [items[row["id"]] for row in rows if row["id"] in items]
