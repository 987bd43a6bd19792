"""Training and judging a tenant's challenger."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from twogear.engine.job.commands import Training
from twogear.learning import judging
from twogear.learning.judging import Labelled, usable
from twogear.serving.model_sets import ModelSets
from twogear.store import keys, labels, links, rollouts
from twogear.store.database import NO_TENANT, Database
from twogear.store.labels import StoredLabel
from twogear.system1.data.training_set import TrainingSet
from twogear.system1.encoder.model import RememberingEncoder
from twogear.system1.trained import TrainedModel


class Retrainer:
    def __init__(
        self, database: Database, lineups: ModelSets, file_lessons: Callable[[], TrainingSet]
    ) -> None:
        """`file_lessons` gives what the agent file's own model is fitted from."""
        self._database, self._lineups, self._file_lessons = database, lineups, file_lessons
        self._agent = lineups.definition.name
        # Jobs run in this process too, so there is one fit at a time.
        self._fitting = asyncio.Lock()

    async def tenants_with_labels(self) -> list[str]:
        async with self._database.transaction(NO_TENANT) as connection:
            tenants = await keys.tenants(connection)
        found = []
        for tenant in tenants:
            async with self._database.transaction(tenant) as connection:
                if await labels.count(connection, self._agent):
                    found.append(tenant)
        return found

    async def train(self, tenant: str, by: str) -> Training:
        async with self._fitting:
            async with self._database.transaction(tenant) as connection:
                before = (await rollouts.standing(connection, self._agent)).in_force
                stored = await labels.of_agent(connection, self._agent)
            rows = [each for each in await self._usable(stored) if not each.held_out]
            if before.canary:
                return "in_canary"
            if not rows:
                return "no_labels"
            base, encoder = await asyncio.to_thread(self._file_lessons), self._lineups.file_router.encoder
            lessons = base.for_tools(base.tools, [each.example for each in rows])
            version = await asyncio.to_thread(lessons.version, encoder)
            if version in (before.champion or self._lineups.file_router.version, before.challenger):
                return "unchanged"
            # Not through the cache of heads, which every tenant shares and no erasure reaches.
            fitted = await asyncio.to_thread(TrainedModel.fit, RememberingEncoder(encoder), lessons)
        await self._lineups.registry.store(self._agent, fitted.router(encoder, lessons), tenant=tenant)
        async with self._database.transaction(tenant) as connection:
            now = await rollouts.standing(connection, self._agent, to_change=True)
            if now.in_force.canary:
                return "in_canary"
            numbers = [each.label.number for each in rows]
            await rollouts.save_training(connection, self._agent, version, self._lineups.basis, numbers)
            await rollouts.change(
                connection, self._agent, replace(now.stored, challenger=version, canary=0.0)
            )
            about = {"agent": self._agent, "model_version": version, "labels": len(rows), "by": by}
            await links.enter(connection, "challenger_trained", about)
        return "trained"

    async def judge(self, tenant: str) -> None:
        """Stores the judgement, since it names jobs, and Temporal keeps none of a caller's text."""
        async with self._database.transaction(tenant, "snapshot") as connection:
            standing = await rollouts.standing(connection, self._agent)
            rollout, stored = standing.in_force, await labels.of_agent(connection, self._agent)
            trained_on = await rollouts.trained_on(connection, self._agent, rollout.challenger or "")
        if (challenger := await self._lineups.router(tenant, rollout.challenger)) is None:
            return
        champion = await self._lineups.router(tenant, rollout.champion)
        champion = champion or (self._lineups.file_router if standing.file.acts else None)

        rows = await self._usable(stored)

        def judged() -> dict[str, object]:
            base = self._file_lessons()
            seen = [example.text for example in (*base.examples, *base.calibration)]
            # From every label: one that was trained on may since have given way to a newer one for its request.
            seen += [label.row["text"] for label in stored if label.number in trained_on]
            unseen = judging.unseen(rows, seen)
            return judging.judge(challenger, champion, unseen).model_dump()

        judgement = await asyncio.to_thread(judged)
        async with self._database.transaction(tenant) as connection:
            await rollouts.save_judgement(connection, self._agent, judgement)

    async def _usable(self, stored: list[StoredLabel]) -> list[Labelled]:
        return await asyncio.to_thread(usable, stored, self._lineups.definition.tools)
