"""What System 1 has learned, its models, and the labels that teach it."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import Query, Response

from twogear.api.console.pages import address, by_script, go_to, page_router
from twogear.api.console.visit import Visit, Visitor
from twogear.api.native import promotion, review
from twogear.engine.errors import InvalidRequest, NotFound
from twogear.learning import charts
from twogear.learning.status import status
from twogear.schemas.learning import Learning, ReviewItem
from twogear.store import agents
from twogear.store.learning import labels

router = page_router()

_CANARY = 0.1


async def _page(visit: Visit, template: str, named: str | None, **values: Any) -> Response:
    agent, names = await visit.agents(named)
    async with visit.snapshot() as connection:
        definition = await agents.registered(connection, agent) if agent else None
    tools, may_label = definition.tools if definition else {}, review.may_review(visit.who)
    return await visit.page(template, agent=agent, agents=names, tools=tools, may_label=may_label, **values)


def _coverage(learning: Learning | None) -> charts.Chart | None:
    """The dot counts only calls that went ahead."""
    if not (learning and (model := learning.champion) and model.curve):
        return None
    checked = model.live_error
    actual = (
        (model.routes / model.decisions, checked.wrong / checked.labelled)
        if checked and model.routes
        else None
    )
    return charts.coverage(
        sorted((each.coverage, each.error) for each in model.curve), actual, learning.max_error
    )


@router.get("/learning")
async def show_learning(visit: Visitor, agent: str | None = None) -> Response:
    name, learning = (await visit.agents(agent))[0], None
    if name:
        with suppress(NotFound):  # Its worker is still starting.
            async with visit.snapshot() as connection:
                learning = await status(connection, name)
    return await _page(
        visit, "learning", name, learning=learning, coverage=_coverage(learning), canary=_CANARY
    )


@router.post("/learning")
async def manage_models(visit: Visitor) -> Response:
    """`model` is the one that the page showed. If it no longer holds that place, nothing is changed."""
    action, agent, caller = visit.field("action"), visit.field("agent"), (visit.who, visit.service)
    if action == "retrain":
        await promotion.retrain(promotion.Retraining(agent=agent, wait=False), *caller)
    elif action == "check":
        await promotion.check_drift(promotion.ForAgent(agent=agent), *caller)
    elif action in ("promote", "canary") and (model := visit.field("challenger")):
        share = _CANARY if action == "canary" else None
        await promotion.promote(promotion.Promotion(agent=agent, model=model, canary=share), *caller)
    elif action == "rollback" and (model := visit.field("withdrawn")):
        await promotion.roll_back(promotion.Rollback(agent=agent, model=model), *caller)
    else:
        raise InvalidRequest(
            "The form does not say what to do. Load the page again, and use one of its buttons."
        )
    return go_to(visit.request, address("/learning", agent=agent))


async def _review(visit: Visit, named: str | None, items: list[ReviewItem] | None) -> Response:
    agent, _ = await visit.agents(named)
    async with visit.snapshot() as connection:
        given = await labels.count(connection, agent) if agent else 0
    return await _page(visit, "review", agent, items=items, labels=given)


@router.get("/review")
async def show_review(visit: Visitor, agent: str | None = None) -> Response:
    """Drawing decisions reserves them for this reviewer, so this page only asks for them."""
    return await _review(visit, agent, None)


@router.post("/review")
async def draw(visit: Visitor) -> Response:
    agent = visit.field("agent")
    return await _review(
        visit, agent, await review.offer(review.ReviewRequest(agent=agent), visit.who, visit.service)
    )


@router.post("/review/{decision}")
async def label(decision: str, visit: Visitor) -> Response:
    """`tool` is empty for "no tool". Without it, the label is what was typed as `other`."""
    tool = visit.form.get("tool", visit.field("other"))
    if tool is None:
        raise InvalidRequest("No tool is named. Type a tool's name, or choose one of the answers above.")
    stored = await review.give_label(
        review.NewLabel(id=decision, tool=tool.strip() or None), visit.who, visit.service
    )
    return stored if by_script(visit.request) else go_to(visit.request, "/review")


@router.get("/labels")
async def list_labels(
    visit: Visitor,
    agent: str | None = None,
    tool: str = "",
    by: Literal["people", "planner", ""] = "",
    before: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
) -> Response:
    name, found = (await visit.agents(agent))[0], None
    if name and review.may_review(visit.who):
        found = await review.label_page(visit.who, visit.service, name, tool or None, by or None, before)
    return await _page(visit, "labels", name, found=found, query=visit.query("tool", "by", "before"))


@router.post("/labels/{decision}")
async def correct(decision: str, visit: Visitor) -> Response:
    """`was` is the label that the page showed."""
    new = review.NewLabel(id=decision, tool=visit.field("tool"), replace=True, was=visit.form.get("was", ""))
    await review.give_label(new, visit.who, visit.service)
    return go_to(visit.request, address("/labels", **visit.query("agent", "tool", "by", "before")))
