"""What is under way or waiting, summed over every tenant. For operators: it holds counts and no names."""

from collections import Counter
from dataclasses import dataclass, field

from twogear.store import keys, links, switches
from twogear.store.database import NO_TENANT, Database
from twogear.store.operations import job_workers

_OF_A_TENANT = """
    SELECT 'jobs', agent, CASE WHEN held IS NULL THEN status ELSE 'held:' || held END, count(*), 0
    FROM jobs WHERE status IN ('running', 'waiting') GROUP BY 2, 3
    UNION ALL
    SELECT 'inbox', agent, data ->> 'kind', count(*), extract(epoch FROM now() - min(at))::float8
    FROM inbox JOIN jobs ON jobs.uid = inbox.job JOIN audit ON (audit.chain, audit.seq) = (inbox.job, inbox.seq)
    WHERE outcome IS NULL GROUP BY 2, 3
    UNION ALL
    SELECT 'alerts', agent, kind, count(*), 0 FROM alerts GROUP BY 2, 3
    UNION ALL
    SELECT 'alerts', agent, 'write_' || surprise, count(*), 0 FROM effects JOIN jobs ON jobs.uid = effects.job
    WHERE surprise IS NOT NULL AND coalesce(ended_at, now()) > now() - interval '7 days' GROUP BY 2, 3
"""

Tally = Counter[tuple[str, str]]
"""By agent, and by status, reason or kind."""


@dataclass
class Backlog:
    jobs: Tally = field(default_factory=Counter)
    held: Tally = field(default_factory=Counter)
    inbox: Tally = field(default_factory=Counter)
    oldest: dict[tuple[str, str], float] = field(default_factory=dict)
    """Seconds, with the keys of `inbox`."""
    alerts: Tally = field(default_factory=Counter)
    halts: Counter[str] = field(default_factory=Counter)
    """By what they stop: `everything`, a `tool`, or `system1`."""
    is_restored: bool = False
    """Whether the halt that follows a restore stands."""
    workers: dict[str, int] = field(default_factory=dict)


async def read(database: Database) -> Backlog:
    found = Backlog()
    async with database.transaction(NO_TENANT, "snapshot") as connection:
        found.workers = await job_workers.alive(connection)
        for tool, system1, by in await connection.fetch("SELECT tool, system1, halted_by FROM every_halt()"):
            found.is_restored |= by == switches.RESTORE
            found.halts["system1" if system1 else "tool" if tool else "everything"] += 1
        for tenant in await keys.tenants(connection):
            await links.act_as(connection, tenant)
            for table, agent, kind, count, age in await connection.fetch(_OF_A_TENANT):
                if table == "inbox":
                    found.inbox[agent, kind] += count
                    found.oldest[agent, kind] = max(age, found.oldest.get((agent, kind), 0.0))
                elif table == "alerts":
                    found.alerts[agent, kind] += count
                elif kind.startswith("held:"):
                    found.jobs[agent, "waiting"] += count
                    found.held[agent, kind.removeprefix("held:")] += count
                else:
                    found.jobs[agent, kind] += count
    return found
