"""The decision worker: the encoder alone, as a server for job workers. It sees token ids, and keeps nothing."""

import asyncio
import hmac
import itertools
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field, TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from twogear.agent import Agent
from twogear.engine.errors import ConfigError, Unavailable
from twogear.faults import log_fault
from twogear.serving.batcher import Batcher, QueueFull, together
from twogear.settings import Settings
from twogear.store import decision_workers
from twogear.store.address import parse
from twogear.store.database import NO_TENANT, Database
from twogear.store.decision_workers import Endpoint
from twogear.system1.encoder.interface import GPU_BATCH, Reading, Texts
from twogear.system1.encoder.model import Encoder, encoder_in, load_encoder
from twogear.system1.encoder.placement import place
from twogear.system1.encoder.remote import to_bytes
from twogear.system1.encoder.tokens import WINDOW
from twogear.temporal import Running
from twogear.worker.reconciler import every

_Text = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1, max_length=WINDOW)]
_BATCH: TypeAdapter[Texts] = TypeAdapter(Annotated[list[_Text], Field(min_length=1, max_length=GPU_BATCH)])
_FOREVER = timedelta(days=3650)


@asynccontextmanager
async def decision_worker(
    agent: Agent, settings: Settings, database: Database, *_: object
) -> AsyncIterator[Running]:
    encoder, where = await asyncio.to_thread(_placed_encoder, agent, settings)
    listener, host, port = _listen(settings)
    (key, certificate), token = _credentials(), secrets.token_urlsafe(32)
    endpoint = Endpoint(token, host, port, certificate, encoder.identity, encoder.device, encoder.precision)
    server = _Server(_Reader(encoder, token), key + certificate)

    async def report() -> None:
        async with database.transaction(NO_TENANT) as connection:
            await decision_workers.report(connection, agent.name, endpoint)

    await report()
    serving = asyncio.ensure_future(server.serve([listener]))
    reporting = asyncio.ensure_future(every(decision_workers.SIGN_OF_LIFE_SECONDS, report, wait_first=True))
    try:
        yield Running(
            f"It reads texts for the job workers of {agent.name}, at {host}:{port}. {where}", serving
        )
    finally:
        reporting.cancel()
        with suppress(Unavailable):
            async with database.transaction(NO_TENANT) as connection:
                await decision_workers.withdraw(connection, endpoint)
        # A job worker reads for itself whatever goes unanswered, so nothing is waited for.
        server.should_exit = server.force_exit = True
        await asyncio.wait([serving, reporting])


def _placed_encoder(agent: Agent, settings: Settings) -> tuple[Encoder, str]:
    spec = agent.spec.system1
    if spec.mode == "off":
        raise ConfigError(
            f"{agent.name} has `system1.mode: off`, so there is nothing to decide. Remove that line."
        )
    own = (
        encoder_in(Path(spec.model) / "encoder") if spec.model else load_encoder(spec.encoder, settings.cache)
    )
    return place(own, settings.device, settings.backend)


class _Reader:
    """Takes a JSON list of texts as token ids, and answers with their vectors."""

    def __init__(self, encoder: Encoder, token: str) -> None:
        self._encoder, self._authorization, self._batcher = encoder, f"Bearer {token}".encode(), Batcher()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await (await self._answer(Request(scope, receive)))(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        if not hmac.compare_digest(request.headers.get("authorization", "").encode(), self._authorization):
            return Response(status_code=401, headers={"Connection": "close"})
        body = await request.body()
        try:
            return Response(
                await self._batcher.ask(together(self._encoder, self._read, _BATCH.validate_json(body)))
            )
        except ValidationError:
            return Response(status_code=400)
        except QueueFull:
            return Response(status_code=503)
        except Exception as error:
            log_fault("The encoder", error)
            return Response(status_code=500)

    def _read(self, batches: Sequence[Texts]) -> list[bytes]:
        """The batches of several job workers share a pass."""
        whole = self._encoder.runner.read([text for batch in batches for text in batch])
        spans = itertools.pairwise(itertools.accumulate(map(len, batches), initial=0))
        return [to_bytes(Reading(whole.pooled[start:end], whole.tokens[start:end])) for start, end in spans]


class _Server(uvicorn.Server):
    def __init__(self, app: _Reader, key_and_certificate: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads keys only from files.
            print(key_and_certificate, file=file, flush=True)
            config = uvicorn.Config(
                app,
                ssl_certfile=file.name,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=int(_FOREVER.total_seconds()),
            )
            config.load()
        super().__init__(config)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _credentials() -> tuple[str, str]:
    """A key and its certificate, for this process alone. Job workers learn the certificate from Postgres."""
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Twogear decision worker")])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - timedelta(days=1), now + _FOREVER
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private.decode(), builder.sign(key, None).public_bytes(pem).decode()


def _listen(settings: Settings) -> tuple[socket.socket, str, int]:
    """The socket, and the host and port at which job workers are to reach it."""
    try:
        host, port = _host_and_port(settings.decisions_listen)
        host = host or _own_address(settings)
        listener = socket.create_server(
            (host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        public_host, public_port = _host_and_port(settings.decisions_advertise)
        host = public_host or (_own_address(settings) if host in ("0.0.0.0", "::") else host)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The decision worker cannot listen: {error}. Write TWOGEAR_DECISIONS_LISTEN and "
            "TWOGEAR_DECISIONS_ADVERTISE as HOST, HOST:PORT or :PORT. The first must be an address of this "
            "machine, with a port that is free."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, host, public_port or listener.getsockname()[1]


def _host_and_port(address: str | None) -> tuple[str | None, int | None]:
    parts = urlsplit(f"//{address or ''}")
    if parts.netloc != (address or ""):
        raise ValueError(f"{address!r} is no host and port")
    return parts.hostname, parts.port


def _own_address(settings: Settings) -> str:
    """That from which this machine reaches Postgres, which the job workers reach too."""
    given = dict(parse_qsl(urlsplit(parse(settings.database_url or "").urls[0]).query))
    if (host := given.get("host", "/").strip("[]")).startswith("/"):  # A Unix socket.
        return "127.0.0.1"
    family, kind, _, _, address = socket.getaddrinfo(host, 5432, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # This sends nothing.
        return str(route.getsockname()[0])
