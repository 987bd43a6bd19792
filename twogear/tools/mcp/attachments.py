"""Images, sound and other files in an MCP result. They go to the workspace, and the result names them."""

import base64
import hashlib
import mimetypes
from typing import Any

from twogear.engine.errors import InvalidRequest, TooLarge
from twogear.faults import log_fault
from twogear.tools.python.parameters import Context
from twogear.tools.workspace import Files


class Attachments:
    def __init__(self, files: Files | None, context: Context) -> None:
        self._files, self._context = files, context

    async def take_from(self, value: Any) -> Any:
        """The value, with a path in place of the base64 of each file. Servers put these in structured results too."""
        if isinstance(value, list):
            return [await self.take_from(part) for part in value]
        if not isinstance(value, dict):
            return value
        key = "data" if "mimeType" in value and value.get("type") in ("image", "audio", "blob") else None
        key = key or ("blob" if "uri" in value else None)
        if key and isinstance(value.get(key), str):
            try:
                body = base64.b64decode("".join(value[key].split()), validate=True)
            except ValueError:
                return value
            rest = {name: part for name, part in value.items() if name != key}
            return rest | {"bytes": len(body)} | await self._store(body, str(value.get("mimeType")))
        return {name: await self.take_from(part) for name, part in value.items()}

    async def _store(self, body: bytes, media_type: str) -> dict[str, str]:
        """Never raises: the tool has run, and that must reach the record."""
        if self._files is None:
            return {"not_kept": "Only a job on a worker has a workspace."}
        # Named by content, so that a repeated call stores it once.
        name = hashlib.sha256(body).hexdigest()[:16] + (mimetypes.guess_extension(media_type) or ".bin")
        try:
            path = await self._files.put(
                self._context.tenant, self._context.job_id, f"attachments/{name}", body
            )
        except (InvalidRequest, TooLarge) as error:
            return {"not_kept": str(error)}
        except Exception as error:
            log_fault("Storing a file from an MCP server", error)
            return {"not_kept": "The workspace could not be written to."}
        return {"path": path}
