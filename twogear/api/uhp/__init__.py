"""The Unified Harness Protocol. An agent is a harness, a conversation a session, and a stretch of a job a response."""

import asyncio

from fastapi import FastAPI

from twogear.api.uhp import files, harnesses, responses, sessions
from twogear.api.uhp.following import Watcher

_GRACE_SECONDS = 2.0


def install(app: FastAPI) -> None:
    app.state.watcher = Watcher(app.state.service)
    for routes in (harnesses, responses, sessions, files):
        app.include_router(routes.router, prefix="/v1", tags=["Unified Harness Protocol"])


def wind_down(app: FastAPI) -> None:
    """The server is stopping. Callers that still wait in a moment are sent away, to resume elsewhere."""
    asyncio.get_running_loop().call_later(_GRACE_SECONDS, app.state.watcher.close)
