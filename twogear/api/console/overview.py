"""How an agent is doing, and the kill switch."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from fastapi import Response

from twogear.api.console.pages import address, go_to, page_router
from twogear.api.console.visit import Visit, Visitor
from twogear.api.native import control
from twogear.engine.audit.words import count, percent, say, usd
from twogear.engine.errors import InvalidRequest
from twogear.learning.charts import Chart, Ticks, round_up, ticks
from twogear.store import agents, switches
from twogear.store.reporting import figures
from twogear.store.reporting.figures import Interval

router = page_router()

_SOURCES = ("system1", "code", "system2", "external", "human")
"""From the bottom of a bar to its top."""


@dataclass(frozen=True)
class Period:
    name: str
    width: timedelta
    bars: int
    bars_per_tick: int
    clock: str

    def start(self, now: datetime) -> datetime:
        """Bars begin on round times in the zone of `now`, and the last one holds this moment."""
        past_round = (now.replace(tzinfo=None) - datetime.min) % self.width
        return now - past_round - self.width * (self.bars - 1)

    def chart(self, title: str, since: datetime, y_ticks: Ticks) -> Chart:
        places = range(self.bars_per_tick // 2, self.bars, self.bars_per_tick)
        x_ticks = [((bar + 0.5) / self.bars, f"{since + bar * self.width:{self.clock}}") for bar in places]
        return Chart(title, f"When the job began ({since:%Z})", x_ticks, y_ticks)


_PERIODS = {
    "1h": Period("Hour", timedelta(minutes=2), 30, 6, "%H:%M"),
    "24h": Period("Day", timedelta(hours=1), 24, 4, "%H:%M"),
    "7d": Period("Week", timedelta(hours=6), 28, 4, "%a"),
    "30d": Period("Month", timedelta(days=1), 30, 6, "%d %b"),
    "1y": Period("Year", timedelta(days=7), 52, 9, "%b"),
}
_JOBS_IN_FIRST_VIEW = 2000


def _charts(intervals: Sequence[Interval], period: Period, since: datetime) -> tuple[Chart, Chart | None]:
    shares = period.chart("Each decider's share of steps, over time", since, ticks(1))
    top = round_up(highest) if (highest := max((each.cost_usd for each in intervals), default=0)) else 0
    costs = period.chart("Cost over time", since, ticks(top, usd)) if top else None
    for each in intervals:
        left, total, bottom = (each.start - since) / period.width / period.bars, sum(each.steps.values()), 0.0
        when = f"{each.start.astimezone(since.tzinfo):%d %b %H:%M}"
        for source in filter(each.steps.get, _SOURCES):
            share = each.steps[source] / total
            title = f"{when}: {say(source, 'source')}, {percent(share)} of {count(total, 'step')}"
            shares.bar(left, 1 / period.bars, bottom, share, source, title)
            bottom += share
        if costs:
            title = f"{when}: {usd(each.cost_usd)} for {count(each.jobs, 'job')}"
            costs.bar(left, 1 / period.bars, 0, each.cost_usd / top, "cost", title)
    return shares, costs


async def _figures(visit: Visit, agent: str, wanted: str | None) -> dict[str, Any]:
    now = datetime.now(visit.zone)
    async with visit.snapshot() as connection:
        reach = await figures.start_of_newest(connection, agent, _JOBS_IN_FIRST_VIEW) or now
        key = wanted or next((key for key, each in _PERIODS.items() if each.start(now) <= reach), "1y")
        period, since = _PERIODS[key], _PERIODS[key].start(now)
        intervals = await figures.over_time(connection, agent, since, period.width)
        report = await figures.report(connection, agent, since)
    shares, costs = _charts(intervals, period, since)
    steps = {source: report.steps.get(source, 0) for source in _SOURCES}
    return {"period": key, "report": report, "steps": steps, "shares": shares, "costs": costs, "as_of": now}


@router.get("/overview")
async def show_overview(
    visit: Visitor,
    agent: str | None = None,
    period: Literal["1h", "24h", "7d", "30d", "1y"] | None = None,
    live: bool = False,
) -> Response:
    """With `live`, only the kill switch, which an open page keeps asking for."""
    name, names = await visit.agents(agent)
    async with visit.snapshot() as connection:
        definition = await agents.registered(connection, name) if name else None
    return await visit.page(
        "overview",
        agent=name,
        agents=names,
        periods=_PERIODS,
        tools=list(definition.tools) if definition else [],
        restore=switches.RESTORE,
        **await _figures(visit, name, period) if name and not live else {"report": None},
    )


def _switch(visit: Visit) -> control.Switch:
    """`what` is `everything`, `system1`, or `tool:` and a name. With no `tenant`, an operator means all."""
    what = visit.form.get("what", "")
    tool = what.removeprefix("tool:") if what.startswith("tool:") else None
    if tool is None and what not in ("everything", "system1"):
        raise InvalidRequest("The form does not say what to halt or resume. Choose it, and try again.")
    return control.Switch(
        tenant=visit.field("tenant"), tool=tool, system1=what == "system1", by=visit.field("by")
    )


def _back(visit: Visit) -> Response:
    return go_to(visit.request, address("/overview", agent=visit.field("agent")))


@router.post("/overview/halt")
async def halt(visit: Visitor) -> Response:
    await control.halt(_switch(visit), visit.who, visit.service)
    return _back(visit)


@router.post("/overview/resume")
async def resume(visit: Visitor) -> Response:
    await control.resume(_switch(visit), visit.who, visit.service)
    return _back(visit)
