"""How an agent is doing, its models, and the kill switch."""

import asyncio
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from fastapi import Response

from twogear.api.console import charts
from twogear.api.console.charts import Chart, Period
from twogear.api.console.pages import address, go_to, page_router
from twogear.api.console.visit import Visit, Visitor
from twogear.api.native import control, promotion
from twogear.engine.errors import InvalidRequest, NotFound
from twogear.learning.status import status
from twogear.schemas.learning import Learning
from twogear.store import agents, browsing, figures, labels

router = page_router()

_PERIODS = {
    "1h": Period("Hour", timedelta(minutes=2), 30, 6, "%H:%M"),
    "24h": Period("Day", timedelta(hours=1), 24, 4, "%H:%M"),
    "7d": Period("Week", timedelta(hours=6), 28, 4, "%a"),
    "30d": Period("Month", timedelta(days=1), 30, 6, "%d %b"),
    "1y": Period("Year", timedelta(days=7), 52, 9, "%b"),
}
# The report reads every record of its jobs. The charts read one row of each, and so take in all of them.
_JOBS_IN_REPORT = 2000
_LABELS_TO_PLOT = 10


@dataclass(frozen=True)
class Calibration:
    version: str
    labels: int
    reliability: Chart | None
    coverage: Chart


def _calibration(labelled: list[tuple[str | None, dict[str, Any]]], learning: Learning) -> Calibration | None:
    """Of one model: the champion, or while it has too few labels the latest that has enough."""
    from twogear.learning.train import (
        evaluation,  # It brings System 1's libraries, which no other page needs.
    )

    by_model: dict[str, list[evaluation.Outcome]] = (
        {learning.champion.version: []} if learning.champion else {}
    )
    for label, data in labelled:
        best = next((each["tool"] for each in data["candidates"]), None)
        outcome = evaluation.Outcome(label, best, data["confidence"], data["tool"], "")
        by_model.setdefault(data["model_version"], []).append(outcome)
    for version, outcomes in by_model.items():
        if len(outcomes) >= _LABELS_TO_PLOT:
            bins, seen = evaluation.reliability(outcomes), evaluation.figures_of(outcomes)
            curve = evaluation.coverage_curve(outcomes)
            return Calibration(
                version,
                len(outcomes),
                charts.reliability([astuple(each) for each in bins]) if bins else None,
                charts.coverage(curve, seen["coverage"], seen["error"] or 0, learning.max_error),
            )
    return None


async def _figures(visit: Visit, agent: str, wanted: str | None) -> dict[str, Any]:
    now, learning = datetime.now(UTC), None
    async with visit.service.database.transaction(visit.who.tenant, "snapshot") as connection:
        reach = await figures.start_of_newest(connection, agent, _JOBS_IN_REPORT) or now
        key = wanted or next((key for key, each in _PERIODS.items() if each.start(now) <= reach), "1y")
        period, since = _PERIODS[key], _PERIODS[key].start(now)
        intervals = await figures.over_time(connection, agent, since, period.width)
        report = await figures.report(connection, agent, since, newest=_JOBS_IN_REPORT)
        with suppress(NotFound):  # Its worker is still starting.
            learning = await status(connection, agent)
        labelled, definition = (
            await labels.labelled(connection, agent),
            await agents.registered(connection, agent),
        )
        checked_at = await browsing.drift_checked_at(connection, agent)
    return {
        "period": key,
        "jobs": sum(each.jobs for each in intervals),
        "cost": sum(each.cost_usd for each in intervals),
        "steps": {source: sum(each.steps[source] for each in intervals) for source in charts.SOURCES},
        "shares": charts.shares(intervals, period, since),
        "costs": charts.costs(intervals, period, since),
        "report": report,
        "learning": learning,
        "checked_at": checked_at,
        "calibration": await asyncio.to_thread(_calibration, labelled, learning)
        if learning and labelled
        else None,
        "tools": list(definition.tools) if definition else [],
    }


@router.get("/overview")
async def show_overview(
    visit: Visitor, agent: str | None = None, period: Literal["1h", "24h", "7d", "30d", "1y"] | None = None
) -> Response:
    name, names = await visit.agents(agent)
    values = await _figures(visit, name, period) if name else {"tools": []}
    return await visit.page(
        "overview", agent=name, agents=names, periods=_PERIODS, labels_to_plot=_LABELS_TO_PLOT, **values
    )


def _back(visit: Visit) -> Response:
    return go_to(visit.request, address("/overview", agent=visit.field("agent")))


def _switch(visit: Visit) -> control.Switch:
    """`what` is `everything`, `system1`, or `tool:` and a name. With no `tenant`, an operator means all."""
    what = visit.form.get("what", "")
    tool = what.removeprefix("tool:") if what.startswith("tool:") else None
    if tool is None and what not in ("everything", "system1"):
        raise InvalidRequest("The form does not say what to halt or resume. Choose it, and try again.")
    return control.Switch(tenant=visit.field("tenant"), tool=tool, system1=what == "system1")


@router.post("/overview/halt")
async def halt(visit: Visitor) -> Response:
    await control.halt(_switch(visit), visit.who, visit.service)
    return _back(visit)


@router.post("/overview/resume")
async def resume(visit: Visitor) -> Response:
    await control.resume(_switch(visit), visit.who, visit.service)
    return _back(visit)


@router.post("/overview/models")
async def manage_models(visit: Visitor) -> Response:
    action, agent = visit.field("action"), visit.field("agent")
    simple = {"retrain": promotion.retrain, "rollback": promotion.roll_back, "check": promotion.check_drift}
    if action in simple:
        await simple[action](promotion.ForAgent(agent=agent), visit.who, visit.service)
    elif action in ("promote", "canary"):
        wanted = promotion.Promotion(agent=agent, canary=0.1 if action == "canary" else None)
        await promotion.promote(wanted, visit.who, visit.service)
    else:
        raise InvalidRequest("The form does not say what to do. Use one of its buttons.")
    return _back(visit)
