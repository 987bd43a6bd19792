"""What a replay runs under: the versions that each record names, or one agent throughout."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from twogear.engine.audit.replay import PastRecord, System1
from twogear.engine.errors import ConfigError
from twogear.engine.job.encoding import Unreadable, decode
from twogear.engine.job.records import Decided, Judged, Pinned, Started
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Definition
from twogear.faults import log
from twogear.schemas.system1 import AgentState, Choice, Decision
from twogear.serving.registry import Registry
from twogear.serving.remote_tier import AgentRouter, opinion_in
from twogear.store.agents import Versions
from twogear.store.database import Database
from twogear.system1.heads.choosing import choose
from twogear.system1.heads.threshold import Certificate
from twogear.system1.router import Router


@dataclass(frozen=True)
class _Model:
    router: Router
    as_recorded: bool

    def decide(self, state: AgentState, recorded: Decided) -> Decision | None:
        remote = recorded.remote
        decide = partial(
            self.router.decide, state, audit_id=recorded.id, policy_version=recorded.policy_version
        )
        if self.router.version == recorded.model_version:  # Live evidence is about one model.
            held = Certificate.from_facts(recorded.certificate) if recorded.certificate else None
            decide = partial(decide, certificate=held)
        if self.as_recorded:
            return decide(opinion=opinion_in(remote) if remote else None)
        local, tier = decide(), self.router.remote if isinstance(self.router, AgentRouter) else None
        if tier is None or not tier.is_wanted(self.router, state, local):
            return local
        return decide(opinion=opinion_in(remote)) if remote and remote["basis"] == tier.basis else None

    def choose(self, text: str, options: list[list[str]], *, pick: bool) -> Choice:
        return choose(self.router.encoder, text, options, pick=pick)


class OtherTerms:
    as_recorded = False
    promoted: Collection[str] = ()

    def __init__(self, definition: Definition, policy: Policy, router: Router | None, shadow: bool) -> None:
        self._definition, self._policy, self._router, self.shadow = definition, policy, router, shadow

    def definition(self, version: str) -> Definition:
        return self._definition

    def policy(self, version: str) -> Policy:
        return self._policy

    def system1(self, agent: str, version: str, definition: str) -> System1 | None:
        return _Model(self._router, as_recorded=False) if self._router else None


class RecordedTerms:
    """`prepare` loads what a batch names, so that replaying it needs no I/O."""

    as_recorded, shadow = True, False
    promoted: Collection[str] = ()

    def __init__(self, database: Database, versions: Versions, tenant: str) -> None:
        self._database, self._versions, self._tenant = database, versions, tenant
        self._registry = Registry(database)
        self._definitions: dict[str, Definition] = {}
        self._policies: dict[str, Policy] = {}
        self._routers: dict[tuple[str, str, str], Router | None] = {}
        self._agent = self._pinned = ""

    async def prepare(self, batch: list[PastRecord]) -> None:
        definitions, policies, models = set(), set(), set()
        for past in batch:
            with suppress(Unreadable):  # The replay itself counts such a job.
                match record := decode(past.kind, past.data, None):
                    case Started():
                        self._agent = record.agent
                    case Pinned():
                        definitions.add(record.agent_version)
                        self._pinned = record.agent_version
                    case Judged():
                        policies.add(record.policy_version)
                    case Decided(certified=bool(), model_version=str(version)) if past.content is not None:
                        definitions.add(seen := record.router_definition or self._pinned)
                        models.add((self._agent, version, seen))
        async with self._database.transaction(self._tenant) as connection:
            for version in definitions - self._definitions.keys():
                self._definitions[version] = await self._versions.definition(connection, version)
            for version in policies - self._policies.keys():
                self._policies[version] = await self._versions.policy(connection, version)
        # Only this batch's are kept, so a long history with many models takes no more memory than a short one.
        if models:
            kept = self._routers
            self._routers = {key: kept[key] if key in kept else await self._load(*key) for key in models}

    async def _load(self, agent: str, version: str, definition: str) -> Router | None:
        tools = list(self._definitions[definition].tools.values())
        try:
            return await self._registry.load(agent, version, tools, tenant=self._tenant)
        except ConfigError as error:
            log.warning("%s", error)
            return None

    def definition(self, version: str) -> Definition:
        return self._definitions[version]

    def policy(self, version: str) -> Policy:
        return self._policies[version]

    def system1(self, agent: str, version: str, definition: str) -> System1 | None:
        router = self._routers[agent, version, definition]
        return _Model(router, as_recorded=True) if router else None
