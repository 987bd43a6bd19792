"""An inbox item as a card: what will happen, why it stopped, and once it is decided, what came of it."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from twogear.api.console import forms
from twogear.api.console.visit import Visit
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.audit.describe import Entry, entries
from twogear.engine.audit.words import plain, say
from twogear.engine.canonical import version_of
from twogear.engine.errors import Conflict, InvalidRequest
from twogear.engine.job.answers import summary_after
from twogear.engine.job.records import (
    Answered,
    Asked,
    CallResult,
    Decided,
    Expired,
    Judged,
    Started,
    Steered,
    WaitEnded,
)
from twogear.engine.spec.catalog import Definition, Tool
from twogear.schemas.api import Item, Job
from twogear.store import inbox, links
from twogear.store.database import Connection
from twogear.store.reporting import calls, search

LARGEST_CONTENT = 256 * 2**10
"""Larger contents are left in the database. The signed export has them."""
_ASKED_AGAIN = (
    "What this would do has to be looked up first. You are shown that, and asked again, before it runs."
)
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
    summary: str | None
    outcome: str | None
    """Of the call."""
    since: list[Entry]


@dataclass(frozen=True)
class Card:
    item: Item
    definition: Definition
    tool: Tool | None
    """The call's, or for an escalation the one whose form is shown."""
    fields: list[forms.Field]
    output: dict[str, Any] | None
    """The schema that a final answer has to fit."""
    job: dict[str, Any]
    start: Started | None
    messages: list[Entry]
    """From the job's users, up to the decision."""
    seq: int
    """Of the record that first asked. An approval is asked again after each message."""
    undoes: bool
    """Whether the call undoes one of the job's writes."""
    before: Job | None
    """In its conversation."""
    recent: list[Entry]
    has_earlier: bool
    has_called: bool
    """Whether a person has just answered this job's last escalation with a call."""
    guesses: list[tuple[str, float]]
    """System 1's, unless a call has been tried since."""
    excluded: str | None
    """Why the viewer may not release it, though they have its role."""
    edit: Draft | None
    decision: Decision | None
    sequel: str | None
    """The item that the job has come to wait on since this one was decided."""
    summary: str | None
    """Of the call as it was approved, once it is."""
    roles: list[str]
    """The viewer needs one of these, if there are any."""
    lacks_role: bool

    @property
    def answer_fields(self) -> list[forms.Field]:
        return forms.answer_fields(self.output)

    @property
    def told(self) -> list[str]:
        """Stands for the identical calls that the card shows."""
        return [version_of(dict(each)) for each in self.item.identical]

    @property
    def last_message(self) -> int:
        return self.messages[-1].link.seq if self.messages else 0

    @property
    def is_overtaken(self) -> bool:
        return self.last_message > self.seq

    @property
    def message(self) -> str:
        """Without its note of an identical call, which the card shows live."""
        message = self.item.message or ""
        return message.rpartition(". An identical call ")[0] if self.item.identical else message

    @property
    def why(self) -> str:
        if self.item.kind == "approval":
            return plain(self.message)
        if self.item.kind == "unknown_outcome":
            return "The call was sent, and no clear answer came back."
        if self.has_called:
            return "The call is made, and its result is below. The job needs a final answer."
        return say(self.item.reason, "reason") + "."


def _is_news(entry: Entry) -> bool:
    """To someone who decides an item. A call's result implies that a playbook made it and the gate let it."""
    match entry.record:
        case (
            Started()
            | Asked()
            | Steered()
            | WaitEnded(outcome="event")
            | Decided(output="step")
            | Decided(purpose="preview")
        ):
            return False
        case Judged(outcome="allow" | "approval"):
            return False
    return not entry.says.routine


def _exclusion(item: Item, name: str) -> str | None:
    if name in item.approved_by:
        return "You have approved this. It waits for someone else."
    return "You asked for this call, so someone else has to approve it." if name in item.not_by else None


async def _read(connection: Connection, uid: str, start: int, count: int | None = None) -> list[Entry]:
    return list(entries((await links.page(connection, uid, start, LARGEST_CONTENT))[:count]))


async def _decision(connection: Connection, entry: inbox.Entry, item: Item, read: list[Entry]) -> Decision:
    read = list(takewhile(lambda each: not isinstance(each.record, Asked), read))
    answers = [each for each in read if isinstance(each.record, Answered | Expired)]
    edits = [each.record for each in answers if isinstance(each.record, Answered) and each.record.edited]
    of_call = item.step is not None and item.kind in ("approval", "unknown_outcome")
    words = answers[0].says.title if answers else say(entry.outcome, "outcome")
    if item.approved_by and entry.outcome == "approve" and not edits:
        words = f"Approved by {', '.join(item.approved_by)} and {entry.decided_by}"
    return Decision(
        entry.outcome or "",
        words,
        edits[0].args if edits else None,
        edits[0].summary if edits else item.summary,
        await calls.outcome(connection, entry.job.uid, item.step or 0) if of_call else None,
        [each for each in read if _is_news(each) and each not in answers][:_STEPS_SHOWN],
    )


async def card(
    visit: Visit,
    connection: Connection,
    item_id: str,
    *,
    chosen: str | None = None,
    edit: Draft | None = None,
) -> Card:
    entry = await inbox.entry(connection, item_id)
    item = Item(**(await inbox.pending(connection, item=item_id, decided=True))[0])
    uid, first = entry.job.uid, max(0, entry.seq - _RECORDS_READ)
    version = await search.pinned_version(connection, uid)
    assert version is not None  # A job asks nothing before it is pinned.
    definition = await visit.service.versions.definition(connection, version)
    read = await _read(connection, uid, first, entry.seq - first + 1)
    start = (read if first == 0 else await _read(connection, uid, 0, 1))[0].record
    # A preview often repeats a read that the job has just made.
    steps = list({(it.says.title, it.says.quote, *it.says.calls): it for it in read if _is_news(it)}.values())
    proposals = [it for each in read if isinstance(it := each.record, Decided) and it.output == "calls"]
    called = proposals[-1] if item.kind == "escalation" and proposals else None
    tried = [call.tool for call in called.calls] if called else []
    succeeded = any(isinstance(each.record, CallResult) and each.record.outcome == "ok" for each in read[-5:])
    likely = [each for each in item.candidates or () if each.probability >= 0.01]
    offered = [*(each.tool for each in item.candidates or ()), *definition.tools]
    tool = definition.tools.get(
        item.tool or chosen or next((name for name in offered if name not in tried), "")
    )
    terms = [it.terms for each in read if isinstance(it := each.record, Judged) and it.terms]
    others = (
        [each.role for each in terms[-1].quorums if each.role] if terms and item.kind == "approval" else []
    )
    since = await _read(connection, uid, entry.seq + 1)
    meanwhile = takewhile(lambda each: not isinstance(each.record, Answered | Expired | Asked), since)
    decision = await _decision(connection, entry, item, since) if entry.outcome else None
    roles = list(dict.fromkeys([item.role, *others])) if item.role else []
    later = await inbox.pending(connection, jobs=[uid]) if entry.outcome else []
    state = (
        await search.state_of(connection, entry.job) if item.kind == "escalation" and not decision else None
    )
    decisions = [it for each in read if isinstance(it := each.record, Decided) and it.purpose != "preview"]
    askings = [each.link.seq for each in read if isinstance(it := each.record, Asked) and it.item == item.id]
    return Card(
        item,
        definition,
        tool,
        forms.fields_of(tool.descriptor.input_schema, item.args or {}) if tool else [],
        state.output_schema(definition) if state else None,
        (await search.named(connection, item.job))[0],
        start if isinstance(start, Started) else None,
        [each for each in (*read, *meanwhile) if isinstance(each.record, Steered)],
        next(iter(askings), entry.seq),
        bool(decisions) and decisions[-1].purpose == "undo",
        await search.turn_before(connection, entry.job),
        steps[-_STEPS_SHOWN:],
        has_earlier=first > 0 or len(steps) > _STEPS_SHOWN,
        has_called=bool(called and called.by and succeeded),
        guesses=[] if called else [(each.tool, each.probability) for each in likely][:3],
        excluded=_exclusion(item, visit.who.name),
        edit=edit,
        decision=decision,
        summary=decision.summary if decision else item.summary,
        roles=roles,
        lacks_role=bool(roles) and not any(map(visit.who.has, roles)),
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
    ref = await visit.service.job(visit.who, card.item.job)
    async with visit.service.journal.edit(ref, by_workflow=False) as edit:
        state = edit.job.state
        if not (state.item and state.item.id == card.item.id):
            raise Conflict("Someone else has just decided this, so your change was not sent.")
        summary = summary_after(state, card.definition, changes)
    is_unsure = summary is None and card.tool.rules.preview is not None
    return Draft(args, summary, _ASKED_AGAIN if is_unsure else None, visit.form)
