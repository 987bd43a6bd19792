"""The inbox: what waits for a person, and their answers."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query, Response

from twogear.api.console import forms, timeline
from twogear.api.console.pages import by_script, go_to, page_router
from twogear.api.console.text import segment
from twogear.api.console.visit import Visit, Visitor
from twogear.api.console.words import say
from twogear.api.native.jobs import NewAnswer, answer_item
from twogear.api.service import reply
from twogear.engine.errors import InvalidRequest
from twogear.engine.job.commands import JobRef
from twogear.engine.spec.catalog import Definition, Tool
from twogear.schemas.api import Item
from twogear.store import browsing, inbox, jobs, links
from twogear.store.database import Connection

router = page_router()

_PAGE = 20
_RECORDS_READ = 40
_STEPS_SHOWN = 5


@dataclass(frozen=True)
class Card:
    item: Item
    definition: Definition
    tool: Tool | None
    """The call's, or for an escalation the one whose form is shown."""
    fields: list[forms.Field]
    start: timeline.Entry
    recent: list[timeline.Entry]
    has_earlier: bool
    not_by: list[str]

    @property
    def guesses(self) -> list[tuple[str, float]]:
        return [(each.tool, each.probability) for each in self.item.candidates or ()][:3]


async def _definition(visit: Visit, connection: Connection, ref: JobRef) -> Definition:
    version = await browsing.pinned_version(connection, ref.uid)
    assert version is not None  # A job asks nothing before it is pinned.
    return await visit.service.versions.definition(connection, version)


def _fields(tool: Tool | None, item: Item) -> list[forms.Field]:
    return forms.fields_of(tool.descriptor.input_schema, item.args or {}) if tool else []


async def _card(visit: Visit, connection: Connection, item: Item, chosen: str | None = None) -> Card:
    ref = await jobs.find(connection, item.job)
    definition, (_, length) = await _definition(visit, connection, ref), await jobs.progress(connection, ref)
    first = max(0, length - _RECORDS_READ)
    read = timeline.entries(await links.page(connection, ref.uid, first, timeline.LARGEST_CONTENT))
    start = read if first == 0 else timeline.entries((await links.page(connection, ref.uid, 0, 2**15))[:1])
    steps = [each for each in read if each.is_news]
    asked = next((each.link.data for each in reversed(read) if each.link.kind == "asked"), {})
    likeliest = item.candidates[0].tool if item.candidates else next(iter(definition.tools), "")
    tool = definition.tools.get(item.tool or chosen or likeliest)
    has_earlier = first > 0 or len(steps) > _STEPS_SHOWN
    return Card(
        item,
        definition,
        tool,
        _fields(tool, item),
        start[0],
        steps[-_STEPS_SHOWN:],
        has_earlier,
        asked.get("not_by", []),
    )


def _outcome(entry: inbox.Entry) -> str:
    return say(entry.outcome, "outcome") + (f" by {entry.decided_by}" if entry.decided_by else "")


@router.get("/")
async def show_inbox(visit: Visitor, after: str | None = None) -> Response:
    async with visit.service.database.transaction(visit.who.tenant, "snapshot") as connection:
        items = [Item(**item) for item in await inbox.pending(connection, after=after, limit=_PAGE + 1)]
        cards = [await _card(visit, connection, item) for item in items[:_PAGE]]
    return await visit.page("inbox", cards=cards, after=after, more=len(items) > _PAGE, alone=False)


@router.get("/inbox/changes")
async def changes(
    visit: Visitor,
    shown: Annotated[list[str], Query(default_factory=list, max_length=2 * _PAGE)],
    after: str | None = None,
    add: bool = False,
) -> Response:
    """How many items wait, which of those `shown` are decided, and with `add` the cards that follow them."""
    async with visit.service.database.transaction(visit.who.tenant, "snapshot") as connection:
        entries = {item: await inbox.entry(connection, item) for item in shown}
        decided = {item: _outcome(entry) for item, entry in entries.items() if entry.outcome}
        pending = await inbox.pending(connection, after=after, limit=_PAGE) if add else []
        new = [Item(**item) for item in pending if item["id"] not in entries]
        cards = [await _card(visit, connection, item) for item in new]
        waiting = await browsing.waiting(connection)
    return reply({"waiting": waiting, "decided": decided, "cards": visit.part("cards", cards=cards)})


@router.get("/inbox/{item_id}")
async def show_item(item_id: str, visit: Visitor, tool: str | None = None) -> Response:
    async with visit.service.database.transaction(visit.who.tenant, "snapshot") as connection:
        entry = await inbox.entry(connection, item_id)
        if entry.outcome:
            return go_to(visit.request, f"/jobs/{segment((await jobs.view(connection, entry.job))['id'])}")
        (item,) = await inbox.pending(connection, item=item_id)
        card = await _card(visit, connection, Item(**item), tool)
    return await visit.page("inbox", cards=[card], after=None, more=False, alone=True)


async def _arguments(visit: Visit, item_id: str) -> dict[str, Any] | None:
    """What was typed into a tool's form. None if the item no longer waits, which its answer will say."""
    async with visit.service.database.transaction(visit.who.tenant, "snapshot") as connection:
        ref = (await inbox.entry(connection, item_id)).job
        for found in await inbox.pending(connection, item=item_id):
            item, tools = Item(**found), (await _definition(visit, connection, ref)).tools
            return forms.changes(_fields(tools.get(item.tool or visit.field("tool") or ""), item), visit.form)
    return None


async def _answer(visit: Visit, item_id: str) -> NewAnswer:
    """Each button sends the whole form, and takes from it only what it stands for."""
    button = visit.field("action")
    given: dict[str, Any] = {"action": button, "reason": visit.field("reason")}
    if button == "edit":
        given |= {"action": "approve", "args": await _arguments(visit, item_id)}
        if given["args"] == {}:
            raise InvalidRequest(
                "Nothing is changed. Change a value, or close the editor to approve the call."
            )
    elif button == "approve" and (changed := await _arguments(visit, item_id)):
        raise InvalidRequest(
            f"You have changed {', '.join(changed)} in the editor, so nothing was approved. "
            "Open it and approve with the changes, or load the page again to drop them."
        )
    elif button == "call":
        given |= {"action": "answer", "tool": visit.field("tool"), "args": await _arguments(visit, item_id)}
    elif button == "answer":
        given["text"] = visit.field("text")
    elif button == "done" and (result := visit.field("result")):
        given["result"] = forms.parse_json(result, 'The result is not JSON. Write it like {"paid": 1900}.')
    return NewAnswer(**given)


@router.post("/inbox/{item_id}")
async def answer(item_id: str, visit: Visitor) -> Response:
    await answer_item(item_id, await _answer(visit, item_id), visit.who, visit.service)
    if not by_script(visit.request):
        return go_to(visit.request, "/")
    async with visit.service.transaction(visit.who) as connection:
        outcome = _outcome(await inbox.entry(connection, item_id))
    return reply({"outcome": f"{outcome}, with changes" if visit.field("action") == "edit" else outcome})
