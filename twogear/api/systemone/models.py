"""Which models answer a request, as the workers have registered them in Postgres."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

from twogear.api.refusals import Refused
from twogear.api.service import Service
from twogear.api.systemone.request import ALIASES, OWN_NAME, invalid
from twogear.engine.canonical import version_of
from twogear.engine.errors import ConfigError, Unavailable
from twogear.engine.rollout import IN_FORCE_SECONDS
from twogear.serving.batcher import shared_by
from twogear.serving.registry import Registry
from twogear.store.learning import questions, rollouts
from twogear.store.learning.questions import Offer
from twogear.system1.encoder.model import Encoder, load_encoder
from twogear.system1.encoder.placement import place
from twogear.system1.questions.entailment import Entailment
from twogear.system1.questions.trained import QuestionHead
from twogear.system1.router import Router

T = TypeVar("T")

_KEPT_MODELS = 256


class Halted(Unavailable):
    pass


@dataclass(frozen=True)
class _View:
    """One tenant's."""

    read_at: float
    halted: bool
    offers: dict[str, Offer]
    routers: dict[str, str | None]
    """The version that decides each agent's jobs."""


@dataclass(frozen=True)
class Panel:
    name: str
    """It changes whenever the same request might get another answer."""
    encoder: Encoder
    heads: dict[str, tuple[QuestionHead, Encoder]]
    router: Router | None
    entailment: Entailment | None


class Models:
    def __init__(self, service: Service) -> None:
        self._service, self._encoders = service, shared_by(service.database).encoders
        self._registry = Registry(service.database, encoders=self._encoders)
        self._views: dict[str, _View] = {}
        self._loaded: OrderedDict[Hashable, Any] = OrderedDict()
        self._loading = asyncio.Lock()

    async def panel(self, tenant: str, model: str, asked: Collection[str]) -> Panel:
        view = await self._view(tenant)
        if view.halted:
            raise Halted("System 1 is halted. `twogear resume --system1` lifts that.")
        name, _, pinned = model.partition("@")
        agent = self._agent(view, name, asked)
        offer, version = view.offers.get(agent, Offer()), view.routers.get(agent)
        registry, router, entailment = self._registry, None, None
        if version:
            router = await self._load(
                (tenant, version), partial(registry.load, agent, version, [], tenant=tenant)
            )
        encoder = router.encoder if router else await self._load("default", self._default_encoder)
        heads = {
            question: await self._load(own, partial(registry.load_question, agent, own))
            for question, own in offer.heads.items()
            if question in asked
        }
        if files := offer.entailment:
            entailment = await self._load(
                files, partial(registry.load_entailment, files, offer.entailment_label)
            )
        current = version_of([asdict(offer), version, encoder.identity])
        if pinned not in ("", current):
            message = f"The model {model[:100]!r} is no longer served. Ask for {agent or OWN_NAME}@{current}."
            raise Refused(404, "twogear_model_not_found", message, param="model")
        return Panel(f"{agent or OWN_NAME}@{current}", encoder, heads, router, entailment)

    def _agent(self, view: _View, name: str, asked: Collection[str]) -> str:
        """Empty if no agent is meant."""
        if name in view.offers:
            return name
        if name not in ALIASES:
            known = ", ".join([*ALIASES, *sorted(view.offers)])
            message = f"There is no model named {name[:100]!r}. Use one of: {known}."
            raise Refused(404, "twogear_model_not_found", message, param="model")
        if self._service.default_agent or len(view.offers) == 1:
            return self._service.default_agent or next(iter(view.offers))
        if owners := sorted(agent for agent, offer in view.offers.items() if offer.heads.keys() & set(asked)):
            raise invalid(
                "model",
                f"There are several agents, and {' and '.join(owners)} trained a question of this name. "
                "Give an agent's name as the model, or start the server with --agent.",
            )
        return ""

    async def _view(self, tenant: str) -> _View:
        view, now = self._views.get(tenant), time.monotonic()
        if view is None or now - view.read_at > IN_FORCE_SECONDS:
            async with self._service.database.transaction(tenant, "snapshot") as connection:
                offers = await questions.offers(connection)
                standings = {agent: await rollouts.standing(connection, agent) for agent in offers}
                routers = {agent: each.file.version and each.champion for agent, each in standings.items()}
                view = self._views[tenant] = _View(
                    now, await questions.is_halted(connection), offers, routers
                )
        return view

    async def _load(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T:
        if key not in self._loaded:
            async with self._loading:
                if key not in self._loaded:
                    try:
                        self._loaded[key] = await load()
                    except ConfigError as error:  # It is not the caller's mistake.
                        raise Unavailable(str(error)) from None
                if len(self._loaded) > _KEPT_MODELS:
                    self._loaded.popitem(last=False)
        self._loaded.move_to_end(key)
        loaded: T = self._loaded[key]
        return loaded

    async def _default_encoder(self) -> Encoder:
        settings = self._service.settings
        encoder = await asyncio.to_thread(
            lambda: place(load_encoder(None, settings.cache), settings.device, settings.backend)[0]
        )
        return self._encoders.setdefault(encoder.identity, encoder)
