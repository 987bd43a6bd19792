"""What a remote System 1 said of an agent's examples, and the calibrations that came of it."""

from collections.abc import Mapping
from typing import Any

from twogear.store.database import Connection


async def votes(connection: Connection, question: str, served_by: str) -> dict[str, Any]:
    query = "SELECT example, vote FROM remote_votes WHERE (question, served_by) = ($1, $2)"
    return {row["example"]: row["vote"] for row in await connection.fetch(query, question, served_by)}


async def save_votes(connection: Connection, question: str, served_by: str, new: Mapping[str, Any]) -> None:
    await connection.executemany(
        "INSERT INTO remote_votes VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        [(question, served_by, example, new[example]) for example in sorted(new)],
    )


async def calibrations(connection: Connection, basis: str) -> dict[str, Any]:
    """By the model that answered, oldest first."""
    query = "SELECT served_by, body FROM remote_calibrations WHERE basis = $1 ORDER BY stored_at"
    return {row["served_by"]: row["body"] for row in await connection.fetch(query, basis)}


async def save_calibration(connection: Connection, basis: str, served_by: str, body: dict[str, Any]) -> None:
    await connection.execute(
        "INSERT INTO remote_calibrations VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", basis, served_by, body
    )
