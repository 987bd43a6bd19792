"""Labelling decisions."""

from fastapi import Response

from twogear.api.console.pages import by_script, go_to, page_router
from twogear.api.console.timeline import call_text
from twogear.api.console.visit import Visit, Visitor
from twogear.api.native.review import NewLabel, ReviewRequest, give_label, may_review, offer
from twogear.engine.errors import InvalidRequest
from twogear.schemas.learning import ReviewItem
from twogear.store import agents, labels

router = page_router()


async def _page(visit: Visit, named: str | None, items: list[ReviewItem] | None) -> Response:
    agent, names = await visit.agents(named)
    async with visit.service.transaction(visit.who) as connection:
        definition = await agents.registered(connection, agent) if agent else None
        given = await labels.count(connection, agent) if agent else 0
    return await visit.page(
        "review",
        agent=agent,
        agents=names,
        items=items,
        tools=definition.tools if definition else {},
        labels=given,
        allowed=may_review(visit.who),
        call_text=call_text,
    )


@router.get("/review")
async def show_review(visit: Visitor, agent: str | None = None) -> Response:
    """Drawing the sample changes it, so this page only asks for the decisions."""
    return await _page(visit, agent, None)


@router.post("/review")
async def draw(visit: Visitor) -> Response:
    agent = visit.field("agent")
    return await _page(visit, agent, await offer(ReviewRequest(agent=agent), visit.who, visit.service))


@router.post("/review/{decision}")
async def label(decision: str, visit: Visitor) -> Response:
    """`tool` is empty for "no tool". Without it, the label is what was typed as `other`."""
    tool = visit.form.get("tool", visit.field("other"))
    if tool is None:
        raise InvalidRequest("No tool is named. Type a tool's name, or choose one of the answers above.")
    stored = await give_label(NewLabel(id=decision, tool=tool.strip() or None), visit.who, visit.service)
    return stored if by_script(visit.request) else go_to(visit.request, "/review")
