"""Training a tenant's challenger, on one worker at a time."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from twogear.engine.audit import register
from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import Training
from twogear.engine.rollout import Rollout
from twogear.learning import evidence, rows
from twogear.serving.model_sets import ModelSets
from twogear.store import agents, links
from twogear.store.database import Connection, Database
from twogear.store.learning import labels, predictions, rollouts
from twogear.store.learning.labels import StoredLabel
from twogear.store.learning.rollouts import Standing
from twogear.store.operations import job_workers
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import RememberingEncoder
from twogear.system1.router import Router
from twogear.system1.trained import TrainedModel

_REPORT_SECONDS = 1.0


class Trainer:
    def __init__(self, database: Database, models: ModelSets, file_rows: Callable[[], TrainingSet]) -> None:
        """`file_rows` gives what the agent file's own model is fitted from."""
        self._database, self._models, self._file_rows = database, models, file_rows
        self._agent, self._tools = models.definition.name, models.definition.tools
        self._versions = agents.Versions()
        # Jobs run in this process too, so there is one fit at a time.
        self._fitting = asyncio.Lock()

    async def train_where_due(self) -> None:
        """Apart from `Learner.keep_up`, so that a long fit does not delay a withdrawal."""
        for tenant in await rollouts.tenants_with_work(self._database, self._agent):
            await self._train_if_claimed(tenant)

    async def train(self, tenant: str, by: str) -> Training:
        """Now, or as soon as a training that is under way has ended. An older file's worker waits for a newer's."""
        has_asked = False
        while True:
            async with self._fitting:
                async with self._database.transaction(tenant) as connection:
                    now = await rollouts.standing(connection, self._agent, to_change=True)
                    if has_asked and not now.training and not self._models.is_followed(now):
                        if outcome := await rollouts.training_outcome(connection, self._agent):
                            return outcome
                        raise RuntimeError("The training failed on a newer worker, whose log has the cause.")
                    has_asked = has_asked or not now.training
                    await rollouts.ask_for_training(connection, self._agent, by)
                    claimed = self._models.is_followed(now) and await rollouts.claim_training(
                        connection, self._agent
                    )
                if claimed:
                    return await self._train(tenant, by)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _train_if_claimed(self, tenant: str) -> None:
        async with self._fitting:
            async with self._database.transaction(tenant) as connection:
                standing = await rollouts.standing(connection, self._agent)
                if not standing.training or not self._models.is_followed(standing):
                    return
                by = await rollouts.claim_training(connection, self._agent)
            if by:
                await self._train(tenant, by)

    async def _train(self, tenant: str, by: str) -> Training:
        """Whatever comes of it, the claim ends. Only a lost worker or database leaves it to be taken up again."""
        async with self._database.transaction(tenant) as connection:
            through = await labels.newest(connection, self._agent)

        async def end(outcome: Training | None) -> None:
            async with self._database.transaction(tenant) as connection:
                await rollouts.end_training(
                    connection, self._agent, through, self._models.file_router.version, outcome
                )

        try:
            outcome = await self._make_challenger(tenant, by)
        except Unavailable:
            raise
        except Exception:
            await end(None)
            raise
        await end(outcome)
        return outcome

    async def _make_challenger(self, tenant: str, by: str) -> Training:
        async with self._database.transaction(tenant, "snapshot") as connection:
            before = await rollouts.standing(connection, self._agent)
            stored = await labels.for_training(connection, self._agent, evidence.MOST_TRAINING_ROWS)
            offered = await self._versions.definitions(connection, (each.offered for each in stored))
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
