"""What agents offer at /v1/systemone, and the record of what was answered there."""

from dataclasses import asdict, dataclass, field

from twogear.engine.audit import register
from twogear.store import links
from twogear.store.database import Connection


@dataclass(frozen=True)
class Offer:
    heads: dict[str, str] = field(default_factory=dict)
    """Each trained question's version among the agent's models."""
    entailment: str | None = None
    """The digest of the entailment model's files."""
    entailment_label: int = 0


async def announce(connection: Connection, agent: str, offer: Offer) -> None:
    await connection.execute(
        "INSERT INTO question_offers VALUES ($1, $2) ON CONFLICT (agent) DO UPDATE SET body = $2",
        *(agent, asdict(offer)),
    )


async def offers(connection: Connection) -> dict[str, Offer]:
    """Of every agent. One whose System 1 is off offers nothing, whatever it once did."""
    rows = await connection.fetch(
        """SELECT file_models.agent, body FROM file_models
           LEFT JOIN question_offers ON question_offers.agent = file_models.agent AND version IS NOT NULL"""
    )
    return {agent: Offer(**body or {}) for agent, body in rows}


async def is_halted(connection: Connection) -> bool:
    return bool(await connection.fetchval("SELECT EXISTS (SELECT FROM halts WHERE system1)"))


async def record(connection: Connection, batch: register.QuestionsAnswered, *, again: bool) -> None:
    """`again`: an earlier try may have committed unseen."""
    if again:
        chain = await connection.fetchval("SELECT register FROM tenants FOR NO KEY UPDATE")
        if await connection.fetchval(
            """SELECT EXISTS (SELECT FROM audit
               WHERE chain = $1 AND kind = 'questions_answered' AND data ->> 'batch' = $2)""",
            *(chain, batch.batch),
        ):
            return
    await links.enter(connection, batch)
