"""Taking labels from ended jobs, and scoring and assessing the models on them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from twogear.engine.audit.chain import Link
from twogear.engine.errors import Unavailable
from twogear.engine.job.records import Decided, Pinned
from twogear.engine.rollout import Assurance
from twogear.engine.spec.agent import Floors
from twogear.faults import log_fault
from twogear.learning import assessment, evidence, rows
from twogear.serving.model_sets import ModelSets
from twogear.serving.remote_tier import opinion_in
from twogear.store import agents, keys
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.learning import decisions, labels, predictions, rollouts, unmatched
from twogear.store.learning.labels import Labelling
from twogear.store.learning.rollouts import FileModel, Standing
from twogear.system1.heads.classifier import Opinion
from twogear.system1.router import Router

LOOK_SECONDS = 2.0
_JOBS_AT_ONCE, _BATCHES_OF_A_TURN, _SCORED_AT_ONCE = 50, 20, 100
_POLL_SECONDS = _TURN_SECONDS = 0.5

_Turn = Literal["done", "unfinished", "elsewhere"]


@contextmanager
def _apart(tenant: str) -> Iterator[None]:
    """One tenant's fault must not cost the others their turn."""
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        log_fault(f"Learning for the tenant {tenant}", error)


class Learner:
    def __init__(self, database: Database, models: ModelSets, file: FileModel, floors: Floors) -> None:
        self._database, self._models, self._file, self._floors = database, models, file, floors
        self._agent, self._tools = models.definition.name, models.definition.tools
        self._versions = agents.Versions()
        self._scoring: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def keep_up(self) -> None:
        """Called every LOOK_SECONDS. Any number of workers may. A long scoring takes turns with all else."""
        turns: list[_Turn] = ["unfinished"]
        while "unfinished" in turns:
            turns = []
            for tenant in await rollouts.tenants_with_work(self._database, self._agent):
                with _apart(tenant):
                    turns.append(await self._catch_up(tenant, if_stale=True))

    async def assess(self, tenant: str, router: Router) -> Assurance | None:
        """For a model that is about to act, whichever file learning follows. None if there are no labels."""
        await self.take_labels(tenant)
        async with self._database.transaction(tenant) as connection:
            if (as_of := await rollouts.last_assessed(connection, self._agent)) is None:
                return None
        await self._score(tenant, router, math.inf)
        async with self._database.transaction(tenant) as connection:
            new_tools = await self._new_tools(connection)
            return await assessment.reassess_one(
                connection, self._agent, self._file, router.version, as_of=as_of, new_tools=new_tools
            )

    async def tenants_with_labels(self) -> list[str]:
        async with self._database.transaction(NO_TENANT) as connection:
            tenants = await keys.tenants(connection)
        found = []
        for tenant in tenants:
            async with self._database.transaction(tenant) as connection:
                if await labels.newest(connection, self._agent):
                    found.append(tenant)
        return found

    async def _catch_up(self, tenant: str, *, if_stale: bool) -> _Turn:
        await self.take_labels(tenant)
        async with self._database.transaction(tenant) as connection:
            standing = await rollouts.standing(connection, self._agent)
            # During a deploy, this is left to the workers that have the newest one's agent file.
            if not self._models.is_followed(standing):
                return "elsewhere"
            if not (claim := await rollouts.claim_assessment(connection, self._agent)) and if_stale:
                return "elsewhere"
        scored = set()
        for version in filter(None, (standing.champion, standing.in_force.challenger)):
            router = await self._models.router(tenant, version)
            if router is None or await self._score(tenant, router, _TURN_SECONDS if if_stale else math.inf):
                scored.add(version)
        async with self._database.transaction(tenant) as connection:
            now = await rollouts.standing(connection, self._agent, to_change=True)
            new_tools, is_done = await self._new_tools(connection), scored >= now.models
            if is_done:
                # Where scoring is slower than training, each challenger would otherwise be replaced untested.
                if await self._is_training_due(connection, now):
                    await rollouts.ask_for_training(connection, self._agent, assessment.AUTOMATIC)
                await assessment.reassess(connection, self._agent, scored_all=True, new_tools=new_tools)
            else:
                await assessment.reassess_some(connection, self._agent, scored & now.models, new_tools)
            if claim:
                await rollouts.end_assessment(connection, self._agent, claim)
        return "done" if is_done else "unfinished"

    async def judge(self, tenant: str) -> None:
        """Returns once the models have met every label, here or on a worker with a newer file."""
        async with self._database.transaction(tenant) as connection:
            begun = (await rollouts.standing(connection, self._agent, to_change=True)).assessments
            await rollouts.mark_stale(connection, self._agent)
        while await self._catch_up(tenant, if_stale=False) != "done":
            async with self._database.transaction(tenant) as connection:
                now = await rollouts.standing(connection, self._agent)
            if all(now.assurance(version).as_of > begun for version in now.models):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def take_labels(self, tenant: str) -> None:
        for _ in range(_BATCHES_OF_A_TURN):
            async with self._database.transaction(tenant) as connection:
                if ended := await decisions.take_ended(connection, self._agent, _JOBS_AT_ONCE):
                    await self._learn_from(connection, ended)
            if len(ended) < _JOBS_AT_ONCE:
                return

    async def _learn_from(self, connection: Connection, ended: Sequence[decisions.Ended]) -> None:
        if not (planned := [job for job in ended if job.planned]):
            return
        # This locks the rollout. Whoever writes labels does that first, or two would deadlock.
        await rollouts.mark_stale(connection, self._agent)
        with_no_tool = []
        for job in planned:
            records = await decisions.opening(connection, job.uid)
            found = await self._labels_in(connection, records, completed=job.completed)
            await labels.save_planners(connection, self._agent, job.uid, found)
            if any(each.first and each.row["tool"] is None for each in found):
                with_no_tool.append(job.uid)
        await unmatched.mark(connection, with_no_tool)
        await assessment.look_for_new_topics(connection, self._agent)

    async def _new_tools(self, connection: Connection) -> set[str]:
        versions = await labels.offered_in_sample(connection, self._agent, predictions.RECENT_EVIDENCE)
        offered = await self._versions.definitions(connection, versions)
        return {tool for each in offered.values() for tool in self._tools.keys() - each.tools.keys()}

    async def _labels_in(
        self, connection: Connection, records: Sequence[Link], *, completed: bool
    ) -> list[Labelling]:
        try:
            pins = (link.data["agent_version"] for link in records if link.kind == Pinned.KIND)
            pinned = await self._versions.definitions(connection, pins)
            return await asyncio.to_thread(rows.planners_labels, records, pinned, completed=completed)
        except Exception as error:  # One unreadable job must not hold up all that follow it.
            log_fault("Learning from a job", error)
            return []

    async def _score(self, tenant: str, router: Router, seconds: float) -> bool:
        """Whether it got through every label in about that time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            async with self._scoring[tenant, router.version]:
                if not await self._score_some(tenant, router):
                    return True
        return False

    async def _score_some(self, tenant: str, router: Router) -> bool:
        """False once none is left. Labels that come meanwhile wait for the next time, or it might never end."""
        async with self._database.transaction(tenant) as connection:
            batch = await predictions.unscored(connection, self._agent, router.version, _SCORED_AT_ONCE)
            offered = await self._versions.definitions(connection, (label.offered for label in batch))
        if not batch:
            return False
        examples = [rows.example_of(label.row) for label in batch]
        opinions = [self._opinion(router, label.decision) for label in batch]
        results = await asyncio.to_thread(rows.score, router, examples, self._floors, opinions)
        scored = []
        for label, (call, right) in zip(batch, results, strict=True):
            # Whoever could not choose a tool has said nothing against it.
            was_missing = call and label.offered and call.tool not in offered[label.offered].tools
            scored.append((label, call, None if was_missing else right))
        async with self._database.transaction(tenant) as connection:
            await predictions.save(connection, self._agent, router.version, scored)
        return len(batch) == _SCORED_AT_ONCE

    def _opinion(self, router: Router, decision: Decided) -> Opinion | None:
        """The agent file's model is scored with the remote model's help, where it had that."""
        tier = self._models.remote if router is self._models.file_router else None
        said = decision.remote
        return opinion_in(said) if tier and said and said["basis"] == tier.basis else None

    async def _is_training_due(self, connection: Connection, standing: Standing) -> bool:
        if standing.training or standing.in_force.canary:
            return False
        has_models = standing.stored.champion or standing.stored.challenger
        if has_models and standing.trained_from != standing.file.version:
            return True  # The agent's examples, its tools or Twogear itself have changed.
        tally = await labels.tally(connection, self._agent, standing.trained_through)
        champion = standing.assurance(standing.champion)
        return not evidence.rows_until_training(tally.teaching.total(), tally.new, champion)
