"""The inbox: a list of what waits for a person, the open card, and their answers."""

from typing import Annotated, Any, Literal, get_args

from fastapi import Depends, Query, Response

from twogear.api.console import cards, forms
from twogear.api.console.pages import address, go_to, page_router
from twogear.api.console.text import segment
from twogear.api.console.visit import Visit, Visitor
from twogear.api.native.jobs import NewAnswer, answer_item
from twogear.engine.errors import Conflict, InvalidRequest
from twogear.engine.invisible import exact_json
from twogear.engine.job.records import ItemKind
from twogear.store.reporting import calls, waiting

router = page_router()

_PAGE = 25
_QUERY = ("show", "kind", "tool", "q", "order", "after")


async def _filter(
    visit: Visitor,
    show: Literal["mine", "all", ""] = "",
    kind: ItemKind | Literal[""] = "",
    tool: str = "",
    q: Annotated[str, Query(max_length=200)] = "",
) -> waiting.Filter:
    everyones = show == "all" or visit.who.only is not None
    return waiting.Filter(None if everyones else visit.who, kind or None, tool or None, q.strip())


Wanted = Annotated[waiting.Filter, Depends(_filter)]


async def _page(visit: Visit, wanted: waiting.Filter, item_id: str | None, **choices: Any) -> Response:
    query = visit.query(*_QUERY)
    order: waiting.Order = "expiry" if query["order"] == "expiry" else "oldest"
    async with visit.snapshot() as connection:
        items = await waiting.page(connection, wanted, order, query["after"] or None, _PAGE + 1)
        is_whole = len(items) <= _PAGE and not query["after"]
        matching = len(items) if is_whole else await waiting.count(connection, wanted)
        others = 0 if items or any(query.values()) else await waiting.count(connection, waiting.Filter())
        opened = item_id or (items[0].id if items else None)
        card = await cards.card(visit, connection, opened, **choices) if opened else None
        sequel = await cards.card(visit, connection, card.sequel) if card and card.sequel else None
        tools = await calls.tools(connection, "waiting_items")
    return await visit.page(
        "inbox",
        items=items[:_PAGE],
        more=len(items) > _PAGE,
        matching=matching,
        others=others,
        card=card,
        sequel=sequel,
        chosen=item_id is not None,
        everyones=wanted.decider is None,
        query=query,
        kinds=get_args(ItemKind),
        tools=tools,
    )


@router.get("/")
@router.get("/inbox")
async def show_inbox(visit: Visitor, wanted: Wanted) -> Response:
    return await _page(visit, wanted, None)


@router.get("/inbox/{item_id}")
async def show_item(item_id: str, visit: Visitor, wanted: Wanted, call: str | None = None) -> Response:
    """`call` is the tool whose form an escalation shows."""
    return await _page(visit, wanted, item_id, chosen=call)


@router.post("/inbox/{item_id}")
async def answer(item_id: str, visit: Visitor, wanted: Wanted) -> Response:
    """Each button sends the whole form, and takes from it only what it stands for."""
    button = visit.field("action")
    async with visit.snapshot() as connection:
        card = await cards.card(visit, connection, item_id, chosen=visit.field("tool"))
    if card.decision:
        raise Conflict(f"This is already decided, so your answer changed nothing. {card.decision.words}.")
    typed = button in ("draft", "edit", "approve", "call")
    changes = forms.changes(card.fields, visit.form) if typed else None
    given: dict[str, Any] = {"action": button, "reason": visit.field("reason")}
    if button in ("draft", "edit"):
        given |= {"action": "approve", "args": changes}
        if changes == {}:
            raise InvalidRequest(
                "Nothing is changed. Change a value, or close the editor to approve the call."
            )
        draft = await cards.draft(visit, card, changes) if changes else None
        if draft and (button, visit.field("shown")) != ("edit", draft.digest):
            return await _page(visit, wanted, item_id, edit=draft)
    elif button == "approve" and changes:
        raise InvalidRequest(
            f"You have changed {', '.join(changes)} in the editor, so nothing was approved. "
            "Open it and approve with the changes, or load the page again to drop them."
        )
    elif button == "call":
        given |= {"action": "answer", "tool": visit.field("tool"), "args": changes}
    elif button == "answer" and card.answer_fields:
        given["text"] = exact_json(forms.changes(card.answer_fields, visit.form))
    elif button == "answer":
        given["text"] = visit.field("text")
    elif button == "done" and (result := visit.field("result")):
        given["result"] = forms.parse_json(result, 'The result cannot be read. Write it like {"paid": 1900}.')
    if given["action"] == "approve" and not set(card.told) <= set(visit.form.get("told", "").split()):
        raise InvalidRequest(
            "An identical call has come up since this card was shown, so nothing was approved. "
            "Read the warning on the card, and then decide."
        )
    if button != "reject" and (visit.field("heard") or "0") != str(card.last_message):
        raise InvalidRequest(
            "A message has come since this card was shown, so nothing was sent. "
            "Read it on the card, and then decide."
        )
    await answer_item(item_id, NewAnswer(**given), visit.who, visit.service)
    return go_to(visit.request, address(f"/inbox/{segment(item_id)}", **visit.query(*_QUERY)))


@router.get("/live")
async def show_header(visit: Visitor) -> Response:
    """For pages on which only the badge and the banner change."""
    return await visit.page("page", section=None)
