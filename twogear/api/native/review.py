"""Routes for reviewing decisions, and for the labels that come of it."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field

from twogear.api.guards import ExactJson
from twogear.api.native.jobs import Body
from twogear.api.service import Caller, Service, Shared, reply, storable_name
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.audit import register
from twogear.engine.errors import Conflict, InvalidRequest, NotFound
from twogear.engine.job.commands import JobRef
from twogear.engine.policy.roles import ADMIN, Principal
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.fields import Name
from twogear.engine.templates import excerpt
from twogear.learning import assessment, evidence, review, rows
from twogear.schemas.learning import Label, LabelExport, LabelPage, ReviewItem, Why
from twogear.schemas.system1 import AgentState, Candidate
from twogear.store import agents, jobs, links
from twogear.store.database import Connection
from twogear.store.learning import decisions, labels, predictions, rollouts
from twogear.store.learning.decisions import Observed
from twogear.store.learning.labels import Labelling, StoredLabel
from twogear.system1.data.toolsfile import entry_of

router = APIRouter(route_class=ExactJson)

REVIEWER = "reviewer"
_SHOWN_CHARACTERS = 600

Count = Annotated[int, Field(ge=0, le=500)]


class ReviewRequest(Body):
    agent: Name | None = None
    useful: Count = 15
    sample: Count = 5


class NewLabel(Body):
    id: Annotated[str, Field(max_length=220), AfterValidator(storable_name)]
    """A review item's id, or a job's for its first decision."""
    tool: str | None
    args: dict[str, Any] | None = None
    replace: bool = False
    """Whether it may replace a different label of another person's."""
    was: str | None = None
    """The label's tool as the caller saw it, empty for none. If it has changed since, nothing is stored."""


def may_review(who: Principal) -> bool:
    return who.has(ADMIN) or who.has(REVIEWER)


def _require_reviewer(who: Principal, to: str) -> None:
    if not may_review(who):
        who.require(REVIEWER, to)


async def _definition(connection: Connection, agent: str) -> Definition:
    definition = await agents.registered(connection, agent)
    if definition is None:
        raise NotFound(f"No worker has registered {agent!r} yet. Run a job, or start a worker.")
    return definition


def _item(seen: Observed, why: Why, state: AgentState) -> ReviewItem:
    source, tool = seen.decision.suggestion
    events = [
        event.model_copy(update={"text": event.text and excerpt(event.text, _SHOWN_CHARACTERS)})
        for event in state.recent_events
    ]
    return ReviewItem(
        id=seen.id,
        job=seen.job,
        why=why,
        goal=state.objective,
        events=events,
        suggested=tool,
        suggested_by=source,
        candidates=[
            Candidate(tool=each.tool, probability=each.probability)
            for each in seen.decision.record.candidates or ()
        ],
        signals=sorted(seen.decision.signals),
    )


@router.post("/review", response_model=list[ReviewItem])
async def offer_decisions(wanted: ReviewRequest, who: Caller, service: Shared) -> Response:
    """Decisions to label: a random sample of System 1's calls, then the most useful. A POST, since it draws."""
    return reply(await offer(wanted, who, service))


async def offer(wanted: ReviewRequest, who: Principal, service: Service) -> list[ReviewItem]:
    _require_reviewer(who, "review decisions")
    agent = await service.agent(wanted.agent)
    async with service.transaction(who) as connection:
        # Under this lock, so that two reviewers who ask at once get different decisions.
        acting = (await rollouts.standing(connection, agent, to_change=True)).shares
        others = await decisions.leased_to_others(connection, who.name)
        recent = await decisions.observed(connection, agent)
        uids = list({each.uid for each in recent})
        given, drawn = await labels.of_jobs(connection, uids), await decisions.drawn(connection, uids)
        free = [each for each in recent if each.key not in others]
        new, sample = review.draw_sample(free, drawn, given, acting, wanted.sample)
        chosen: list[tuple[Observed, Why]] = [(each, "sample") for each in sample]
        by_people = {key: tool for key, (tool, by_planner) in given.items() if not by_planner}
        offered = others | {each.key for each in sample}
        chosen += await asyncio.to_thread(review.most_useful, recent, by_people, offered, wanted.useful)
        await decisions.lease(connection, who.name, [each for each, _ in chosen])
        await decisions.draw(connection, agent, new)
        changed = any(each.key in given for each in new) and await assessment.reassess(connection, agent)
    if changed:
        await asyncio.sleep(IN_FORCE_SECONDS)
    items = []
    async with service.transaction(who) as connection:
        for seen, why in chosen:
            with suppress(Conflict):  # Erased meanwhile.
                asked = await decisions.asked(connection, JobRef(who.tenant, seen.uid), seen.decision.seq)
                items.append(_item(seen, why, asked.state))
    return items


async def _locate(connection: Connection, name: str) -> tuple[str, JobRef, int | None]:
    if place := re.fullmatch(r"(.+):([0-9]{1,9})", name):
        with suppress(NotFound):  # A job's own id may look like that.
            return place[1], await jobs.find(connection, place[1]), int(place[2])
    return name, await jobs.find(connection, name), None


def _check(new: NewLabel, definition: Definition) -> None:
    if new.tool is None:
        if new.args is not None:
            raise InvalidRequest("A label that says no tool takes no arguments. Leave them out.")
    elif new.tool not in definition.tools:
        raise InvalidRequest(
            f"The agent has no tool {new.tool[:100]!r}. Give none, or one of: {', '.join(definition.tools)}."
        )
    elif new.args is not None and (
        fault := argument_fault(new.args, definition.tools[new.tool].descriptor.input_schema)
    ):
        raise InvalidRequest(
            f"These arguments do not fit {new.tool}: {fault}. Correct them, or leave them out."
        )


def _shown(label: StoredLabel) -> Label:
    return Label(
        id=label.decision,
        tool=label.row["tool"],
        labelled_by=label.labelled_by,
        held_out=label.draw == "random",
        job=label.job,
        goal=excerpt(label.row["text"], _SHOWN_CHARACTERS),
        args=label.row.get("args"),
        after=rows.tools_before(label.row),
        by_planner=label.by_planner,
        labelled_at=label.labelled_at,
    )


def _arguments(new: NewLabel, old: StoredLabel | None, who: Principal) -> dict[str, Any] | None:
    """Confirming a tool keeps the arguments on record. Another person's word is not overwritten unseen."""
    if old is None:
        return new.args
    same_tool, args = old.row["tool"] == new.tool, old.row.get("args")
    if new.was not in (None, old.row["tool"] or ""):
        raise Conflict(
            f"{old.labelled_by} has changed this label to {old.row['tool'] or 'no tool'} since you saw it, "
            "so yours was not stored. Look at it again."
        )
    differs = not same_tool or (None not in (new.args, args) and new.args != args)
    if differs and not (new.replace or old.by_planner or old.labelled_by == who.name):
        raise Conflict(
            f"{old.labelled_by} has already labelled this decision as {old.row['tool'] or 'needing no tool'}"
            f"{', with other arguments' if same_tool else ''}. If that is wrong, replace their label."
        )
    return args if same_tool and new.args is None else new.args


@router.post("/labels", response_model=Label)
async def give_label(new: NewLabel, who: Caller, service: Shared) -> Response:
    """Say which tool should have come next. It overrides the planner's choice, and may withdraw a tool."""
    _require_reviewer(who, "label decisions")
    async with service.transaction(who) as connection:
        job, ref, seq = await _locate(connection, new.id)
        asked = await decisions.asked(connection, ref, seq)
        agent, seq = asked.agent, asked.seq
        _check(new, definition := await _definition(connection, agent))
        await rollouts.standing(connection, agent, to_change=True)
        old = await labels.find(connection, agent, ref.uid, seq)
        row = rows.row_for(asked.state, new.tool, _arguments(new, old, who))
        for_a_check = (ref.uid, seq) in await decisions.drawn(connection, [ref.uid])
        labelling = Labelling(seq, row, asked.sampled or ("check" if for_a_check else None), asked.first)
        number = await labels.save(connection, agent, ref.uid, labelling, who.name)
        await predictions.compare_again(
            connection, number, partial(rows.agrees, rows.example_of(row), definition.tools)
        )
        await rollouts.mark_stale(connection, agent)
        stored = await labels.find(connection, agent, ref.uid, seq)
        entry = register.Labelled(agent=agent, uid=ref.uid, job=job, seq=seq, tool=new.tool, by=who.name)
        await links.enter(connection, entry)
        changed = old is not None and await assessment.reassess(connection, agent)
    if changed:
        await asyncio.sleep(IN_FORCE_SECONDS)
    assert stored is not None
    return reply(_shown(stored))


@router.get("/labels/list", response_model=LabelPage)
async def list_labels(
    who: Caller,
    service: Shared,
    agent: str | None = None,
    tool: Annotated[str | None, Query(max_length=200)] = None,
    by: Literal["people", "planner"] | None = None,
    before: Annotated[int | None, Query(ge=1, lt=2**62)] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> Response:
    """Labels to look through and correct, newest first."""
    return reply(await label_page(who, service, agent=agent, tool=tool, by=by, before=before, limit=limit))


async def label_page(
    who: Principal,
    service: Service,
    agent: str | None = None,
    tool: str | None = None,
    by: Literal["people", "planner"] | None = None,
    before: int | None = None,
    limit: int = 50,
) -> LabelPage:
    _require_reviewer(who, "see labels")
    name, by_planner = await service.agent(agent), by == "planner" if by else None
    async with service.transaction(who) as connection:
        found = await labels.page(
            connection, name, tool=tool, by_planner=by_planner, before=before, limit=limit + 1
        )
    return LabelPage(
        labels=list(map(_shown, found[:limit])), next=found[limit - 1].number if found[limit:] else None
    )


@router.get("/labels", response_model=LabelExport)
async def export_labels(who: Caller, service: Shared, agent: str | None = None) -> Response:
    _require_reviewer(who, "export labels")
    name = await service.agent(agent)
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        tools = (await _definition(connection, name)).tools
        training = await labels.for_training(connection, name, evidence.MOST_TRAINING_ROWS)
        sample = await labels.random_sample(connection, name, evidence.MOST_TRAINING_ROWS)

    def exported(stored: list[StoredLabel]) -> list[dict[str, Any]]:
        return [
            each.row
            | {"decision": each.decision, "labelled_by": each.labelled_by}
            | ({"by_planner": True} if each.by_planner else {})
            for each in stored
            if each.row["tool"] is None or each.row["tool"] in tools
        ]

    examples = exported(await asyncio.to_thread(rows.newest_of_each, training))
    return reply(
        {"tools": list(map(entry_of, tools.values())), "examples": examples, "regression": exported(sample)}
    )
