"""Each tenant's champion and challenger, and the model that the agent file gives."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from twogear.engine.errors import NotFound
from twogear.engine.rollout import Rollout
from twogear.store.database import Connection

_TENANT = "current_setting('twogear.tenant')"


@dataclass(frozen=True)
class FileModel:
    version: str | None
    """None if System 1 is off."""
    basis: str
    max_error: float
    mode: str | None
    acts: bool


@dataclass(frozen=True)
class Standing:
    file: FileModel
    stored: Rollout
    in_force: Rollout
    """Without the models that were trained for other tools."""
    judgement: dict[str, Any] | None

    @property
    def champion(self) -> str | None:
        return self.in_force.champion or self.file.version

    @property
    def shares(self) -> dict[str, float]:
        """The models that act, and in what share of jobs."""
        rollout, file = self.in_force, self.file
        if file.mode in ("shadow", "off"):
            return {}
        champion = self.champion if rollout.champion or file.acts else None
        shares = ((champion, 1 - rollout.canary), (rollout.challenger, rollout.canary))
        return {version: share for version, share in shares if version and share}


async def announce(connection: Connection, agent: str, model: FileModel) -> None:
    await connection.execute(
        """INSERT INTO file_models VALUES ($1, $2, $3, $4, $5, $6)
           ON CONFLICT (agent) DO UPDATE SET version = $2, basis = $3, max_error = $4, mode = $5, acts = $6""",
        *(agent, *astuple(model)),
    )


async def standing(connection: Connection, agent: str, *, to_change: bool = False) -> Standing:
    query = "SELECT version, basis, max_error, mode, acts FROM file_models WHERE agent = $1"
    if (found := await connection.fetchrow(query, agent)) is None:
        raise NotFound(f"No worker of this release has served {agent!r} yet. Run a job, or start a worker.")
    file = FileModel(*found)
    if to_change:
        await connection.execute(
            f"INSERT INTO rollouts (tenant, agent) VALUES ({_TENANT}, $1) ON CONFLICT DO NOTHING", agent
        )
    row = await connection.fetchrow(
        f"""SELECT champion, challenger, canary, shadowed, earlier, judgement
            FROM rollouts WHERE agent = $1 {"FOR UPDATE" if to_change else ""}""",
        agent,
    )
    if row is None:
        return Standing(file, Rollout(), Rollout(), None)
    query = "SELECT version FROM trainings WHERE (agent, basis) = ($1, $2)"
    usable = {version for (version,) in await connection.fetch(query, agent, file.basis)}
    stored = Rollout(*tuple(row)[:5])
    return Standing(file, stored, stored.among(usable), row["judgement"])


async def change(connection: Connection, agent: str, rollout: Rollout) -> None:
    """After `standing(to_change=True)`."""
    await connection.execute(
        """UPDATE rollouts SET champion = $2, challenger = $3, canary = $4, shadowed = $5, earlier = $6
           WHERE agent = $1""",
        *(agent, *astuple(rollout)),
    )


async def save_judgement(connection: Connection, agent: str, judgement: dict[str, Any]) -> None:
    await connection.execute("UPDATE rollouts SET judgement = $2 WHERE agent = $1", agent, judgement)


async def in_force(connection: Connection, agent: str, basis: str) -> dict[str, Rollout]:
    """By tenant."""
    rows = await connection.fetch("SELECT * FROM rollouts_in_force($1, $2)", agent, basis)
    return {row[0]: Rollout(*tuple(row)[1:]) for row in rows}


async def save_training(
    connection: Connection, agent: str, version: str, basis: str, labels: Sequence[int]
) -> None:
    await connection.execute(
        f"""INSERT INTO trainings VALUES ({_TENANT}, $1, $2, $3, $4)
            ON CONFLICT (tenant, agent, version) DO UPDATE SET basis = $3, labels = trainings.labels || $4""",
        *(agent, version, basis, labels),
    )


async def trained_on(connection: Connection, agent: str, version: str) -> set[int]:
    """The numbers of the labels."""
    query = "SELECT labels FROM trainings WHERE (agent, version) = ($1, $2)"
    return set(await connection.fetchval(query, agent, version) or ())
