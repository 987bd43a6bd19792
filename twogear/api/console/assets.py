"""The style sheet, the script and the icon."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from twogear.engine.errors import NotFound

router = APIRouter()

_TYPES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


@cache
def _read(name: str) -> bytes:
    return (files(__package__) / "static" / name).read_bytes()


@cache
def address(name: str) -> str:
    """It changes with the file, so a browser may keep what it has."""
    return f"/static/{name}?v={hashlib.sha256(_read(name)).hexdigest()[:12]}"


@router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in _TYPES:
        raise NotFound("The console has no such file. Load the page again.")
    headers = {"Cache-Control": "max-age=86400", "X-Content-Type-Options": "nosniff"}
    return Response(_read(name), headers=headers, media_type=_TYPES[name])
