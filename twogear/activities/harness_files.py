"""Moving files between a job's workspace and a remote harness's session."""

from dataclasses import dataclass
from typing import Any

from twogear.engine.errors import InvalidRequest, NotFound, TooLarge, Unavailable
from twogear.engine.files import MAX_FILE_BYTES, MAX_WORKSPACE_FILES, WRITTEN, confined
from twogear.store.workspace import Workspaces
from twogear.tools.harness import Harness, HarnessError


@dataclass(frozen=True)
class Ferry:
    workspaces: Workspaces
    tenant: str
    job_id: str

    async def load(self, paths: list[str]) -> dict[str, bytes]:
        try:
            return {
                confined(path): await self.workspaces.get(self.tenant, self.job_id, path) for path in paths
            }
        except (InvalidRequest, NotFound) as error:
            raise HarnessError("refused", str(error)) from None
        except Unavailable as error:
            raise HarnessError("unsent", str(error)) from None

    async def bring_back(self, harness: Harness, session: str, since: float) -> dict[str, Any]:
        """Every file of the session that the workspace did not hold as it is when the task began.

        Safe to repeat: a file that an earlier try has brought is named again.
        """
        held = await self.workspaces.listing(self.tenant, self.job_id)
        older = {file.path for file in held if file.written_at.timestamp() < since}
        written, left = [], []
        for file in (await harness.listing(session))[:MAX_WORKSPACE_FILES]:
            name = str(file.get("filename"))
            try:
                written += await self._copy(harness, file, confined(name), older)
            except (InvalidRequest, TooLarge) as error:
                left.append({"file": name, "why": str(error)})
            except HarnessError as error:
                if error.status != "refused":
                    raise
                left.append({"file": name, "why": str(error)})
        return {WRITTEN: written} | ({"files_left_behind": left} if left else {})

    async def _copy(self, harness: Harness, file: dict[str, Any], path: str, older: set[str]) -> list[str]:
        if (body := await harness.download(file, MAX_FILE_BYTES)) is None:
            raise TooLarge(f"It is over {MAX_FILE_BYTES // 2**20} MiB.")
        if path in older and body == await self.workspaces.get(self.tenant, self.job_id, path):
            return []
        return [await self.workspaces.put(self.tenant, self.job_id, path, body)]
