"""A job worker's learning: it takes labels from ended jobs, scores the models on them, and trains challengers."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from twogear.engine.audit import register
from twogear.engine.audit.chain import Link
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import Training
from twogear.engine.job.records import Decided, Pinned
from twogear.engine.rollout import Rollout
from twogear.engine.spec.agent import Floors
from twogear.engine.spec.catalog import Definition
from twogear.faults import log_fault
from twogear.learning import assessment, evidence, rows
from twogear.serving.model_sets import ModelSets
from twogear.serving.remote_tier import opinion_in
from twogear.store import agents, keys, links
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.learning import decisions, labels, predictions, rollouts, unmatched
from twogear.store.learning.labels import Labelling, StoredLabel
from twogear.store.learning.rollouts import FileModel, Standing
from twogear.store.operations import job_workers
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import RememberingEncoder
from twogear.system1.heads.classifier import Opinion
from twogear.system1.router import Router
from twogear.system1.trained import TrainedModel

LOOK_SECONDS = 2.0
_JOBS_AT_ONCE, _BATCHES_OF_A_TURN, _SCORED_AT_ONCE = 50, 20, 200
_REPORT_SECONDS = 1.0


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
    def __init__(
        self, database: Database, models: ModelSets, file_rows: Callable[[], TrainingSet], floors: Floors
    ) -> None:
        """`file_rows` gives what the agent file's own model is fitted from."""
        self._database, self._models, self._file_rows = database, models, file_rows
        self._agent, self._tools = models.definition.name, models.definition.tools
        self._floors = floors
        # Jobs run in this process too, so there is one fit at a time.
        self._fitting = asyncio.Lock()
        self._versions = agents.Versions()
        self._watched: dict[str, int] = {}
        """By tenant, the assessment that `watch_if_superseded` has kept up with."""

    async def keep_up(self) -> None:
        """Called every LOOK_SECONDS. Any number of workers may."""
        for tenant in await rollouts.tenants_with_work(self._database, self._agent):
            with _apart(tenant):
                await self._catch_up(tenant, if_stale=True)

    async def watch_if_superseded(self, own: FileModel) -> None:
        """During a deploy learning follows a newer file, but this worker's models still act, and may fail."""
        async with self._database.transaction(NO_TENANT) as connection:
            if await rollouts.file_version(connection, self._agent) == own.version:
                return
        for tenant, begun in (await rollouts.assessments_begun(self._database, self._agent)).items():
            if self._watched.get(tenant) != begun:
                with _apart(tenant):
                    await self._watch(tenant, own)
                self._watched[tenant] = begun

    async def _watch(self, tenant: str, own: FileModel) -> None:
        async with self._database.transaction(tenant) as connection:
            followed = await rollouts.standing(connection, self._agent)
            older = await rollouts.standing(connection, self._agent, older=own)
        if untested := older.models - followed.models:
            for version in untested:
                if router := await self._models.router(tenant, version):
                    await self._score(tenant, router)
            async with self._database.transaction(tenant) as connection:
                await assessment.reassess_older(
                    connection, self._agent, own, await self._new_tools(connection)
                )

    async def train_where_due(self) -> None:
        """Apart from `keep_up`, so that a long fit does not delay a withdrawal."""
        for tenant in await rollouts.tenants_with_work(self._database, self._agent):
            await self._train_if_claimed(tenant)

    async def tenants_with_labels(self) -> list[str]:
        async with self._database.transaction(NO_TENANT) as connection:
            tenants = await keys.tenants(connection)
        found = []
        for tenant in tenants:
            async with self._database.transaction(tenant) as connection:
                if await labels.newest(connection, self._agent):
                    found.append(tenant)
        return found

    async def _catch_up(self, tenant: str, *, if_stale: bool) -> bool:
        """False if there was nothing for this worker to do."""
        await self._take_labels(tenant)
        async with self._database.transaction(tenant) as connection:
            standing = await rollouts.standing(connection, self._agent)
            # During a deploy, this is left to the workers that have the newest one's agent file.
            if not self._is_followed(standing):
                return False
            if not (claim := await rollouts.claim_assessment(connection, self._agent)) and if_stale:
                return False
        for version in (standing.champion, standing.in_force.challenger):
            if router := await self._models.router(tenant, version):
                await self._score(tenant, router)
        async with self._database.transaction(tenant) as connection:
            now = await rollouts.standing(connection, self._agent, to_change=True)
            same = (now.champion, now.in_force.challenger) == (
                standing.champion,
                standing.in_force.challenger,
            )
            # Where scoring is slower than training, each challenger would otherwise be replaced untested.
            if same and await self._is_training_due(connection, now):
                await rollouts.ask_for_training(connection, self._agent, assessment.AUTOMATIC)
            new_tools = await self._new_tools(connection)
            await assessment.reassess(connection, self._agent, scored_all=same, new_tools=new_tools)
            if not same:
                await rollouts.mark_stale(connection, self._agent)
            if claim:
                await rollouts.end_assessment(connection, self._agent, claim)
        return True

    async def train(self, tenant: str, by: str) -> Training:
        """Now, or as soon as a training that is under way has ended. An older file's worker waits for a newer's."""
        await self._take_labels(tenant)
        has_asked = False
        while True:
            async with self._fitting:
                async with self._database.transaction(tenant) as connection:
                    now = await rollouts.standing(connection, self._agent, to_change=True)
                    if has_asked and not now.training and not self._is_followed(now):
                        is_trained = now.in_force.champion or now.in_force.challenger
                        return (
                            "in_canary" if now.in_force.canary else "trained" if is_trained else "no_labels"
                        )
                    has_asked = has_asked or not now.training
                    await rollouts.ask_for_training(connection, self._agent, by)
                    claimed = self._is_followed(now) and await rollouts.claim_training(
                        connection, self._agent
                    )
                if claimed:
                    return await self._train(tenant, by)
            await asyncio.sleep(_REPORT_SECONDS)

    async def judge(self, tenant: str) -> None:
        """Returns once the models have met every label, here or on a worker with a newer file."""
        async with self._database.transaction(tenant) as connection:
            begun = (await rollouts.standing(connection, self._agent, to_change=True)).assessments
            await rollouts.mark_stale(connection, self._agent)
        while not await self._catch_up(tenant, if_stale=False):
            async with self._database.transaction(tenant) as connection:
                now = await rollouts.standing(connection, self._agent)
            if all(now.assurance(version).as_of > begun for version in now.models):
                return
            await asyncio.sleep(_REPORT_SECONDS)

    def _is_followed(self, standing: Standing) -> bool:
        return standing.file.version == self._models.file_router.version

    async def _take_labels(self, tenant: str) -> None:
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

    async def _definitions(
        self, connection: Connection, versions: Iterable[str | None]
    ) -> dict[str, Definition]:
        return {each: await self._versions.definition(connection, each) for each in set(versions) if each}

    async def _new_tools(self, connection: Connection) -> set[str]:
        versions = await labels.offered_in_sample(connection, self._agent, predictions.RECENT_EVIDENCE)
        offered = await self._definitions(connection, versions)
        return {tool for each in offered.values() for tool in self._tools.keys() - each.tools.keys()}

    async def _labels_in(
        self, connection: Connection, records: Sequence[Link], *, completed: bool
    ) -> list[Labelling]:
        try:
            pins = (link.data["agent_version"] for link in records if link.kind == Pinned.KIND)
            pinned = await self._definitions(connection, pins)
            return await asyncio.to_thread(rows.planners_labels, records, pinned, completed=completed)
        except Exception as error:  # One unreadable job must not hold up all that follow it.
            log_fault("Learning from a job", error)
            return []

    async def _score(self, tenant: str, router: Router) -> None:
        while True:
            async with self._database.transaction(tenant) as connection:
                batch = await predictions.unscored(connection, self._agent, router.version, _SCORED_AT_ONCE)
                offered = await self._definitions(connection, (label.offered for label in batch))
            if not batch:
                return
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

    async def _train_if_claimed(self, tenant: str) -> None:
        async with self._fitting:
            async with self._database.transaction(tenant) as connection:
                standing = await rollouts.standing(connection, self._agent)
                if not standing.training or not self._is_followed(standing):
                    return
                by = await rollouts.claim_training(connection, self._agent)
            if by:
                await self._train(tenant, by)

    async def _train(self, tenant: str, by: str) -> Training:
        """Whatever comes of it, the claim ends. Only a lost worker or database leaves it to be taken up again."""
        async with self._database.transaction(tenant) as connection:
            through = await labels.newest(connection, self._agent)

        async def end() -> None:
            async with self._database.transaction(tenant) as connection:
                await rollouts.end_training(
                    connection, self._agent, through, self._models.file_router.version
                )

        try:
            outcome = await self._make_challenger(tenant, by)
        except Unavailable:
            raise
        except Exception:
            await end()
            raise
        await end()
        return outcome

    async def _make_challenger(self, tenant: str, by: str) -> Training:
        async with self._database.transaction(tenant, "snapshot") as connection:
            before = await rollouts.standing(connection, self._agent)
            stored = await labels.for_training(connection, self._agent, evidence.MOST_TRAINING_ROWS)
            offered = await self._definitions(connection, (each.offered for each in stored))
            stored = [each for each in stored if not rows.is_outdated(each, offered, self._tools)]
            released = await rollouts.labels_to_refit(connection, self._agent, before.in_force.champion)
        # A person promoted what a released model's labels teach, so the same labels fitted anew take its place.
        if refit := [each for each in stored if each.number in released]:
            stored = refit
        elif before.in_force.canary:
            return "in_canary"
        if not stored:
            return "no_labels"
        current = () if refit else (before.champion, before.in_force.challenger)
        if (router := await self._fit(tenant, stored, unless=current)) is None:
            return "unchanged"
        await self._models.registry.store(self._agent, router, tenant=tenant)
        async with self._database.transaction(tenant) as connection:
            now = await rollouts.standing(connection, self._agent, to_change=True)
            if refit and now.in_force.champion == before.in_force.champion:
                rollout = replace(now.stored, champion=router.version)
            elif now.in_force.canary:
                return "in_canary"
            else:
                rollout = replace(now.stored, challenger=router.version, canary=0.0)
            await self._enter(connection, now, rollout, router, stored, by)
        return "trained"

    async def _fit(
        self, tenant: str, stored: list[StoredLabel], unless: Sequence[str | None]
    ) -> Router | None:
        encoder, step = self._models.file_router.encoder, f"Training on {len(stored)} labels"

        def progress(title: str, steps: Sequence[Any]) -> Iterable[Any]:
            nonlocal step
            for done, each in enumerate(steps):
                step = f"{title}: {done} of {len(steps)}" if len(steps) > 1 else title
                yield each

        def fit() -> Router | None:
            base = self._file_rows()
            training_set = base.for_tools(base.tools, rows.examples_of(stored, self._tools))
            if training_set.version(encoder) in unless:
                return None
            # Not through the cache of heads, which every tenant shares and no erasure reaches.
            remembering = RememberingEncoder(encoder, progress=progress)
            return TrainedModel.fit(remembering, training_set, progress).router(encoder, training_set)

        fitting = asyncio.ensure_future(asyncio.to_thread(fit))
        try:
            while not fitting.done():
                with suppress(Unavailable):
                    async with self._database.transaction(tenant) as connection:
                        await rollouts.report_training(connection, self._agent, step)
                await asyncio.wait([fitting], timeout=_REPORT_SECONDS)
            return fitting.result()
        finally:
            fitting.cancel()  # Or a worker that stops would log it as a task that was destroyed.

    async def _enter(
        self,
        connection: Connection,
        before: Standing,
        rollout: Rollout,
        router: Router,
        stored: list[StoredLabel],
        by: str,
    ) -> None:
        certificate = asdict(router.certificate) if router.certificate else None
        numbers = [each.number for each in stored]
        await rollouts.save_training(
            connection, self._agent, router.version, self._models.basis, numbers, certificate
        )
        if rollout.champion == router.version:
            await rollouts.keep_for_replay(connection, self._agent, router.version)
        await rollouts.drop_old_challengers(connection, self._agent, but=rollout.challenger or "")
        files = before.file.version, *await job_workers.model_versions(connection, self._agent)
        kept = set(filter(None, (*files, rollout.champion, rollout.challenger, *rollout.earlier[-1:])))
        born = {router.version: before.assurance(before.champion).for_successor(certificate, max(numbers))}
        assurances = born | {version: each for version, each in rollout.assurances.items() if version in kept}
        await rollouts.change(connection, self._agent, replace(rollout, assurances=assurances))
        await predictions.keep_only(connection, self._agent, kept)
        planners = sum(each.by_planner for each in stored)
        trained = register.ChallengerTrained(
            agent=self._agent,
            model_version=router.version,
            by=by,
            labels=len(stored) - planners,
            planner_rows=planners,
        )
        await links.enter(connection, trained)
