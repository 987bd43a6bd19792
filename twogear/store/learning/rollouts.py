"""Each tenant's champion and challenger, its trainings, and the model that the agent file gives."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from datetime import datetime
from typing import Any, Literal

from twogear.engine.errors import NotFound
from twogear.engine.job.commands import Training as Outcome
from twogear.engine.rollout import Assurance, Rollout, sample_rate
from twogear.schemas.learning import Training
from twogear.store.database import Connection, Database

_TENANT = "current_setting('twogear.tenant')"
LEASE_SECONDS = 60


@dataclass(frozen=True)
class FileModel:
    version: str | None
    """None if System 1 is off."""
    basis: str
    max_error: float
    mode: str | None
    acts: bool
    sample: float
    promote: Literal["manual", "auto"]
    certificate: dict[str, Any] | None
    """The calibration file's."""
    exemplified: list[str]
    """The tools that it has examples of, and so the only ones for which a request can be familiar."""
    calibration: int = 0
    """The number of the first calibration file that its own repeats."""


@dataclass(frozen=True)
class Standing:
    file: FileModel
    stored: Rollout
    in_force: Rollout
    """Without the models that were trained for other tools."""
    calibrated: dict[str | None, dict[str, Any] | None]
    """By version, the calibration file's certificate."""
    trained_through: int = 0
    trained_from: str | None = None
    """The newest label, and the agent file's model, that the last training started from."""
    training: Training | None = None
    assessments: int = 0
    """How many have begun."""

    @property
    def champion(self) -> str | None:
        return self.in_force.champion or self.file.version

    @property
    def models(self) -> set[str]:
        return set(filter(None, (self.champion, self.in_force.challenger)))

    @property
    def shares(self) -> dict[str, float]:
        """The models that act, and in what share of jobs."""
        rollout, file = self.in_force, self.file
        if file.mode in ("shadow", "off"):
            return {}
        champion = self.champion if rollout.champion or file.acts else None
        shares = ((champion, 1 - rollout.canary), (rollout.challenger, rollout.canary))
        return {version: share for version, share in shares if version and share}

    @property
    def sample_rate(self) -> float:
        warming_up = self.stored.warming_up
        return sample_rate(
            self.file.sample, warming_up=not self.file.acts if warming_up is None else warming_up
        )

    def assurance(self, version: str | None) -> Assurance:
        if known := self.stored.assurances.get(version or ""):
            return known
        # Evidence that is void for one model is void for one that is new, or comes back from long ago.
        certificate, voids = self.calibrated.get(version), self.stored.voids
        is_old = any(self.file.calibration <= int(newest) for newest in voids)
        is_newer = certificate and version == self.file.version and not is_old
        return Assurance(certificate) if is_newer or not voids else Assurance(start=max(voids.values()))


async def lock_file(connection: Connection, agent: str) -> None:
    await connection.execute("SELECT FROM file_models WHERE agent = $1 FOR UPDATE", agent)


async def announce(connection: Connection, agent: str, model: FileModel, *, if_changed: bool) -> None:
    has_changed = await connection.fetchval(
        """INSERT INTO file_models VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
           ON CONFLICT (agent) DO UPDATE SET version = $2, basis = $3, max_error = $4, mode = $5, acts = $6,
               sample = $7, promote = $8, certificate = $9, exemplified = $10, calibration = $11
           WHERE file_models IS DISTINCT FROM excluded RETURNING true""",
        *(agent, *astuple(model)),
    )
    if has_changed or not if_changed:
        await connection.execute("SELECT mark_rollouts_stale($1)", agent)


def _rollout(row: Sequence[Any]) -> Rollout:
    champion, challenger, canary, assurances, *rest = row
    by_version = {version: Assurance(**facts) for version, facts in assurances.items()}
    return Rollout(champion, challenger, canary, by_version, *rest)


async def _announced(connection: Connection, agent: str) -> FileModel:
    found = await connection.fetchrow(
        """SELECT version, basis, max_error, mode, acts, sample, promote, certificate, exemplified, calibration
           FROM file_models WHERE agent = $1""",
        agent,
    )
    if found is None:
        raise NotFound(f"No worker of this release has served {agent!r} yet. Run a job, or start a worker.")
    return FileModel(*found)


async def standing(
    connection: Connection, agent: str, *, to_change: bool = False, file: FileModel | None = None
) -> Standing:
    """For the agent file that learning follows, or for the `file` of one worker."""
    file = file or await _announced(connection, agent)
    if to_change:
        await connection.execute(
            f"INSERT INTO rollouts (tenant, agent) VALUES ({_TENANT}, $1) ON CONFLICT DO NOTHING", agent
        )
    row = await connection.fetchrow(
        f"""SELECT champion, challenger, canary, assurances, warming_up, assessed, earlier, vetoed, voids,
                trained_through, trained_from, training_by, training_since, training_step, assessments
            FROM rollouts WHERE agent = $1 {"FOR UPDATE" if to_change else ""}""",
        agent,
    )
    calibrated = {file.version: file.certificate}
    if row is None:
        return Standing(file, Rollout(), Rollout(), calibrated)
    query = "SELECT version, certificate FROM trainings WHERE (agent, basis) = ($1, $2)"
    usable = {row[0]: row[1] for row in await connection.fetch(query, agent, file.basis)}
    stored = _rollout(tuple(row)[:9])
    through, origin, by, since, step, begun = tuple(row)[9:]
    training = Training(by=by, started_at=since, step=step) if by else None
    return Standing(file, stored, stored.among(usable), usable | calibrated, through, origin, training, begun)


async def change(connection: Connection, agent: str, rollout: Rollout) -> None:
    """After `standing(to_change=True)`."""
    await connection.execute(
        """UPDATE rollouts SET champion = $2, challenger = $3, canary = $4, assurances = $5, warming_up = $6,
               assessed = $7, earlier = $8, vetoed = $9, voids = $10
           WHERE agent = $1""",
        *(agent, *asdict(rollout).values()),
    )


async def in_force(database: Database, agent: str, basis: str) -> dict[str, Rollout]:
    """By tenant."""
    rows = await database.read("SELECT * FROM live_rollouts($1, $2)", agent, basis)
    return {row[0]: _rollout(tuple(row)[1:]) for row in rows}


async def tenants_with_work(database: Database, agent: str) -> list[str]:
    return [row[0] for row in await database.read("SELECT tenants_to_learn_for($1)", agent)]


async def last_assessed(connection: Connection, agent: str) -> int | None:
    """None if the tenant has never had a label."""
    number: int | None = await connection.fetchval("SELECT assessed FROM rollouts WHERE agent = $1", agent)
    return number


async def mark_stale(connection: Connection, agent: str) -> None:
    """Have a worker score the models on any new labels, and look whether a training is due."""
    await connection.execute(
        f"""INSERT INTO rollouts (tenant, agent) VALUES ({_TENANT}, $1)
            ON CONFLICT (agent, tenant) DO UPDATE SET stale = true""",
        agent,
    )


async def claim_assessment(connection: Connection, agent: str) -> datetime | None:
    """If one is due, the end of this worker's claim. It is due again then, unless the worker has ended it."""
    until: datetime | None = await connection.fetchval(
        """UPDATE rollouts
           SET stale = false, assessing_until = now() + make_interval(secs => $2), assessments = assessments + 1
           WHERE agent = $1 AND (stale OR assessing_until <= now()) RETURNING assessing_until""",
        *(agent, LEASE_SECONDS),
    )
    return until


async def end_assessment(connection: Connection, agent: str, claim: datetime) -> None:
    """A later claim stands, since its worker has later labels to see to."""
    await connection.execute(
        "UPDATE rollouts SET assessing_until = NULL WHERE (agent, assessing_until) = ($1, $2)", agent, claim
    )


async def ask_for_training(connection: Connection, agent: str, by: str) -> None:
    """After `standing(to_change=True)`. One that is already asked for, or under way, stands."""
    await connection.execute(
        """UPDATE rollouts
           SET training_by = $2, training_since = now(), training_until = now(), training_step = 'Waiting for a worker'
           WHERE agent = $1 AND training_by IS NULL""",
        *(agent, by),
    )


async def claim_training(connection: Connection, agent: str) -> str | None:
    """Who asked for it, if one is asked for and no living worker has it."""
    by: str | None = await connection.fetchval(
        """UPDATE rollouts SET training_until = now() + make_interval(secs => $2), training_step = 'Reading the labels'
           WHERE agent = $1 AND training_until <= now() RETURNING training_by""",
        *(agent, LEASE_SECONDS),
    )
    return by


async def report_training(connection: Connection, agent: str, step: str) -> None:
    """It renews the worker's claim."""
    await connection.execute(
        """UPDATE rollouts SET training_until = now() + make_interval(secs => $2), training_step = $3
           WHERE agent = $1 AND training_by IS NOT NULL""",
        *(agent, LEASE_SECONDS, step),
    )


async def end_training(
    connection: Connection, agent: str, through: int, file_version: str, outcome: Outcome | None
) -> None:
    await connection.execute(
        """UPDATE rollouts SET training_by = NULL, training_since = NULL, training_step = NULL,
               training_until = NULL, trained_through = $2, trained_from = $3, training_outcome = $4, stale = true
           WHERE agent = $1""",
        *(agent, through, file_version, outcome),
    )


async def training_outcome(connection: Connection, agent: str) -> Outcome | None:
    """That of the last one to end. None after a fault."""
    query = "SELECT training_outcome FROM rollouts WHERE agent = $1"
    outcome: Outcome | None = await connection.fetchval(query, agent)
    return outcome


async def save_training(
    connection: Connection,
    agent: str,
    version: str,
    basis: str,
    labels: Sequence[int],
    certificate: dict[str, Any] | None,
) -> None:
    await connection.execute(
        f"""INSERT INTO trainings VALUES ({_TENANT}, $1, $2, $3, $4, $5, true, false)
            ON CONFLICT (tenant, agent, version) DO UPDATE SET basis = $3, labels = trainings.labels || $4""",
        *(agent, version, basis, labels, certificate),
    )


async def keep_for_replay(connection: Connection, agent: str, version: str) -> None:
    """For a model that is about to act."""
    await connection.execute(
        "UPDATE trainings SET has_acted = true WHERE (agent, version) = ($1, $2)", agent, version
    )


async def drop_old_challengers(connection: Connection, agent: str, but: str) -> None:
    await connection.execute("SELECT drop_old_challengers($1, $2)", agent, but)


async def labels_to_refit(connection: Connection, agent: str, version: str | None) -> set[int]:
    """The numbers of the labels that this model was trained on, if release 0.1 trained it."""
    query = "SELECT labels FROM trainings WHERE (agent, version) = ($1, $2) AND learned_live IS NULL"
    return set(await connection.fetchval(query, agent, version) or ())
