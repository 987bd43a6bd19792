"""Keeping a model from acting until it has met the tenant's stored checks.

It may be new, have come back, or be an older agent file's. And checks may have come while no worker ran.
"""

import asyncio
import time
from dataclasses import dataclass, replace

from twogear.engine.errors import Unavailable
from twogear.engine.job.commands import JobRef
from twogear.faults import log, log_fault
from twogear.learning.learner import LOOK_SECONDS, Learner
from twogear.serving.model_sets import ModelSet, ModelSets, NotYet

# A job that waited for longer in its activity would keep other tenants' jobs from the worker.
_PATIENCE_SECONDS = 0.5
_SHADOW_SECONDS = 10.0


@dataclass
class _Attempt:
    began: float
    work: "asyncio.Task[None] | None" = None
    ended: float | None = None
    has_failed: bool = False


class Vetting:
    def __init__(self, models: ModelSets, learner: Learner) -> None:
        self._models, self._learner = models, learner
        self._latest: dict[tuple[str, str], _Attempt] = {}

    async def models_of(self, ref: JobRef) -> ModelSet:
        """Raises NotYet while the model is being scored. One that cannot be scored stays in shadow."""
        while not (models := await self._models.of(ref)).shadow:
            key, now = (ref.tenant, models.router.version), time.monotonic()
            attempt = self._latest.get(key)
            if attempt and attempt.ended is not None:
                if attempt.has_failed and now - attempt.ended < _SHADOW_SECONDS:
                    return replace(models, shadow=True)
                if not attempt.has_failed and (now - attempt.ended < LOOK_SECONDS or not models.is_behind):
                    break
                attempt = None
            if attempt is None:
                attempt = self._latest[key] = _Attempt(now)
                attempt.work = asyncio.create_task(self._vet(ref.tenant, models, attempt))
            assert attempt.work
            await asyncio.wait([attempt.work], timeout=max(0, attempt.began + _PATIENCE_SECONDS - now))
            if attempt.ended is None:
                raise NotYet(time.monotonic() - attempt.began)
        return models

    async def _vet(self, tenant: str, models: ModelSet, attempt: _Attempt) -> None:
        version, said = models.router.version, "Jobs of the tenant %s wait while the model %s is scored."
        notice = asyncio.get_running_loop().call_later(LOOK_SECONDS, log.warning, said, tenant, version)
        try:
            if assurance := await self._learner.assess(tenant, models.router):
                await self._models.assure(tenant, version, assurance)
        except Unavailable:
            del self._latest[tenant, version]
            return
        except Exception as error:
            log_fault(f"Scoring a model for the tenant {tenant}", error)
            attempt.has_failed = True
        finally:
            notice.cancel()
        attempt.ended = time.monotonic()

    async def close(self) -> None:
        working = [attempt.work for attempt in self._latest.values() if attempt.work]
        for work in working:
            work.cancel()
        await asyncio.gather(*working, return_exceptions=True)
