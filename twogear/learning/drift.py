"""Whether a model's latest jobs differ from its first ones.

A change must be both large and too unlikely to be chance. Chance alone raises an alert in at most one
check in 500, since each of the four tests is a permutation test at one in 2,000.
"""

import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from twogear.engine.audit.feedback import Observation
from twogear.learning import assessment
from twogear.schemas.learning import AlertKind
from twogear.store import keys
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.learning import alerts, decisions, rollouts
from twogear.store.learning.decisions import Observed
from twogear.system1.compiler import MAX_CHARACTERS
from twogear.system1.data.masking import encoder_text
from twogear.system1.encoder.model import Encoder, Floats

KINDS: tuple[AlertKind, ...] = ("inputs", "confidence", "escalations", "overrides")
USUAL_JOBS, LATEST_JOBS, FEWEST_JOBS = 200, 100, 30

_SHUFFLES = 1999
_INPUT_SHIFT = 0.03
"""The squared distance between the mean vectors, beyond chance. Two domains are about 0.25 apart."""
_CONFIDENCE_FALL, _ESCALATION_RISE, _OVERRIDE_RISE = 0.1, 0.15, 0.1


def _beyond_chance(usual: NDArray[np.floating], latest: NDArray[np.floating]) -> float:
    """How far the squared distance of the means exceeds that of shuffled rows. 0 if any shuffle matches it."""
    if min(len(usual), len(latest)) < FEWEST_JOBS:
        return 0.0
    rows = np.vstack([usual.reshape(len(usual), -1), latest.reshape(len(latest), -1)]).astype(float)
    contrast = np.append(np.full(len(usual), -1 / len(usual)), np.full(len(latest), 1 / len(latest)))
    shuffled = np.random.default_rng(0).permuted(np.tile(contrast, (_SHUFFLES, 1)), axis=1)
    seen, by_chance = np.square(contrast @ rows).sum(), np.square(shuffled @ rows).sum(axis=1)
    return float(seen - by_chance.mean()) if seen > by_chance.max() + 1e-9 else 0.0


def _rise(usual: Sequence[float], latest: Sequence[float], least: float) -> tuple[float, float] | None:
    if not _beyond_chance(np.array(usual, dtype=float), np.array(latest, dtype=float)):
        return None
    before, now = float(np.mean(usual)), float(np.mean(latest))
    return (before, now) if now - before >= least else None


def drift(
    usual: Sequence[Observation], latest: Sequence[Observation], usual_vectors: Floats, latest_vectors: Floats
) -> dict[AlertKind, str]:
    """Takes each job's first decision, and the vectors of the requests."""
    found: dict[AlertKind, str] = {}
    both, jobs = (usual, latest), f"the last {len(latest)} jobs"
    if _beyond_chance(usual_vectors, latest_vectors) >= _INPUT_SHIFT:
        found["inputs"] = f"The requests of {jobs} are unlike this model's first {len(usual)}."
    doubts = [[1 - each.record.confidence for each in side] for side in both]
    if change := _rise(doubts[0], doubts[1], _CONFIDENCE_FALL):
        found["confidence"] = (
            f"Mean confidence fell from {1 - change[0]:.0%} to {1 - change[1]:.0%} in {jobs}."
        )
    escalated = [[each.escalated for each in side] for side in both]
    if change := _rise(escalated[0], escalated[1], _ESCALATION_RISE):
        found["escalations"] = f"Escalations rose from {change[0]:.0%} to {change[1]:.0%} in {jobs}."
    overruled = [[each.overruled for each in side if each.taken] for side in both]
    if change := _rise(overruled[0], overruled[1], _OVERRIDE_RISE):
        found["overrides"] = (
            f"People rejected or edited {change[1]:.0%} of System 1's calls in {jobs}, up from {change[0]:.0%}."
        )
    return {kind: f"{message} Review some of them." for kind, message in found.items()}


CHECK_SECONDS = 300
# A canary takes some of the jobs, and they say nothing of the champion.
_JOBS_READ = 2 * USUAL_JOBS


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
        seconds, jobs = (CHECK_SECONDS - 1, FEWEST_JOBS) if if_due else (0, 0)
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
        # The learner looks when a job of the planner's ends, and one that waits for an answer may never.
        async with self._database.transaction(tenant) as connection:
            await assessment.look_for_new_topics(connection, self._agent)
        if min(len(usual), len(latest)) < FEWEST_JOBS:
            return
        vectors = [await asyncio.to_thread(self._vectors, side) for side in (usual, latest)]
        first_steps = [[each.decision for each in side] for side in (usual, latest)]
        found = await asyncio.to_thread(drift, first_steps[0], first_steps[1], vectors[0], vectors[1])
        async with self._database.transaction(tenant) as connection:
            # Whoever changes alerts holds this lock first, so none waits for another with the register in hand.
            await rollouts.standing(connection, self._agent, to_change=True)
            for kind in KINDS:
                if kind in found:
                    await alerts.sound(connection, self._agent, version, kind, found[kind])
                else:
                    await alerts.clear(connection, self._agent, version, kind)

    async def _windows(
        self, connection: Connection, version: str, first_job: int | None
    ) -> tuple[list[Observed], list[Observed]]:
        """The model's first jobs and its latest. While it has had few, they are its two halves."""

        def own(seen: Sequence[Observed]) -> list[Observed]:
            return [
                each for each in seen if each.decision.first and each.decision.record.model_version == version
            ]

        jobs = decisions.RECENT_JOBS if first_job is None else _JOBS_READ
        first = recent = own(await decisions.observed(connection, self._agent, jobs=jobs))
        if first_job is not None:
            first = own(await decisions.observed(connection, self._agent, jobs=jobs, first_job=first_job))
        elif recent:
            await alerts.watch(connection, self._agent, version, recent[0].number)
        if len(recent) < 2:
            return [], []
        latest = recent[-min(LATEST_JOBS, len(recent) // 2) :]
        return [each for each in first if each.number < latest[0].number][:USUAL_JOBS], latest

    def _vectors(self, jobs: Sequence[Observed]) -> Floats:
        return self._encoder.encode([encoder_text(each.goal[:MAX_CHARACTERS]) for each in jobs if each.goal])
