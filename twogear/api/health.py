"""Routes for whoever watches the server."""

from fastapi import FastAPI, Response

from twogear.api.service import Shared, reply
from twogear.store.database import NO_TENANT


def install(app: FastAPI) -> None:
    @app.get("/healthz")
    async def health(service: Shared) -> Response:
        async with service.database.transaction(NO_TENANT):
            return reply({"status": "ok"})
