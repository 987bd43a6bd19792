"""Checking each tenant's traffic for drift, and keeping its alerts up to date."""

import asyncio
from collections.abc import Sequence

from twogear.learning import drift
from twogear.store import alerts, feedback, keys, rollouts
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.feedback import Observed
from twogear.system1.compiler import MAX_CHARACTERS
from twogear.system1.encoder import Encoder, Floats
from twogear.system1.masking import encoder_text

CHECK_SECONDS = 300
# A canary takes some of the jobs, and they say nothing of the champion.
_JOBS_READ = 2 * drift.USUAL_JOBS


class DriftWatch:
    def __init__(self, database: Database, agent: str, encoder: Encoder) -> None:
        self._database, self._agent, self._encoder = database, agent, encoder

    async def check_all(self) -> None:
        """Of several workers one checks a tenant, and only if it has had enough new jobs."""
        async with self._database.transaction(NO_TENANT) as connection:
            tenants = await keys.tenants(connection)
        for tenant in tenants:
            await self.check(tenant, if_due=True)

    async def check(self, tenant: str, *, if_due: bool = False) -> None:
        seconds, jobs = (CHECK_SECONDS - 1, drift.FEWEST_JOBS) if if_due else (0, 0)
        async with self._database.transaction(tenant) as connection:
            watched = await alerts.claim_check(
                connection, self._agent, after_seconds=seconds, after_jobs=jobs
            )
            version = watched and (await rollouts.standing(connection, self._agent)).champion
            if not watched or not version:
                return
            usual, latest = await self._windows(
                connection, version, watched[1] if watched[0] == version else None
            )
        if min(len(usual), len(latest)) < drift.FEWEST_JOBS:
            return
        vectors = [await asyncio.to_thread(self._vectors, side) for side in (usual, latest)]
        first_steps = [[each.decision for each in side] for side in (usual, latest)]
        found = await asyncio.to_thread(drift.drift, first_steps[0], first_steps[1], vectors[0], vectors[1])
        async with self._database.transaction(tenant) as connection:
            # Whoever changes alerts holds this lock first, so none waits for another with the register in hand.
            await rollouts.standing(connection, self._agent, to_change=True)
            for kind in drift.KINDS:
                if kind in found:
                    await alerts.sound(connection, self._agent, version, kind, found[kind])
                else:
                    await alerts.clear(connection, self._agent, version, kind)

    async def _windows(
        self, connection: Connection, version: str, first_job: int | None
    ) -> tuple[list[Observed], list[Observed]]:
        """The model's first jobs and its latest. While it has had few, they are its two halves."""

        def own(seen: Sequence[Observed]) -> list[Observed]:
            return [each for each in seen if each.decision.first and each.decision.model_version == version]

        jobs = feedback.RECENT_JOBS if first_job is None else _JOBS_READ
        first = recent = own(await feedback.observed(connection, self._agent, jobs=jobs))
        if first_job is not None:
            first = own(await feedback.observed(connection, self._agent, jobs=jobs, first_job=first_job))
        elif recent:
            await alerts.watch(connection, self._agent, version, recent[0].number)
        if len(recent) < 2:
            return [], []
        latest = recent[-min(drift.LATEST_JOBS, len(recent) // 2) :]
        return [each for each in first if each.number < latest[0].number][: drift.USUAL_JOBS], latest

    def _vectors(self, jobs: Sequence[Observed]) -> Floats:
        return self._encoder.encode([encoder_text(each.goal[:MAX_CHARACTERS]) for each in jobs if each.goal])
