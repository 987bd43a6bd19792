"""Routes that read a tenant's history as a whole: replay, the report, and drafts of playbooks.

Any key may read its tenant's records, and these give no more away. Policies and models stay on the server.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import AwareDatetime

from twogear.api.service import Caller, Service, Shared, reply
from twogear.engine.audit.replay import Replayer
from twogear.engine.errors import NotFound
from twogear.engine.policy.roles import OPERATOR, Principal
from twogear.engine.spec.catalog import Definition
from twogear.learning.drafts.traces import Traces
from twogear.schemas.api import to_json
from twogear.schemas.insights import Draft, Report
from twogear.store import agents
from twogear.store.history import History
from twogear.store.learning import models
from twogear.store.reporting import figures

router = APIRouter()

_JOBS_TO_DRAFT_FROM = 5000


async def _history(who: Principal, service: Service, agent: str | None, job: str | None) -> History:
    if job is not None:
        await service.job(who, job)
    name = agent and await service.agent(agent)
    return await History.select(service.database, who.tenant, agent=name or None, job=job)


def _lines(heading: dict[str, Any], parts: AsyncIterator[Any]) -> Response:
    async def lines() -> AsyncIterator[str]:
        yield f"{to_json(heading)}\n"
        async for part in parts:
            yield f"{to_json(part)}\n"
        # Without this line, a stream that was cut short would read as a history in which nothing changed.
        yield "null\n"

    return StreamingResponse(lines(), media_type="application/jsonl")


async def _registered(who: Principal, service: Service, agent: str | None) -> Definition:
    name = await service.agent(agent)
    async with service.transaction(who) as connection:
        found = await agents.registered(connection, name)
    if found is None:
        raise NotFound(f"No worker has registered {name!r}. Start `twogear worker --agent PATH`.")
    return found


@router.get("/replay", response_class=StreamingResponse)
async def replay(who: Caller, service: Shared, agent: str | None = None, job: str | None = None) -> Response:
    """Replay under the recorded versions. JSON Lines: `{"jobs": N}`, the result in parts, then `null`."""
    from twogear.learning.terms import RecordedTerms  # It brings numpy, which no other route needs.

    history = await _history(who, service, agent, job)
    terms = RecordedTerms(service.database, service.versions, who.tenant)
    replayer = Replayer(terms)

    async def parts() -> AsyncIterator[Any]:
        async for batch in history.batches():
            await terms.prepare(batch)
            yield await asyncio.to_thread(replayer.feed, batch)

    return _lines({"jobs": history.jobs}, parts())


@router.get("/history", response_class=StreamingResponse)
async def records(who: Caller, service: Shared, agent: str | None = None, job: str | None = None) -> Response:
    """For replay under another agent. JSON Lines: `{"jobs": N, "bases": ...}`, lists of records, then `null`."""
    history = await _history(who, service, agent, job)
    async with service.transaction(who) as connection:
        heading = {"jobs": history.jobs, "bases": await models.bases(connection, agent)}
    return _lines(heading, ([vars(past) for past in batch] async for batch in history.batches()))


@router.get("/definition", response_model=dict[str, Any])
async def definition(who: Caller, service: Shared, agent: str | None = None) -> Response:
    """The tools and playbooks that the agent's newest worker started with."""
    who.require(OPERATOR, "read an agent's definition")
    found = await _registered(who, service, agent)
    return reply(found.model_dump(mode="json", exclude_defaults=True))


@router.get("/report", response_model=Report)
async def report(
    who: Caller, service: Shared, agent: str | None = None, since: AwareDatetime | None = None
) -> Response:
    name = await service.agent(agent)
    async with service.database.transaction(who.tenant, "snapshot") as connection:
        return reply(await figures.report(connection, name, since))


@router.get("/playbooks/drafts", response_model=list[Draft])
async def playbook_drafts(
    who: Caller, service: Shared, agent: str | None = None, min_jobs: Annotated[int, Query(ge=2, le=200)] = 3
) -> Response:
    """Drafts from the newest completed jobs. Nothing is stored or applied."""
    from twogear.learning.drafts.drafting import drafts

    current, traces = await _registered(who, service, agent), Traces()
    history = await History.select(
        service.database, who.tenant, agent=current.name, status="completed", newest=_JOBS_TO_DRAFT_FROM
    )
    async for batch in history.batches():
        for past in batch:
            traces.feed(past)
    return reply(await asyncio.to_thread(drafts, traces.by_shape.values(), current, min_jobs))
