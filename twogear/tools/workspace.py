"""The tools that `workspace: true` allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from twogear.engine.errors import InvalidRequest, NotFound, TooLarge, ToolError
from twogear.engine.limits import WRITTEN, File
from twogear.tools.python.declaration import Context, PythonTool, as_python_tool

_RULES: dict[str, dict[str, Any]] = {
    "read_file": {"risk": "low", "effect": "read"},
    # Writing the same bytes to the same path again changes nothing.
    "write_file": {"risk": "medium", "effect": "idempotent"},
    "list_files": {"risk": "low", "effect": "read"},
}
NAMES = tuple(_RULES)


class Files(Protocol):
    async def put(self, tenant: str, job_id: str, path: str, body: bytes) -> str: ...

    async def get(self, tenant: str, job_id: str, path: str) -> bytes: ...

    async def listing(self, tenant: str, job_id: str) -> list[File]: ...


class _Workspace:
    """The docstrings below are what the planner reads."""

    def __init__(self, files: Files | None) -> None:
        self._files = files

    @contextmanager
    def _opened(self) -> Iterator[Files]:
        if self._files is None:
            raise ToolError("The workspace is open only to a job on a worker.")
        try:
            yield self._files
        except (InvalidRequest, NotFound, TooLarge) as error:
            raise ToolError(str(error)) from None

    async def read_file(self, path: str, job: Context) -> bytes:
        """Read a file in this conversation's workspace. The path is relative, like notes/a.txt."""
        with self._opened() as files:
            return await files.get(job.tenant, job.job_id, path)

    async def write_file(self, path: str, content: str, job: Context) -> dict[str, Any]:
        """Create or replace a text file in this conversation's workspace. The user can download it."""
        try:
            body = content.encode()
        except UnicodeEncodeError:
            raise ToolError("The content holds half of a surrogate pair. Write valid Unicode.") from None
        with self._opened() as files:
            return {WRITTEN: [await files.put(job.tenant, job.job_id, path, body)], "bytes": len(body)}

    async def list_files(self, job: Context) -> list[dict[str, Any]]:
        """List the files in this conversation's workspace."""
        with self._opened() as files:
            found = await files.listing(job.tenant, job.job_id)
        return [{"path": file.path, "bytes": file.size} for file in found]


def described() -> list[PythonTool]:
    """The tools with their default rules, and no files behind them yet."""
    workspace = _Workspace(None)
    return [replace(as_python_tool(getattr(workspace, name)), rules=rules) for name, rules in _RULES.items()]


def connected(functions: Sequence[PythonTool], files: Files) -> list[PythonTool]:
    """The same tools, with the workspace's own working on these files."""
    workspace = _Workspace(files)
    return [
        replace(each, function=getattr(workspace, each.descriptor.name))
        if isinstance(getattr(each.function, "__self__", None), _Workspace)
        else each
        for each in functions
    ]
