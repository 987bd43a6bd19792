"""What each of a tenant's models makes of the labelled decisions that it was not trained on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

from twogear.engine.canonical import dumps, loads
from twogear.engine.job.encoding import decode
from twogear.engine.job.records import Decided
from twogear.engine.rollout import Assurance, Draw
from twogear.schemas.system1 import Prediction
from twogear.store.database import Connection

RECENT_EVIDENCE = 4000
"""A new model is tried on this many labels, and every model is watched on as many."""

_UNSCORED = f"""
    FROM (SELECT number, example, offered, job, seq FROM labels
          WHERE agent = $1 AND (draw IS NOT NULL OR NOT by_planner)
          ORDER BY number DESC LIMIT {RECENT_EVIDENCE}) recent
    WHERE number NOT IN (SELECT unnest(labels) FROM trainings WHERE (agent, version) = ($1, $2))
        AND NOT EXISTS (SELECT FROM predictions WHERE (agent, model_version, label) = ($1, $2, number))"""


@dataclass(frozen=True)
class Unscored:
    number: int
    row: dict[str, Any]
    offered: str | None
    decision: Decided


@dataclass(frozen=True)
class StoredPrediction:
    label: int
    draw: Draw | None
    by_planner: bool
    first: bool
    tool: str | None
    confidence: float
    familiar: bool
    """Whether it would be made with no certificate."""
    inferred: bool
    follow_up: bool
    right: bool | None
    """None: the label has no arguments to hold an inferred one against, or was chosen without this tool on offer."""


async def unscored(connection: Connection, agent: str, version: str, limit: int) -> list[Unscored]:
    """Oldest first."""
    rows = await connection.fetch(
        f"""SELECT number, example, offered, data
            FROM (SELECT * {_UNSCORED} ORDER BY number LIMIT $3) label
            JOIN audit ON (audit.chain, audit.seq) = (label.job, label.seq) ORDER BY number""",
        *(agent, version, limit),
    )
    return [
        Unscored(number, loads(row), offered, cast(Decided, decode(Decided.KIND, data, None)))
        for number, row, offered, data in rows
    ]


async def count_unscored(connection: Connection, agent: str, version: str) -> int:
    return int(await connection.fetchval(f"SELECT count(*) {_UNSCORED}", agent, version))


async def save(
    connection: Connection,
    agent: str,
    version: str,
    scored: Sequence[tuple[Unscored, Prediction | None, bool | None]],
) -> None:
    """Takes each label as it was read, the prediction, and whether that is right.

    A label that has been changed or erased since is passed over. A changed one is scored again.
    """
    none = (None, None, 0.0, False, False, False)

    def columns(call: Prediction | None) -> tuple[Any, ...]:
        if call is None:
            return none
        return (
            call.tool,
            dumps(call.args).encode(),
            call.confidence,
            bool(call.familiar),
            call.inferred,
            call.follow_up,
        )

    query = "SELECT number, example FROM labels WHERE number = ANY($1) ORDER BY number FOR SHARE"
    now = {
        row[0]: loads(row[1]) for row in await connection.fetch(query, [each[0].number for each in scored])
    }
    await connection.executemany(
        """INSERT INTO predictions VALUES (current_setting('twogear.tenant'), $1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
           ON CONFLICT DO NOTHING""",
        [
            (agent, version, label.number, *columns(call), right)
            for label, call, right in scored
            if now.get(label.number) == label.row
        ],
    )


async def compare_again(
    connection: Connection, label: int, is_right: Callable[[str, dict[str, Any], bool], bool | None]
) -> None:
    """For a label that has changed. `is_right` takes a call's tool and arguments, and whether any is inferred."""
    query = (
        "SELECT model_version, tool, args, inferred FROM predictions WHERE label = $1 AND tool IS NOT NULL"
    )
    for version, tool, args, inferred in await connection.fetch(query, label):
        await connection.execute(
            "UPDATE predictions SET is_right = $3 WHERE (label, model_version) = ($1, $2)",
            *(label, version, is_right(tool, loads(args), inferred)),
        )


async def of_model(
    connection: Connection, agent: str, version: str, assurance: Assurance
) -> list[StoredPrediction]:
    """Oldest first: the recent ones, and those that its certificate rests on."""
    low, high, _ = assurance.tests[-1] if assurance.tests else (0, 0, 0)
    own = "SELECT * FROM predictions WHERE (agent, model_version) = ($1, $2)"
    rows = await connection.fetch(
        f"""SELECT label, draw, by_planner, first, own.tool, confidence, familiar, inferred, follow_up, is_right
            FROM (({own} ORDER BY label DESC LIMIT {RECENT_EVIDENCE}) UNION ({own} AND label > $3 AND label <= $4)) own
            JOIN labels ON number = label ORDER BY label""",
        *(agent, version, low, high),
    )
    return [StoredPrediction(*row) for row in rows]


async def keep_only(connection: Connection, agent: str, versions: Collection[str]) -> None:
    delete = "DELETE FROM predictions WHERE agent = $1 AND NOT model_version = ANY($2)"
    await connection.execute(delete, agent, list(versions))
