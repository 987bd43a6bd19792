"""Which agent file learning follows: that of the newest job worker that is alive and has System 1."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict

from twogear.engine.rollout import basis_of
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.system1 import System1Spec
from twogear.serving.remote_tier import AgentRouter
from twogear.store.database import NO_TENANT, Connection, Database
from twogear.store.learning import calibrations, rollouts
from twogear.store.learning.rollouts import FileModel
from twogear.store.operations.job_workers import Rank
from twogear.system1.router import Router


async def file_model(
    database: Database, spec: System1Spec, definition: Definition, router: Router | None, *, shadow: bool
) -> FileModel:
    """It also puts the calibration file on record."""
    sketch = router.calibration_sketch if isinstance(router, AgentRouter) else ""
    async with database.transaction(NO_TENANT) as connection:
        calibration = await calibrations.register(connection, definition.name, sketch)
    max_error = router.max_error if router else spec.max_error
    known = router.heads.familiarity if router else None
    return FileModel(
        version=router.version if router else None,
        basis=basis_of(definition.tools.values(), max_error),
        max_error=max_error,
        mode=spec.mode,
        acts=bool(router) and not shadow,
        sample=spec.sample,
        promote=spec.promote,
        certificate=asdict(router.certificate) if router and router.certificate else None,
        exemplified=known.tools if known else [],
        calibration=calibration,
    )


class Announcer:
    def __init__(self, database: Database, agent: str, own: FileModel) -> None:
        self._database, self._agent, self.own = database, agent, own

    async def announce(self, report: Callable[[Connection], Awaitable[Rank]], *, is_starting: bool) -> None:
        """It asks for its rank again under the lock, or it could undo what a newer worker has just announced."""
        async with self._database.transaction(NO_TENANT) as connection:
            await rollouts.lock_file(connection, self._agent)
            if (await report(connection)).leads_learning:
                await rollouts.announce(connection, self._agent, self.own, if_changed=not is_starting)
