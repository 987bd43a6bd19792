"""Routes for reviewing decisions, and for the labels that come of it."""

import asyncio
import re
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import AfterValidator, Field

from twogear.api.native.jobs import Body
from twogear.api.service import Caller, Service, Shared, reply, storable_name
from twogear.engine.arguments.validation import argument_fault
from twogear.engine.errors import Conflict, InvalidRequest, NotFound
from twogear.engine.job.commands import JobRef
from twogear.engine.job.effects import excerpt
from twogear.engine.policy.roles import ADMIN, Principal
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.fields import Name
from twogear.learning import judging, live_error, review
from twogear.schemas.learning import Label, LabelExport, ReviewItem, Why
from twogear.schemas.system1 import AgentState
from twogear.store import agents, jobs, labels, links, rollouts
from twogear.store.database import Connection
from twogear.store.labels import Observed
from twogear.system1.data.toolsfile import entry_of

router = APIRouter()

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
        candidates=seen.decision.data.get("candidates", []),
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
        acting = (await rollouts.standing(connection, agent)).shares
        recent, given = (
            await labels.observed(connection, agent),
            await labels.tools_given(connection, agent),
        )
        drawn = await labels.drawn(connection, [each.uid for each in recent])
        new, sample = review.draw_sample(recent, drawn, given, acting, wanted.sample)
        if new:
            await labels.draw(connection, agent, new)
        shadowed = any(each.key in given for each in new) and await live_error.enforce_bound(
            connection, agent
        )
    if shadowed:
        await asyncio.sleep(IN_FORCE_SECONDS)
    chosen: list[tuple[Observed, Why]] = [(each, "sample") for each in sample]
    offered = {each.key for each in sample}
    chosen += await asyncio.to_thread(review.most_useful, recent, given, offered, wanted.useful)
    items = []
    async with service.transaction(who) as connection:
        for seen, why in chosen:
            with suppress(Conflict):  # Erased meanwhile.
                ref = JobRef(who.tenant, seen.uid)
                _, _, state = await labels.given_to_system1(connection, ref, seen.decision.seq)
                items.append(_item(seen, why, state))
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


@router.post("/labels", response_model=Label)
async def give_label(new: NewLabel, who: Caller, service: Shared) -> Response:
    """Say which tool should have come next. It replaces an earlier label, and may return tools to shadow."""
    _require_reviewer(who, "label decisions")
    async with service.transaction(who) as connection:
        job, ref, seq = await _locate(connection, new.id)
        agent, seq, state = await labels.given_to_system1(connection, ref, seq)
        _check(new, await _definition(connection, agent))
        await labels.save(connection, who, agent, (ref.uid, seq), judging.row_for(state, new.tool, new.args))
        shadowed = await live_error.enforce_bound(connection, agent)
        about = {"agent": agent, "uid": ref.uid, "job": job, "seq": seq, "tool": new.tool, "by": who.name}
        await links.enter(connection, "labelled", about)
    if shadowed:
        await asyncio.sleep(IN_FORCE_SECONDS)
    held_out = judging.is_held_out(judging.wording_of(state.objective))
    return reply(Label(id=f"{job}:{seq}", tool=new.tool, labelled_by=who.name, held_out=held_out))


@router.get("/labels", response_model=LabelExport)
async def export_labels(who: Caller, service: Shared, agent: str | None = None) -> Response:
    _require_reviewer(who, "export labels")
    name = await service.agent(agent)
    async with service.transaction(who) as connection:
        tools, stored = (await _definition(connection, name)).tools, await labels.of_agent(connection, name)
    rows: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for each in await asyncio.to_thread(judging.usable, stored, tools):
        notes = {"decision": each.label.decision, "labelled_by": each.label.labelled_by}
        rows[each.held_out].append(each.label.row | notes)
    return reply(
        {"tools": list(map(entry_of, tools.values())), "examples": rows[False], "regression": rows[True]}
    )
