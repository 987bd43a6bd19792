"""The HTTP application, and the server that runs it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from twogear import telemetry
from twogear.api import console, health, mcp, systemone, uhp
from twogear.api.guards import NegotiateVersion, RequestGuard
from twogear.api.native import audit, calls, control, insight, jobs, promotion, review
from twogear.api.refusals import Refused, refusal, speaks_protocol
from twogear.api.service import Service
from twogear.engine.errors import ConfigError, InvalidRequest, TwogearError
from twogear.faults import log_fault

_WAITERS_GRACE_SECONDS = 2.0


def create_app(service: Service) -> FastAPI:
    # The interactive docs pages are off: they load scripts from another site.
    app = FastAPI(
        title="Twogear",
        version=version("twogear"),
        docs_url=None,
        redoc_url=None,
        openapi_url="/api/openapi.json",
        # Its own spans and logs quote addresses and exceptions, to whichever provider a tool has set up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    app.add_middleware(RequestGuard)
    app.add_middleware(_QuietFaults)
    app.add_middleware(NegotiateVersion)
    for routes in (jobs, calls, audit, control, insight, review, promotion):
        app.include_router(routes.router, prefix="/api")
    app.include_router(mcp.router)
    for part in (systemone, uhp, console, health):
        part.install(app)

    @app.exception_handler(TwogearError)
    async def refused(request: Request, error: TwogearError) -> Response:
        return refusal(request.scope, error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "the body"
        cause = first["msg"].removeprefix("Value error, ")
        message = f"{field} is wrong: {cause}. Correct it, and send the request again."
        if isinstance(error.body, bytes):
            message = "The body was not sent as JSON. Send it with `Content-Type: application/json`."
        if not speaks_protocol(request.scope):
            return refusal(request.scope, InvalidRequest(message))
        param = field if first["loc"][1:] else None
        return refusal(request.scope, Refused(400, "invalid_input", message, param=param))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        code = "not_found" if error.status_code == 404 else "invalid_request"
        if speaks_protocol(request.scope):
            code = "invalid_input" if error.status_code == 400 else f"twogear_{code}"
        message = f"{str(error.detail).rstrip('.')}. /api/openapi.json lists the routes."
        if code == "not_found" and request.url.path.startswith(("/mcp", "/api/api/")):
            message = (
                "There is no such route. An MCP client's URL ends in /mcp/AGENT, with the agent's name. "
                "TWOGEAR_URL is the server's address, with no /api or /mcp after it."
            )
        response = refusal(request.scope, Refused(error.status_code, code, message))
        response.headers.update(error.headers or {})
        return response

    return app


class _QuietFaults:
    """Keeps an exception's text, which may quote a request, out of the server's log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            log_fault("A request", error)
            code = "twogear_internal_error" if speaks_protocol(scope) else "internal_error"
            response = refusal(scope, Refused(500, code, "The server failed. See its log."))
            with suppress(RuntimeError):  # A streamed response has already begun.
                await response(scope, receive, send)


@asynccontextmanager
async def serving(service: Service, listener: socket.socket) -> AsyncIterator[str]:
    """Serve until the block ends. Yields the URL."""
    host, port = listener.getsockname()[:2]
    app = create_app(service)
    async with running(app, listener, grace_seconds=5):
        if service.local_key is None:  # `twogear serve`, which is there to stay.
            mcp.preload()
        telemetry.listeners.add(service.watcher.committed)
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            telemetry.listeners.discard(service.watcher.committed)
            asyncio.get_running_loop().call_later(_WAITERS_GRACE_SECONDS, service.watcher.close)
    service.watcher.close()  # The loop may end before that timer does.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Whoever runs the server decides when it stops.


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --port, or 0 for any."
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it each reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def running(app: ASGIApp, listener: socket.socket, *, grace_seconds: int) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="on",
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=grace_seconds,
    )
    server = _Server(config)
    task = asyncio.ensure_future(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task
