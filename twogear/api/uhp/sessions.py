"""Routes for sessions."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from twogear.api.native.jobs import cancel
from twogear.api.refusals import Refused
from twogear.api.service import Caller, Service, Shared, reply
from twogear.api.uhp import ids
from twogear.api.uhp.following import Following
from twogear.api.uhp.inputs import invalid
from twogear.api.uhp.projection import Projection
from twogear.engine.job.commands import JobRef
from twogear.engine.policy.roles import Principal
from twogear.store import conversations, responses
from twogear.store.conversations import Conversation

router = APIRouter()

_STATUS = {"running": "in_progress", "waiting": "in_progress", "stopped": "incomplete"}


async def session_named(service: Service, who: Principal, session_id: str) -> Conversation:
    if conversation := ids.conversation_in(session_id, "hsess"):
        async with service.transaction(who) as connection:
            if found := await conversations.find(connection, conversation):
                return found
    raise Refused(404, "session_not_found", "There is no such session. GET /v1/sessions lists them.")


def _view(found: Conversation) -> dict[str, Any]:
    return {
        "id": ids.session(found.id),
        "object": "session",
        "harness_id": ids.harness(found.agent),
        "title": "(erased)" if found.title is None else found.title,
        "status": "incomplete" if found.asking else _STATUS.get(found.status, found.status),
        "created_at": int(found.created_at.timestamp()),
        "updated_at": int(found.updated_at.timestamp()),
    }


def _turn(projection: Projection) -> dict[str, Any]:
    said = []
    for item in projection.stretch.request.get("input", ()):
        if item.get("type") == "input_response":
            said.append(item["answer"])
        elif item.get("type") == "message" and item["role"] == "user":
            said += [part["text"] for part in item["content"] if "text" in part]
    parts = [item["content"][0] for item in projection.output if item["type"] == "message"]
    return {
        "id": projection.id,
        "status": projection.status,
        "user": "\n\n".join(said),
        "assistant": "\n\n".join(part["text"] for part in parts),
        "tools": [item for item in projection.output if item["type"] == "function_call"],
        "files": [citation for part in parts for citation in part["annotations"]],
        "created_at": int(projection.stretch.began_at.timestamp()),
        "completed_at": projection.ended_at,
    }


@router.get("/sessions")
async def list_sessions(
    who: Caller, service: Shared, limit: Annotated[int, Query(ge=1)] = 20, cursor: str = "", harness: str = ""
) -> Response:
    """Newest first, and no more than 100 a page."""
    before, limit, agent = (
        ids.conversation_in(cursor, "hsess"),
        min(limit, 100),
        harness.removeprefix("chrn_"),
    )
    async with service.transaction(who) as connection:
        if cursor and not (before and await conversations.find(connection, before)):
            raise invalid("cursor", "is not from this listing. Pass a page's `next_cursor`.")
        found = await conversations.newest(
            connection, agent=agent if harness else None, before=before, limit=limit + 1
        )
    page = [_view(each) for each in found[:limit]]
    return reply({"sessions": page, "next_cursor": page[-1]["id"] if len(found) > limit else None})


@router.get("/sessions/{session_id}")
async def show_session(session_id: str, who: Caller, service: Shared) -> Response:
    return reply(_view(await session_named(service, who, session_id)))


@router.get("/sessions/{session_id}/turns")
async def list_turns(
    session_id: str, request: Request, who: Caller, service: Shared, follower: Following
) -> Response:
    found = await session_named(service, who, session_id)
    async with service.transaction(who) as connection:
        stretches = await responses.of_conversation(connection, found.id)
    turns = [await follower.catch_up(Projection(stretch, str(request.base_url))) for stretch in stretches]
    # Dropping an input request ends its job, but is no turn.
    shown = [turn for turn in turns if turn.stretch.request or turn.output or turn.status != "cancelled"]
    return reply({"turns": [_turn(turn) for turn in shown]})


@router.post("/sessions/{session_id}/cancel")
async def cancel_session(session_id: str, who: Caller, service: Shared) -> Response:
    """Cancels its open job, also one that waits for an answer. The session can still be continued."""
    await cancel(service, who, JobRef(who.tenant, (await session_named(service, who, session_id)).latest_job))
    return reply(_view(await session_named(service, who, session_id)))
