"""Discovery, harnesses and models. A harness has one model, which is the agent itself."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Response

from twogear import temporal
from twogear.api import systemone
from twogear.api.guards import DEFAULT_VERSION, VERSIONS
from twogear.api.refusals import Refused
from twogear.api.service import Caller, Service, Shared, reply
from twogear.api.uhp import ids
from twogear.engine.errors import Unavailable
from twogear.engine.spec.catalog import Definition
from twogear.store import agents
from twogear.store.database import NO_TENANT

router = APIRouter()

_BASE = "twogear"
_SERVED = (
    "streaming",
    "sessions",
    "cancellation",
    "files_input",
    "files_output",
    "session_listing",
    "idempotency",
    "input_requests",
)
_NOT_SERVED = (
    "harness_management",
    "harness_idempotency",
    "harness_retirement",
    "input_history",
    "session_sharing",
    "session_branching",
    "resume",
    "plugins",
    "environments",
    "memories",
)


@dataclass(frozen=True)
class Harness:
    definition: Definition
    created_at: datetime

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def id(self) -> str:
        return ids.harness(self.name)


async def registered(service: Service) -> list[Harness]:
    """The default comes first: the server's own agent, or else the one that was registered first."""
    async with service.database.transaction(NO_TENANT) as connection:
        found = [
            Harness(await service.versions.definition(connection, pinned), created_at)
            for _, pinned, created_at in await agents.listing(connection)
        ]
    return sorted(found, key=lambda harness: harness.name != service.default_agent)


def named(harnesses: list[Harness], harness_id: str, param: str | None = None) -> Harness:
    for harness in harnesses:
        if harness.id == harness_id:
            return harness
    raise Refused(
        404, "harness_not_found", "There is no such harness. GET /v1/harnesses lists them.", param=param
    )


def _view(harness: Harness) -> dict[str, Any]:
    budget = harness.definition.budget
    return {
        "id": harness.id,
        "object": "harness",
        "name": harness.name,
        "base": _BASE,
        "baseLabel": "Twogear",
        "defaultModel": harness.name,
        "maxStep": budget.steps,
        "timeoutSeconds": math.ceil(budget.time),
        "createdAt": int(harness.created_at.timestamp() * 1000),
    }


async def _has_worker(service: Service, harness: Harness) -> bool:
    with suppress(Unavailable):
        return bool(service.temporal and await temporal.count_workers(service.temporal, harness.name))
    return False


async def _models(service: Service, harnesses: list[Harness]) -> dict[str, Any]:
    available = await asyncio.gather(*(_has_worker(service, each) for each in harnesses))
    models = [
        {
            "id": each.name,
            "label": each.name,
            "backend": _BASE,
            "available": up,
            "default": each is harnesses[0],
        }
        for each, up in zip(harnesses, available, strict=True)
    ]
    return {"default": harnesses[0].name, "models": models}


@router.get("/uhp")
async def discover() -> Response:
    return reply(
        {
            "object": "uhp.discovery",
            "protocol": "uhp",
            "versions": VERSIONS,
            "default_version": DEFAULT_VERSION,
            "conformance_class": "extended",
            "capabilities": dict.fromkeys(_SERVED, True) | dict.fromkeys(_NOT_SERVED, False),
            "implementation": {"name": _BASE, "version": version("twogear")},
        }
    )


@router.get("/harnesses")
async def list_harnesses(who: Caller, service: Shared) -> Response:
    return reply({"harnesses": [_view(harness) for harness in await registered(service)]})


@router.get("/harnesses/{harness_id}")
async def show_harness(harness_id: str, who: Caller, service: Shared) -> Response:
    return reply(_view(named(await registered(service), harness_id)))


@router.get("/harnesses/{harness_id}/models")
async def list_harness_models(harness_id: str, who: Caller, service: Shared) -> Response:
    harness = named(await registered(service), harness_id)
    return reply({"harness_id": harness.id, "backend": _BASE, **await _models(service, [harness])})


@router.get("/models")
async def list_models(who: Caller, service: Shared) -> Response:
    """Three protocols have this route. UHP reads `backends`, OpenAI `data`, and System One `models`."""
    harnesses = await registered(service)
    data = [
        {"id": each.name, "object": "model", "created": int(each.created_at.timestamp()), "owned_by": _BASE}
        for each in harnesses
    ]
    backends = {_BASE: await _models(service, harnesses)} if harnesses else {}
    return reply({"object": "list", "backends": backends, "data": data, "models": systemone.served_models()})
