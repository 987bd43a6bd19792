"""POST /v1/systemone."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from twogear.api.refusals import too_large
from twogear.api.service import Caller, reply
from twogear.api.systemone.recorder import Recorder
from twogear.api.systemone.request import MAX_BYTES, Body, Inquiry, no_images
from twogear.engine.canonical import digest

if TYPE_CHECKING:
    from twogear.api.systemone.answering import Answerer


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    service = app.state.service
    app.state.answerer = None
    async with Recorder(service.database, service.settings.home / "unrecorded") as app.state.recorder:
        yield


router = APIRouter(lifespan=_lifespan)


async def _text_only(request: Request, who: Caller) -> None:
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise no_images(None)


async def _answerer(app: FastAPI) -> "Answerer":
    if app.state.answerer is None:
        # It brings numpy and the models' code, which most commands never need.
        module = await asyncio.to_thread(import_module, "twogear.api.systemone.answering")
        app.state.answerer = app.state.answerer or module.Answerer(app.state.service)
    answerer: Answerer = app.state.answerer
    return answerer


@router.post("/v1/systemone", response_model=dict[str, Any], dependencies=[Depends(_text_only)])
async def system_one(body: Body, request: Request, who: Caller) -> Response:
    """Answer choice, score and yes/no questions about a text."""
    if not body.assets and len(await request.body()) > MAX_BYTES:
        raise too_large(f"The request is over {MAX_BYTES // 2**20} MiB. Ask less at once.", MAX_BYTES)
    inquiry, answerer = Inquiry.of(body), await _answerer(request.app)
    response, outcomes = await answerer.answer(who, inquiry)
    # The id's second part is kept nowhere, so nobody without it can test a guess against the digest.
    recorded_id, sent = f"req_{secrets.token_hex(8)}", await request.json()
    request_id = f"{recorded_id}_{secrets.token_hex(16)}"
    entry = {
        "id": recorded_id,
        "at": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "by": who.name,
        "model": response["model"],
        "digest": digest([request_id, sent["state"], sent["questions"]]),
        "answers": outcomes,
    }
    request.app.state.recorder.add(who.tenant, entry)
    answered = reply(response)
    answered.headers["x-typesafe-request-id"] = request_id
    return answered
