"""Routes for tasks and their responses."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse

from twogear.api.guards import ExactJson
from twogear.api.native.jobs import cancel
from twogear.api.refusals import Refused, refusal
from twogear.api.service import Caller, Shared, reply
from twogear.api.uhp import tasks
from twogear.api.uhp.following import Follower, Following
from twogear.api.uhp.inputs import NewTask, invalid
from twogear.api.uhp.projection import Projection
from twogear.schemas.api import to_json
from twogear.store import responses

router = APIRouter(route_class=ExactJson)

LastEventId = Annotated[int | None, Header(ge=0)]


def _stream(follower: Follower, projection: Projection, after: int | None) -> Response:
    async def frames() -> AsyncIterator[str]:
        with suppress(Refused):  # Erased while it was being read.
            async with aclosing(follower.follow(projection)) as batches:
                async for events in batches:
                    unseen = [event for event in events if after is None or event["sequence_number"] > after]
                    framed = (
                        f"id: {event['sequence_number']}\nevent: {event['type']}\ndata: {to_json(event)}\n\n"
                        for event in unseen
                    )
                    yield "".join(framed) or ": keep-alive\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(frames(), media_type="text/event-stream", headers=headers)


async def _finished(
    request: Request, follower: Follower, projection: Projection, *, has_key: bool
) -> Response:
    async with aclosing(follower.follow(projection)) as batches:
        async for events in batches:
            if not events and await request.is_disconnected():
                break
    if projection.done:
        return reply(projection.response())
    message = f"The server is stopping, and the task goes on. Read it later at /v1/responses/{projection.id}."
    response = refusal(
        request.scope, Refused(503, "harness_unavailable", message, detail={"response_id": projection.id})
    )
    if not has_key:
        response.headers["X-Should-Retry"] = "false"  # Or OpenAI's SDKs would start the task a second time.
    return response


@router.post("/responses")
async def create_response(
    new: NewTask,
    request: Request,
    who: Caller,
    service: Shared,
    follower: Following,
    idempotency_key: Annotated[str | None, Header()] = None,
    last_event_id: LastEventId = None,
) -> Response:
    """Start a task, continue a session or answer an input request. A repeated `Idempotency-Key` starts nothing."""
    first = await tasks.accepted_before(service, who, idempotency_key)
    if first is None and last_event_id is not None:
        raise invalid(
            "Last-Event-ID", "resumes no task. Send its Idempotency-Key too, or GET /v1/responses/ID."
        )
    stretch = first or await tasks.accept(service, who, new, idempotency_key)
    projection = Projection(stretch, str(request.base_url))
    if first:
        await follower.catch_up(projection)
    if new.stream:
        return _stream(follower, projection, last_event_id)
    if new.background:
        return reply(projection.response())
    return await _finished(request, follower, projection, has_key=bool(idempotency_key))


@router.get("/responses/{response_id}")
async def show_response(
    response_id: str,
    request: Request,
    who: Caller,
    service: Shared,
    follower: Following,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=0)] = None,
    last_event_id: LastEventId = None,
) -> Response:
    """With `stream` or `Last-Event-ID`, its events: from the first, or from after the one that is named."""
    projection = Projection(await tasks.stretch_named(service, who, response_id), str(request.base_url))
    if stream or last_event_id is not None:
        return _stream(follower, projection, starting_after if last_event_id is None else last_event_id)
    return reply((await follower.catch_up(projection)).response())


@router.get("/responses/{response_id}/input_items")
async def list_input_items(response_id: str, who: Caller, service: Shared) -> Response:
    items = (await tasks.stretch_named(service, who, response_id)).request.get("input", [])
    data = [
        {"id": f"in_{response_id.removeprefix('resp_')}_{index}"} | item for index, item in enumerate(items)
    ]
    return reply({"object": "list", "data": data, "has_more": False})


@router.post("/responses/{response_id}/cancel")
async def cancel_response(
    response_id: str, request: Request, who: Caller, service: Shared, follower: Following
) -> Response:
    """A write in flight is seen to its end first. A response that has ended, if only to ask, stays as it is."""
    stretch = await tasks.stretch_named(service, who, response_id)
    projection = await follower.catch_up(Projection(stretch, str(request.base_url)))
    if not projection.done:
        await cancel(service, who, stretch.job)
    return reply((await follower.catch_up(projection)).response())


@router.delete("/responses/{response_id}")
async def delete_response(response_id: str, who: Caller, service: Shared) -> Response:
    """It can no longer be read or continued. Its job goes on, and stays on record."""
    stretch = await tasks.stretch_named(service, who, response_id)
    async with service.transaction(who) as connection:
        await responses.delete(connection, stretch)
    return reply({"id": response_id, "object": "response", "deleted": True})
