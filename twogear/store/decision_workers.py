"""Where each agent's decision workers can be reached."""

from dataclasses import astuple, dataclass, field

from twogear.store.database import Connection, Database

SIGN_OF_LIFE_SECONDS = 10
_TTL = f"interval '{6 * SIGN_OF_LIFE_SECONDS} seconds'"
_COLUMNS = "token, host, port, certificate, encoder, device, precision"


@dataclass(frozen=True)
class Endpoint:
    token: str = field(repr=False)
    host: str
    port: int
    certificate: str = field(repr=False)
    encoder: str
    """Its identity: the digest of the files, and the back end unless that runs their own graph."""
    device: str
    precision: str


async def report(connection: Connection, agent: str, endpoint: Endpoint) -> None:
    await connection.execute(f"DELETE FROM decision_endpoints WHERE seen_at < now() - {_TTL}")
    await connection.execute(
        f"""INSERT INTO decision_endpoints (agent, {_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
            ON CONFLICT (token) DO UPDATE SET seen_at = now()""",
        agent,
        *astuple(endpoint),
    )


async def withdraw(connection: Connection, endpoint: Endpoint) -> None:
    await connection.execute("DELETE FROM decision_endpoints WHERE token = $1", endpoint.token)


async def endpoints(database: Database, agent: str) -> list[Endpoint]:
    query = f"SELECT {_COLUMNS} FROM decision_endpoints WHERE agent = $1 AND seen_at > now() - {_TTL}"
    return [Endpoint(*row) for row in await database.read(query, agent)]
