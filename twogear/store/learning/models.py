"""Trained models and their encoders, as bytes, and a remote model's votes and calibrations."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twogear.store.database import Connection

GRAPH, TOKENIZER = "model.onnx", "tokenizer.json"
_PART_BYTES = 8 * 2**20
_OWNER = "current_setting('twogear.tenant')"


@dataclass(frozen=True)
class StoredModel:
    encoder: str
    """The encoder's identity."""
    max_error: float
    heads: bytes


async def exists(connection: Connection, agent: str, version: str) -> bool:
    query = "SELECT EXISTS (SELECT FROM models WHERE (agent, version) = ($1, $2))"
    return bool(await connection.fetchval(query, agent, version))


async def save(connection: Connection, agent: str, version: str, model: StoredModel) -> None:
    await connection.execute(
        f"INSERT INTO models VALUES ({_OWNER}, $1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        *(agent, version, model.encoder, model.max_error, model.heads),
    )


async def find(connection: Connection, agent: str, version: str) -> StoredModel | None:
    row = await connection.fetchrow(
        "SELECT encoder, max_error, heads FROM models WHERE (agent, version) = ($1, $2) ORDER BY stored_at LIMIT 1",
        *(agent, version),
    )
    return None if row is None else StoredModel(*row)


async def bases(connection: Connection, agent: str | None) -> dict[str, str]:
    """For each model that this tenant has trained, the tools and bound that it holds for."""
    rows = await connection.fetch("SELECT version, basis FROM trainings WHERE agent = $1", agent)
    return {row["version"]: row["basis"] for row in rows}


async def has_encoder(connection: Connection, identity: str) -> bool:
    query = "SELECT EXISTS (SELECT FROM encoders WHERE identity = $1)"
    return bool(await connection.fetchval(query, identity))


async def save_encoder(connection: Connection, identity: str, graph: bytes, tokenizer: bytes) -> None:
    for file, body in ((GRAPH, graph), (TOKENIZER, tokenizer)):
        for part, start in enumerate(range(0, len(body), _PART_BYTES)):
            await connection.execute(
                f"INSERT INTO encoders VALUES ({_OWNER}, $1, $2, $3, $4) ON CONFLICT DO NOTHING",
                *(identity, file, part, body[start : start + _PART_BYTES]),
            )


async def write_encoder(connection: Connection, identity: str, folder: Path) -> None:
    """Writes GRAPH and TOKENIZER into the folder."""
    for file in (GRAPH, TOKENIZER):
        parts = connection.cursor(
            "SELECT DISTINCT ON (part) body FROM encoders WHERE (identity, file) = ($1, $2) ORDER BY part",
            *(identity, file),
            prefetch=1,
        )
        with (folder / file).open("wb") as out:
            async for row in parts:
                out.write(row[0])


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
