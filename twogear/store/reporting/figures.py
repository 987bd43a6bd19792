"""The report's figures. They come from what is kept for good, so erased jobs count too."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import get_args

from twogear.engine.job.records import Source
from twogear.schemas.insights import Avoided, Latency, Overrides, Report
from twogear.store.database import Connection

_SOURCES: tuple[str, ...] = get_args(Source)
_COUNTS = ("llm_calls", "unpriced", "choices", "answers_by_code", "answered", "overridden")
_CHOSEN = "SELECT * FROM jobs WHERE agent = $1 AND ($2::timestamptz IS NULL OR created_at >= $2)"
_METHOD = (
    "One LLM call for each tool call that System 1 or a playbook made, and one for each final answer that "
    "code gave, each at the mean cost of the LLM calls in these jobs. An LLM that makes several tool calls "
    "in one reply would need fewer."
)

_STEPS = ", ".join(f"sum((usage #>> '{{decided_by,{source}}}')::int) AS {source}" for source in _SOURCES)
_TIMES = {"job": "SELECT ms FROM figures WHERE status = 'completed' AND NOT waited"} | {
    part: f"SELECT unnest({part}_ms)::float8 AS ms FROM figures" for part in ("system1", "system2", "tool")
}
_SPREAD = "SELECT count(*)::float8 || percentile_cont(ARRAY[0.5, 0.95]) WITHIN GROUP (ORDER BY ms)"
# Each of these follows `WITH chosen AS (...)`.
_JOBS = f"""
    SELECT status, count(*) AS jobs, sum((usage ->> 'tokens')::bigint)::bigint AS tokens,
        sum((usage ->> 'cost_usd')::numeric)::float8 AS cost_usd, {_STEPS}
    FROM chosen GROUP BY status ORDER BY status
"""
_HELD = " SELECT held, count(*) FROM chosen WHERE held IS NOT NULL GROUP BY held ORDER BY held"
_RECORDS = f"""
    , figures AS MATERIALIZED (
        SELECT status, extract(epoch FROM ended_at - created_at)::float8 * 1000 AS ms, job_figures.*
        FROM chosen JOIN job_figures ON job = uid WHERE ended_at IS NOT NULL
        UNION ALL
        SELECT status, NULL, open.* FROM chosen, figures_of(uid) open WHERE ended_at IS NULL)
    SELECT count(*) FILTER (WHERE status = 'completed' AND llm_calls = 0) AS without_llm,
        sum(reply_cost) / nullif(sum(llm_replies), 0)::float8 AS mean_cost,
        {", ".join(f"coalesce(sum({name}), 0)::bigint AS {name}" for name in _COUNTS)},
        {", ".join(f"({_SPREAD} FROM ({times}) timed) AS {part}_latency" for part, times in _TIMES.items())},
        (SELECT jsonb_object_agg(event, times)
            FROM (SELECT unnest(events) AS event, count(*) AS times FROM figures GROUP BY 1) counted) AS events
    FROM figures
"""


@dataclass(frozen=True)
class Interval:
    """The jobs that began in one stretch of time."""

    start: datetime
    jobs: int
    steps: dict[str, int]
    cost_usd: float


async def over_time(connection: Connection, agent: str, since: datetime, width: timedelta) -> list[Interval]:
    """Oldest first. Those without a job are left out."""
    rows = await connection.fetch(
        f"""SELECT date_bin($3, created_at, $2) AS start, count(*) AS jobs,
                sum((usage ->> 'cost_usd')::float8) AS cost_usd, {_STEPS}
            FROM jobs WHERE agent = $1 AND created_at >= $2 GROUP BY 1 ORDER BY 1""",
        *(agent, since, width),
    )
    return [
        Interval(
            row["start"], row["jobs"], {name: row[name] or 0 for name in _SOURCES}, row["cost_usd"] or 0.0
        )
        for row in rows
    ]


async def start_of_newest(connection: Connection, agent: str, jobs: int) -> datetime | None:
    """When the oldest of so many newest jobs began. None if there is no job."""
    found: datetime | None = await connection.fetchval(
        """SELECT min(created_at)
           FROM (SELECT created_at FROM jobs WHERE agent = $1 ORDER BY number DESC LIMIT $2) newest""",
        *(agent, jobs),
    )
    return found


async def report(connection: Connection, agent: str, since: datetime | None) -> Report:
    # Compiling these queries would take longer than running them.
    await connection.execute("SET LOCAL jit = off; SET LOCAL work_mem = '64MB'")
    chosen = f"WITH chosen AS NOT MATERIALIZED ({_CHOSEN})"
    by_status = await connection.fetch(chosen + _JOBS, agent, since)
    counted = await connection.fetchrow(chosen + _RECORDS, agent, since)
    assert counted is not None
    jobs = {row["status"]: row["jobs"] for row in by_status}
    steps = {source: sum(row[source] or 0 for row in by_status) for source in _SOURCES}
    cost = sum(row["cost_usd"] or 0.0 for row in by_status)
    # A job under way has not had its chance to succeed, so what it has spent is not yet charged to those that have.
    spent_on_ended = sum(
        row["cost_usd"] or 0.0 for row in by_status if row["status"] not in ("running", "waiting")
    )
    # An LLM makes a pick while it makes the call, so a pick spares none.
    avoided = steps["system1"] + steps["code"] - counted["choices"] + counted["answers_by_code"]
    answered, overridden, mean_cost = counted["answered"], counted["overridden"], counted["mean_cost"]
    return Report(
        agent=agent,
        since=since,
        jobs=jobs,
        jobs_without_llm=counted["without_llm"],
        steps={source: count for source, count in steps.items() if count or source != "external"},
        latency={
            part: Latency(count=int(count), p50_ms=round(spread[0], 1), p95_ms=round(spread[1], 1))
            for part, (count, *spread) in ((part, counted[f"{part}_latency"]) for part in _TIMES)
            if count
        },
        llm_calls=counted["llm_calls"],
        tokens=sum(row["tokens"] or 0 for row in by_status),
        cost_usd=round(cost, 9),
        cost_per_successful_job_usd=round(spent_on_ended / jobs["completed"], 9)
        if "completed" in jobs and not counted["unpriced"]
        else None,
        overrides=Overrides(
            answered=answered,
            overridden=overridden,
            rate=round(overridden / answered, 4) if answered else None,
        ),
        avoided=Avoided(
            llm_calls=avoided,
            cost_usd=None if mean_cost is None or counted["unpriced"] else round(avoided * mean_cost, 9),
            method=_METHOD,
        ),
        unpriced_llm_calls=counted["unpriced"],
        held={row[0]: row[1] for row in await connection.fetch(chosen + _HELD, agent, since)},
        events=counted["events"] or {},
    )
