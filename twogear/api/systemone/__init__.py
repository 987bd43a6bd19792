"""The System One API."""

from fastapi import FastAPI

from twogear.api.systemone import routes
from twogear.api.systemone.request import ALIASES, OWN_NAME


def install(app: FastAPI) -> None:
    app.include_router(routes.router)


def served_models() -> list[dict[str, str]]:
    own = "Twogear's System 1, with the default agent's trained questions. An agent's name works as a model too."
    alias = f"Another name for {OWN_NAME}, for clients that send it by default. It is not Jev."
    return [
        {"name": name, "description": own if name == OWN_NAME else alias, "release_date": "2026-12-25"}
        for name in ALIASES
    ]
