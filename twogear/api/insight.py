"""Routes that read a tenant's history as a whole: replay, the report, and drafts of playbooks."""

from fastapi import APIRouter, Response

from twogear.api.service import Caller, Shared, reply
from twogear.engine.access import OPERATOR
from twogear.engine.catalog import Definition
from twogear.engine.errors import NotFound
from twogear.store import agents

router = APIRouter()


@router.get("/definition", response_model=Definition)
async def definition(who: Caller, service: Shared, agent: str | None = None) -> Response:
    """The tools and playbooks that the agent's newest worker started with."""
    who.require(OPERATOR, "read an agent's definition")
    name = await service.agent(agent)
    async with service.transaction(who) as connection:
        found = await agents.registered(connection, name)
    if found is None:
        raise NotFound(f"No worker has registered {name!r}. Start one.")
    return reply(found.model_dump(mode="json", exclude_defaults=True))
