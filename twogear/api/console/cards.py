"""An inbox item as a card: what will happen, why it stopped, and once it is decided, what came of it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from twogear.api.console import forms, timeline
from twogear.api.console.visit import Visit
from twogear.api.console.words import plain, say
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.canonical import version_of
from twogear.engine.errors import InvalidRequest
from twogear.engine.spec.catalog import Definition, Tool
from twogear.schemas.api import Item
from twogear.store import inbox, links
from twogear.store.database import Connection
from twogear.store.reporting import calls, search, waiting

_RECORDS_READ = 40
_STEPS_SHOWN = 5


@dataclass(frozen=True)
class Draft:
    """An edit that is shown back to its author, and is not yet sent."""

    args: dict[str, Any]
    summary: str | None
    note: str | None
    typing: dict[str, str]

    @property
    def digest(self) -> str:
        return version_of([self.args, self.summary])


@dataclass(frozen=True)
class Decision:
    action: str
    words: str
    args: dict[str, Any] | None
    """As they were approved, if they were edited."""
    outcome: str | None
    """Of the call."""
    since: list[timeline.Entry]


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
    has_called: bool
    """Whether a person has just answered this job's last escalation with a call."""
    excluded: str | None
    """Why the viewer may not release it, though they have its role."""
    edit: Draft | None
    decision: Decision | None
    sequel: str | None
    """The item that the job has come to wait on since this one was decided."""
    summary: str | None = None
    quorum: str | None = None
    duplicates: tuple[Any, ...] = ()

    @property
    def guesses(self) -> list[tuple[str, float]]:
        guessed = () if self.has_called else self.item.candidates or ()
        return [(each.tool, each.probability) for each in guessed][:3]

    @property
    def goal(self) -> str | None:
        return self.item.goal or self.start.content.get("goal")

    @property
    def started_by(self) -> str:
        return str(self.start.link.data.get("by"))

    @property
    def why(self) -> str:
        if self.item.kind == "approval":
            return plain(self.item.message or "")
        if self.item.kind == "unknown_outcome":
            return "The call was sent, and no clear answer came back."
        if self.has_called:
            return "The call is made, and its result is below. The job needs a final answer."
        return say(self.item.reason, "reason") + "."


async def _decision(connection: Connection, entry: inbox.Entry, item: Item) -> Decision:
    read = timeline.entries(
        await links.page(connection, entry.job.uid, entry.seq + 1, timeline.LARGEST_CONTENT)
    )
    read = list(takewhile(lambda each: each.link.kind != "asked", read))
    edit = next((each.content.get("args") for each in read if each.link.kind == "answered"), None)
    words = say(entry.outcome, "outcome") + (f" by {entry.decided_by}" if entry.decided_by else "")
    of_call = item.step is not None and item.kind in ("approval", "unknown_outcome")
    return Decision(
        entry.outcome or "",
        words if edit is None else f"{words}, with changes",
        edit,
        await calls.outcome(connection, entry.job.uid, item.step or 0) if of_call else None,
        [each for each in read if each.is_news and each.link.kind not in ("answered", "expired")][
            :_STEPS_SHOWN
        ],
    )


async def card(
    visit: Visit,
    connection: Connection,
    item_id: str,
    *,
    chosen: str | None = None,
    edit: Draft | None = None,
) -> Card:
    entry, item = await inbox.entry(connection, item_id), await waiting.item(connection, item_id)
    uid, first = entry.job.uid, max(0, entry.seq - _RECORDS_READ)
    version = await search.pinned_version(connection, uid)
    assert version is not None  # A job asks nothing before it is pinned.
    definition = await visit.service.versions.definition(connection, version)
    read = timeline.entries(
        (await links.page(connection, uid, first, timeline.LARGEST_CONTENT))[: entry.seq - first + 1]
    )
    start = read if first == 0 else timeline.entries((await links.page(connection, uid, 0, 2**15))[:1])
    steps = [each for each in read if each.is_news]
    decided = [
        each.link.data
        for each in read
        if each.link.kind == "decision" and each.link.data["output"] == "calls"
    ]
    has_called = item.kind == "escalation" and bool(decided) and decided[-1]["source"] == "human"
    offered = [each.tool for each in item.candidates or ()] + list(definition.tools)
    likeliest = next((name for name in offered if not (has_called and name == decided[-1]["tool"])), "")
    tool = definition.tools.get(item.tool or chosen or likeliest)
    own = visit.who.name in read[-1].link.data.get("not_by", ()) and not visit.who.local
    later = await inbox.pending(connection, jobs=[uid]) if entry.outcome else []
    return Card(
        item,
        definition,
        tool,
        forms.fields_of(tool.descriptor.input_schema, item.args or {}) if tool else [],
        start[0],
        steps[-_STEPS_SHOWN:],
        has_earlier=first > 0 or len(steps) > _STEPS_SHOWN,
        has_called=has_called,
        excluded="You asked for this call, so someone else has to approve it." if own else None,
        edit=edit,
        decision=await _decision(connection, entry, item) if entry.outcome else None,
        sequel=later[0]["id"] if later else None,
    )


async def draft(visit: Visit, card: Card, changes: dict[str, Any]) -> Draft:
    assert card.tool is not None
    args = {
        name: value
        for name, value in ((card.item.args or {}) | changes).items()
        if value is not None or name not in changes
    }
    if fault := argument_fault(args, card.tool.descriptor.input_schema):
        raise InvalidRequest(f"The tool would refuse this: {fault}. Correct it; the item still waits.")
    return Draft(args, None, None, visit.form)
