"""The Unified Harness Protocol. An agent is a harness, a conversation a session, and a stretch of a job a response."""

from fastapi import FastAPI

from twogear.api.uhp import files, harnesses, responses, sessions
from twogear.api.uhp.following import Follower


def install(app: FastAPI) -> None:
    app.state.follower = Follower(app.state.service)
    for routes in (harnesses, responses, sessions, files):
        app.include_router(routes.router, prefix="/v1", tags=["Unified Harness Protocol"])
