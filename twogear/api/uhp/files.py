"""Routes for uploads, and for the files in a session's workspace."""

import asyncio
import io
import zipfile
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response, UploadFile

from twogear.api.downloads import download
from twogear.api.refusals import Refused
from twogear.api.service import Caller, Service, Shared, reply
from twogear.api.uhp import ids
from twogear.api.uhp.inputs import file_name, within_limit
from twogear.api.uhp.sessions import session_named
from twogear.engine.limits import File
from twogear.engine.policy.roles import Principal
from twogear.store import workspace

router = APIRouter()


def _not_found() -> Refused:
    return Refused(
        404, "file_not_found", "There is no such file. GET /v1/sessions/ID/files lists a session's."
    )


def _view(conversation: str, file: File) -> dict[str, Any]:
    return {
        "id": ids.file(conversation, file.path),
        "object": "file",
        "container_id": ids.container(conversation),
        "filename": file.path,
        "bytes": file.size,
        "created_at": int(file.written_at.timestamp()),
    }


async def _read(service: Service, who: Principal, container_id: str, file_id: str) -> tuple[str, bytes]:
    if conversation := ids.conversation_in(container_id, "cntr_"):
        async with service.database.transaction(who.tenant, "snapshot") as connection:
            for file in await workspace.listing(connection, conversation):
                if ids.file(conversation, file.path) == file_id:
                    return file.path, await workspace.get(connection, conversation, file.path)
    raise _not_found()


@router.post("/files")
async def upload_file(
    file: UploadFile, who: Caller, service: Shared, purpose: Annotated[str, Form()] = "user_data"
) -> Response:
    """Tasks can attach it by its id for 24 hours."""
    name, body = file_name(file.filename or "upload", "file"), within_limit(await file.read())
    async with service.transaction(who) as connection:
        upload, at = await workspace.save(connection, who.tenant, name, body)
    times = {"created_at": int(at.timestamp()), "expires_at": int((at + workspace.KEPT_FOR).timestamp())}
    return reply(
        {"id": upload, "object": "file", "filename": name, "bytes": len(body), "purpose": purpose, **times}
    )


@router.delete("/files/{file_id}")
async def delete_upload(file_id: str, who: Caller, service: Shared) -> Response:
    """A session that it was attached to keeps its copy."""
    async with service.transaction(who) as connection:
        if not await workspace.delete(connection, file_id):
            raise Refused(404, "file_not_found", "There is no such upload. It may have expired.")
    return reply({"id": file_id, "object": "file", "deleted": True})


@router.get("/sessions/{session_id}/files")
async def list_files(session_id: str, who: Caller, service: Shared) -> Response:
    conversation = (await session_named(service, who, session_id)).id
    async with service.transaction(who) as connection:
        return reply(
            {
                "files": [
                    _view(conversation, file) for file in await workspace.listing(connection, conversation)
                ]
            }
        )


@router.get("/sessions/{session_id}/files/archive")
async def download_archive(session_id: str, who: Caller, service: Shared) -> Response:
    conversation, packed = (await session_named(service, who, session_id)).id, io.BytesIO()
    async with service.long_reads, service.database.transaction(who.tenant, "snapshot") as connection:
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in await workspace.listing(connection, conversation):
                body = await workspace.get(connection, conversation, file.path)
                await asyncio.to_thread(archive.writestr, file.path, body)
    return download(f"{session_id}.zip", packed.getvalue())


@router.get("/containers/{container_id}/files/{file_id}/content")
async def download_file(container_id: str, file_id: str, who: Caller, service: Shared) -> Response:
    return download(*await _read(service, who, container_id, file_id))


@router.get("/containers/{container_id}/files/{file_id}/pdf")
async def preview_file(container_id: str, file_id: str, who: Caller, service: Shared) -> Response:
    """The protocol's answer for a server that renders no previews."""
    await _read(service, who, container_id, file_id)
    raise Refused(501, "preview_unavailable", "This server renders no previews. Download the file's content.")
