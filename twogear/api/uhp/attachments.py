"""Putting a task's attachments in its session's workspace."""

from collections.abc import Sequence

from twogear.api.refusals import Refused
from twogear.api.uhp import ids
from twogear.api.uhp.inputs import Attachment, invalid
from twogear.engine.files import require_room
from twogear.store import uploads, workspace
from twogear.store.database import Connection


def _no_upload() -> Refused:
    return Refused(
        404, "file_not_found", "A file_id is unknown or has expired. Upload the file again.", param="input"
    )


async def paths(connection: Connection, conversation: str | None, given: Sequence[Attachment]) -> list[str]:
    """Where they will go. Whatever is wrong with them shows here, before anything has changed."""
    sizes: dict[str, int] = {}
    for each in given:
        name, size = await _uploaded(connection, each.upload) if each.upload else ("", len(each.body or b""))
        sizes[each.name or name] = size
    if len(sizes) < len(given):
        raise invalid("input", "has two files of the same name. Give each its own `filename`.")
    require_room(await workspace.listing(connection, conversation) if conversation else [], sizes)
    return list(sizes)


async def _uploaded(connection: Connection, upload: str) -> tuple[str, int]:
    if ids.could_be_file(upload) and (found := await uploads.name_and_size(connection, upload)):
        return found
    raise _no_upload()


async def put(connection: Connection, conversation: str, job_uid: str, path: str, given: Attachment) -> None:
    body = await uploads.use(connection, given.upload, job_uid) if given.upload else given.body
    if body is None:
        raise _no_upload()
    await workspace.put(connection, conversation, job_uid, path, body)
