"""Routes for whoever watches the server, and the measuring of each request."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import nullcontext
from http import HTTPMethod
from typing import TYPE_CHECKING

from fastapi import FastAPI, Response
from fastapi.routing import iter_route_contexts
from starlette.datastructures import Headers
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twogear.api import probes
from twogear.api.refusals import refusal
from twogear.api.service import Caller, Shared, reply
from twogear.engine.errors import Unavailable
from twogear.engine.policy.roles import OPERATOR
from twogear.telemetry import metrics, traces

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_UNTRACED = ("/healthz", "/readyz", "/metrics")
_METHODS = frozenset(HTTPMethod)


def install(app: FastAPI) -> None:
    app.add_middleware(_Measured, routes=app.routes)

    @app.get("/healthz")
    async def health() -> Response:
        """The process answers. Restarting it would cure no outage of a service, so none is asked."""
        return reply({"status": "ok"})

    @app.get("/readyz", responses={503: {"description": "Postgres does not answer"}})
    async def ready(service: Shared) -> Response:
        """Ready while Postgres answers. Without Temporal, jobs and answers are stored and taken up later."""
        return probes.readiness(await probes.services_up(service.database, service.temporal), ["postgres"])

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics(who: Caller, service: Shared) -> Response:
        """The figures are sums over all tenants, so they are for operators."""
        who.require(OPERATOR, "read metrics")
        return probes.exposition(await probes.installation_gauges(service.database, service.temporal))


class _Measured:
    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._unread = iter_route_contexts(routes)
        self._templates: dict[int, str | None] = {}
        self._tracer = traces.tracer()

    def _template(self, route: BaseRoute | None) -> str | None:
        """An included route's own `path` lacks its prefix. Reading a router builds it, so that waits for need."""
        while route and id(route) not in self._templates and (each := next(self._unread, None)):
            self._templates[id(each.original_route)] = each.path
        return self._templates.get(id(route))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, answered = time.perf_counter(), False

        async def observed(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                route = self._template(scope.get("route")) or "unrouted"
                _note(scope, route, message["status"], time.perf_counter() - began, span)
            await send(message)

        tracer = None if scope["path"] in _UNTRACED else self._tracer
        with (
            traces.request_span(tracer, Headers(scope=scope).get("traceparent", ""))
            if tracer
            else nullcontext()
        ) as span:
            try:
                await self._app(scope, receive, observed)
            except asyncio.CancelledError:
                # Only a server that is stopping cancels a request. Clients know to ask again after a 503.
                if not answered:
                    stopping = Unavailable("The server is stopping. Send the request again.")
                    await refusal(scope, stopping)(scope, receive, observed)


def _note(scope: Scope, route: str, status: int, seconds: float, span: "Span | None") -> None:
    # A route's template and a known method, never what the caller wrote: that would be unbounded, and content.
    method = scope["method"] if scope["method"] in _METHODS else "OTHER"
    metrics.http_requests(method, route, status).inc()
    metrics.http_seconds(method, route).observe(seconds)
    if span:
        from opentelemetry.trace import StatusCode

        span.update_name(f"{method} {route}")
        span.set_attributes(
            {"http.request.method": method, "http.route": route, "http.response.status_code": status}
        )
        if status >= 500:
            span.set_status(StatusCode.ERROR)
