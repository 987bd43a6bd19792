"""Which version of the Unified Harness Protocol a request under /v1 is served in."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from twogear.api.refusals import Refused, refusal, speaks_protocol

VERSIONS = ("2026-08-11", "2026-09-12", "2026-09-28", "2026-10-04", "2026-10-19")
"""The later ones only add optional chapters, so one set of routes serves them all."""
DEFAULT_VERSION = VERSIONS[-1]


class NegotiateVersion:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not speaks_protocol(scope):
            await self._app(scope, receive, send)
            return
        asked = Headers(scope=scope).get("uhp-version") or DEFAULT_VERSION

        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["UHP-Version"] = asked if asked in VERSIONS else DEFAULT_VERSION
            await send(message)

        if asked in VERSIONS:
            await self._app(scope, receive, stamped)
            return
        unsupported = Refused(
            400,
            "unsupported_protocol_version",
            f"This server does not speak that UHP-Version. Use one of: {', '.join(VERSIONS)}.",
            detail={"supported": list(VERSIONS)},
        )
        await refusal(scope, unsupported)(scope, receive, stamped)
