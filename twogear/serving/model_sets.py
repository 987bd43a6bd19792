"""A worker's view of which models decide each job."""

import asyncio
import math
import time
from collections import OrderedDict
from dataclasses import asdict, dataclass
from typing import Self

from twogear.engine.errors import ConfigError
from twogear.engine.job.commands import JobRef
from twogear.engine.rollout import IN_FORCE_SECONDS, Assurance, Rollout, basis_of
from twogear.engine.spec.catalog import Definition
from twogear.faults import log
from twogear.serving.batcher import shared_by
from twogear.serving.registry import Registry
from twogear.serving.remote_calibration import Calibrator
from twogear.serving.remote_tier import AgentRouter, RemoteTier
from twogear.store import agents
from twogear.store.database import NO_TENANT, Database
from twogear.store.learning import rollouts
from twogear.system1.heads.classifier import Opinion
from twogear.system1.heads.threshold import Certificate
from twogear.system1.router import Router

REFRESH_SECONDS = IN_FORCE_SECONDS / 2
_KEPT_ROUTERS = 64
_NO_ROLLOUT = Rollout()


class NotYet(Exception):
    """The job's model may not act yet."""

    def __init__(self, waited: float) -> None:
        self.waited = waited
        """The seconds since its scoring began."""


@dataclass(frozen=True)
class ModelSet:
    """The models of one job."""

    router: Router
    shadow: bool
    assurance: Assurance
    warming_up: bool
    remote: RemoteTier | None
    is_from_file: bool
    is_behind: bool = False
    """Whether the tenant has labels that `assurance` takes no account of."""

    def certificate_for(self, opinion: Opinion | None) -> Certificate | None:
        """The live sample speaks for a remote model only beside the agent file's, as which it was scored."""
        facts = self.assurance.certificate
        held = Certificate.from_facts(facts) if facts else None
        is_live = held and held.against != "calibration"
        return held if opinion is None or (is_live and self.is_from_file) else opinion.certificate


class ModelSets:
    def __init__(
        self, database: Database, definition: Definition, router: Router, *, shadow: bool, mode: str | None
    ) -> None:
        """`router` and `shadow` are the agent file's. A promoted model acts unless `mode` forbids it."""
        self.file_router, self.definition = router, definition
        self.registry = Registry(database, encoders=shared_by(database).encoders)
        self.remote = router.remote if isinstance(router, AgentRouter) else None
        self._calibrator = Calibrator(database, self.remote) if self.remote else None
        self.basis = basis_of(definition.tools.values(), router.max_error)
        self._database, self._file_shadows, self._all_shadow = database, shadow, mode == "shadow"
        self._rollouts: dict[str, Rollout] = {}
        self._read_at = -math.inf
        self._routers: OrderedDict[tuple[str, str], Router | None] = OrderedDict()
        self._reading, self._loading = asyncio.Lock(), asyncio.Lock()

    @classmethod
    async def open(
        cls, database: Database, definition: Definition, router: Router, *, shadow: bool, mode: str | None
    ) -> Self:
        """Stores the router and its definition first, so that all that it decides can be replayed."""
        models = cls(database, definition, router, shadow=shadow, mode=mode)
        async with database.transaction(NO_TENANT) as connection:
            await agents.save(connection, definition)
        await models.registry.store(definition.name, router)
        offered = (router.questions, router.entailment) if isinstance(router, AgentRouter) else ({}, None)
        await models.registry.offer(definition.name, *offered)
        if models._calibrator:
            await models._calibrator.keep_up()
        return models

    def is_followed(self, standing: rollouts.Standing) -> bool:
        """Whether learning follows this worker's agent file."""
        return standing.file.version == self.file_router.version

    async def refresh(self) -> None:
        """Called every REFRESH_SECONDS, it spares the steps a query of their own."""
        await self._read(older_than=0)
        if self._calibrator:
            await self._calibrator.keep_up()

    async def assure(self, tenant: str, version: str, assurance: Assurance) -> None:
        """Puts in force at once what has just been stored."""
        async with self._reading:  # A read that is under way may have begun before that.
            self._rollouts[tenant] = self._rollouts.get(tenant, _NO_ROLLOUT).assuring(version, assurance)

    async def of(self, ref: JobRef) -> ModelSet:
        if time.monotonic() - self._read_at > IN_FORCE_SECONDS:
            await self._read(older_than=IN_FORCE_SECONDS)
        rollout = self._rollouts.get(ref.tenant, _NO_ROLLOUT)
        version = rollout.challenger if rollout.is_canary(ref.uid) else None
        router = await self.router(ref.tenant, version) or await self.router(ref.tenant, rollout.champion)
        router = router or self.file_router
        from_file, own = router is self.file_router, router.certificate
        rollout = self._rollouts.get(ref.tenant, _NO_ROLLOUT)  # Loading a model takes time.
        assurance = rollout.assurances.get(router.version)
        return ModelSet(
            router,
            self._file_shadows if from_file else self._all_shadow,
            assurance or Assurance(asdict(own) if own else None),
            self._file_shadows if rollout.warming_up is None else rollout.warming_up,
            self.remote,
            from_file,
            assurance.as_of < rollout.assessed if assurance else rollout is not _NO_ROLLOUT,
        )

    async def router(self, tenant: str, version: str | None) -> Router | None:
        if version is None:
            return None
        if version == self.file_router.version:
            return self.file_router
        if (key := (tenant, version)) not in self._routers:
            async with self._loading:
                if key not in self._routers:
                    self._routers[key] = await self._load(tenant, version)
                if len(self._routers) > _KEPT_ROUTERS:
                    self._routers.popitem(last=False)
        self._routers.move_to_end(key)
        return self._routers[key]

    async def _load(self, tenant: str, version: str) -> Router | None:
        tools = list(self.definition.tools.values())
        try:
            return await self.registry.load(self.definition.name, version, tools, tenant=tenant)
        except ConfigError as error:
            log.error("A model of the tenant %s decides nothing: %s", tenant, error)
            return None

    async def _read(self, *, older_than: float) -> None:
        async with self._reading:
            if (began := time.monotonic()) - self._read_at > older_than:
                self._rollouts = await rollouts.in_force(self._database, self.definition.name, self.basis)
                self._read_at = began
