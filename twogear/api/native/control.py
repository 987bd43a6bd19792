"""Routes for the kill switch, policy, the catalog and keys."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import AfterValidator, Field

from twogear.api.native.jobs import Body
from twogear.api.service import Caller, Service, Shared, reply, storable_name
from twogear.engine.errors import InvalidRequest, NotFound
from twogear.engine.policy.roles import EVERY_ROLE, OPERATOR, Only, Principal
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.agent import PolicySpec
from twogear.engine.spec.catalog import Descriptor
from twogear.engine.spec.fields import NAME_PATTERN, Name
from twogear.schemas.api import CatalogTool, Halt, Key, NewKey, PolicyVersion
from twogear.store import agents, keys, switches

router = APIRouter()

StorableName = Annotated[str, Field(max_length=200), AfterValidator(storable_name)]


class Switch(Body):
    tenant: Name | None = None
    """Unset: every tenant if the key is an operator's, else the key's own."""
    tool: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=200)] | None = None
    system1: bool = False
    by: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=200)] | None = None
    """For `resume`: whose halt to lift. Unset: the caller's own."""


class NewPolicy(Body):
    policy: PolicySpec
    agent: Name | None = None
    from_agent_file: bool = False


class Acceptance(Body):
    descriptor: Descriptor
    agent: Name | None = None
    signature: Annotated[str, Field(pattern="^[0-9a-f]{128}$")] | None = None


class KeyRequest(Body):
    name: StorableName
    tenant: Name | None = None
    roles: list[Annotated[str, Field(pattern=rf"{NAME_PATTERN}|^\{EVERY_ROLE}$")]] = []
    scope: Name | None = None
    """Sets the tenant's scope."""
    only: Only | None = None
    """Confines the key to reading, or to making calls."""


async def _flip(switch: Switch, who: Principal, service: Service, *, halt: bool) -> Response:
    tenant = switch.tenant or (None if who.has(OPERATOR) else who.tenant)
    who.require_authority_over(tenant, "use this kill switch")
    if switch.system1 and switch.tool:
        raise InvalidRequest(
            "System 1 is switched off for all tools at once. Give --system1 or --tool, not both."
        )
    if halt and switch.by:
        raise InvalidRequest("A halt is set in the name of the key that sends it. Leave `by` out.")
    if halt and switch.tool:
        # A mistyped name would look like a halt and stop nothing.
        async with service.transaction(who) as connection:
            if not await agents.has_tool(connection, switch.tool):
                raise NotFound(
                    f"No agent has a tool {switch.tool!r}, so nothing was halted. Check its spelling."
                )
    return reply(
        await switches.flip(
            service.database,
            who,
            halt=halt,
            tenant=tenant,
            tool=switch.tool,
            system1=switch.system1,
            set_by=switch.by,
        )
    )


@router.get("/halts", response_model=list[Halt])
async def list_halts(who: Caller, service: Shared) -> Response:
    async with service.transaction(who) as connection:
        return reply(await switches.halts(connection, who))


@router.post("/halt", response_model=list[Halt])
async def halt(switch: Switch, who: Caller, service: Shared) -> Response:
    """Once this has answered, no call that it covers is claimed. Returns the halts that stand."""
    return await _flip(switch, who, service, halt=True)


@router.post("/resume", response_model=list[Halt])
async def resume(switch: Switch, who: Caller, service: Shared) -> Response:
    """Lifts one person's halt that was set with the same fields. Returns the halts that still stand."""
    return await _flip(switch, who, service, halt=False)


@router.get("/policy", response_model=list[PolicyVersion])
async def policy_history(who: Caller, service: Shared, agent: str | None = None) -> Response:
    """Newest first. The first is in force."""
    who.require(OPERATOR, "read policies")
    name = await service.agent(agent)
    async with service.transaction(who) as connection:
        return reply(await agents.policy_history(connection, name))


@router.post("/policy", response_model=PolicyVersion)
async def apply_policy(new: NewPolicy, who: Caller, service: Shared) -> Response:
    who.require(OPERATOR, "change policy")
    name = await service.agent(new.agent)
    await agents.publish(service.database, who, name, Policy(new.policy), from_agent_file=new.from_agent_file)
    async with service.transaction(who) as connection:
        return reply((await agents.policy_history(connection, name))[0])


@router.get("/catalog", response_model=list[CatalogTool])
async def show_catalog(who: Caller, service: Shared, agent: str | None = None) -> Response:
    who.require(OPERATOR, "read the catalog")
    name = await service.agent(agent)
    async with service.transaction(who) as connection:
        return reply(await agents.pinned_tools(connection, name))


@router.post("/catalog", response_model=list[CatalogTool])
async def accept_tool(acceptance: Acceptance, who: Caller, service: Shared) -> Response:
    who.require(OPERATOR, "accept a tool")
    name = await service.agent(acceptance.agent)
    await agents.accept(service.database, who, name, acceptance.descriptor, acceptance.signature)
    return await show_catalog(who, service, name)


@router.get("/keys", response_model=list[Key])
async def list_keys(who: Caller, service: Shared, tenant: str | None = None) -> Response:
    who.require_authority_over(tenant or who.tenant, "list this tenant's keys")
    async with service.database.transaction(tenant or who.tenant) as connection:
        return reply(await keys.listing(connection))


@router.post("/keys", response_model=NewKey, status_code=201)
async def create_key(new: KeyRequest, who: Caller, service: Shared) -> Response:
    """The key is shown this once. A tenant comes into being with its first key."""
    tenant = new.tenant or who.tenant
    who.require_authority_over(tenant, "create keys for this tenant")
    if new.scope:
        who.require(OPERATOR, "set a tenant's scope")
    if new.name.startswith("local:"):
        raise InvalidRequest(
            "Names that begin with 'local:' stand for the local stack's users. Choose another."
        )
    key = await keys.create(service.database, who, tenant, new.name, new.roles, new.scope, only=new.only)
    return reply({"api_key": key}, 201)


@router.delete("/keys/{name}", status_code=204)
async def revoke_key(name: str, who: Caller, service: Shared, tenant: str | None = None) -> None:
    who.require_authority_over(tenant or who.tenant, "revoke this tenant's keys")
    async with service.database.transaction(tenant or who.tenant) as connection:
        await keys.revoke(connection, who, name)
