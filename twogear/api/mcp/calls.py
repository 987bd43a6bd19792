"""Turning MCP calls into jobs, so that no resend or repeat makes a second write.

A call joins an earlier one if the client gives it the same name, or if it is identical and the client has not
yet been sent the earlier one's outcome. Once it has been, the same call again is a new one.
"""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from twogear.api.native.calls import state_of
from twogear.api.native.jobs import awaited
from twogear.api.service import Service
from twogear.api.starting import AlsoStore, Order, is_callers_own, start
from twogear.api.watcher import Wanted, ended, paused
from twogear.engine.canonical import digest, version_of
from twogear.engine.errors import Conflict, NotFound, Unavailable
from twogear.engine.job.commands import JobRef
from twogear.engine.job.transcript import WAIT
from twogear.engine.policy.roles import Principal
from twogear.engine.spec.catalog import Tool
from twogear.schemas.calls import CallState
from twogear.store import jobs, mcp_calls, workspace
from twogear.store.database import Connection

_HANDLE = re.compile(r"mcp_[0-9a-f]{16}")
_ATTACHMENT = re.compile(r"attachments/[0-9a-f]{16}\.[\w-]+")
_being_told: set[str] = set()
"""Jobs whose outcome this process has sent and is about to mark as told. A client can be quicker than that."""


@dataclass(frozen=True)
class Names:
    """What the client calls this call and its conversation, where it says."""

    call: Any
    conversation: str | None


@dataclass
class Caller:
    """One request of an MCP client."""

    service: Service
    who: Principal
    agent: str
    session: str | None
    context: dict[str, Any]
    wait: float
    outcome_of: JobRef | None = None
    """The job whose outcome the answer holds, if a repeat could join that job."""

    async def tools(self) -> list[Tool]:
        async with self.service.transaction(self.who) as connection:
            definition = await self.service.definition(connection, self.agent)
            scope = await connection.fetchval("SELECT scope FROM tenants")
        usable = (tool for tool in definition.tools.values() if tool.rules.scope in ("default", scope))
        return [tool for tool in usable if tool.name != WAIT]  # It is the planner's own.

    async def call(self, name: str, args: dict[str, Any], names: Names) -> tuple[CallState, bool]:
        """The call's state, and whether it is that of an earlier call."""
        session = self.session or (names.conversation and f"mcp_{version_of(names.conversation)}")
        order = Order(self.agent, self.context, call=(name, args), session=session)
        content = await asyncio.to_thread(digest, [self.who.name, self.agent, name, args, self.context])
        request = version_of(names.call) if names.call else secrets.token_hex(8)
        while True:
            async with self.service.transaction(self.who) as connection:
                tool = (await self.service.definition(connection, self.agent)).tools.get(name)
                reads = tool is not None and tool.rules.effect == "read"
                # A write may be resent over a new connection. A read belongs to the session whose rules need it.
                call = mcp_calls.Identity(digest([content, session if reads else self.session]), request)
                if _being_told:
                    await mcp_calls.told(connection, _being_told)
                earlier = await mcp_calls.join(connection, call)
            if earlier:
                return await self._state(earlier, ended), True
            with suppress(_Overtaken):
                return await (self._read if reads else self._write)(order, call), False

    async def ask_again(self, handle: Any) -> CallState:
        if isinstance(handle, str) and _HANDLE.fullmatch(handle):
            with suppress(NotFound):
                async with self.service.transaction(self.who) as connection:
                    job = await jobs.find(connection, handle)
                    own = await is_callers_own(connection, job, self.who, self.agent)
                if own:
                    return await self._state(job, ended)
        raise NotFound(
            'There is no call with this handle. Use the `handle` of an answer that said "waiting".'
        )

    async def files_in(self, state: CallState) -> list[tuple[str, str, bytes]]:
        """The path, type and bytes of each file that an MCP tool's result names in place of holding it."""
        files = []
        if named := await asyncio.to_thread(dict, _attachments(state.result)):
            async with self.service.transaction(self.who) as connection:
                folder, _ = await workspace.conversation_of(connection, state.job)
                for path, media_type in named.items():
                    with suppress(NotFound):
                        files.append((path, media_type, await workspace.get(connection, folder, path)))
        return files

    def telling(self, job: JobRef) -> Callable[[], Awaitable[None]]:
        """Call this just before the outcome is sent, and what it returns just after."""

        async def mark() -> None:
            try:
                with suppress(Unavailable):  # Then one repeat too many joins the call, and is told so.
                    async with self.service.transaction(self.who) as connection:
                        await mcp_calls.told(connection, [job.uid])
            finally:
                _being_told.discard(job.uid)

        _being_told.add(job.uid)
        return mark

    async def _write(self, order: Order, call: mcp_calls.Identity) -> CallState:
        async def note(connection: Connection, job: JobRef) -> None:
            if not await mcp_calls.note(connection, call, job):
                raise _Overtaken

        return await self._state(await self._start(order, note), paused)

    async def _read(self, order: Order, call: mcp_calls.Identity) -> CallState:
        """Reading twice does no harm, so a read is noted only if it has to be asked for again."""
        state = await self._state(job := await self._start(order), paused)
        self.outcome_of = None
        if not state.ended:
            async with self.service.transaction(self.who) as connection:
                await mcp_calls.note(connection, call, job)
        return state

    async def _start(self, order: Order, also: AlsoStore | None = None) -> JobRef:
        return (await start(self.service, self.who, f"mcp_{secrets.token_hex(8)}", order, also))[0]

    async def _state(self, job: JobRef, wanted: Wanted) -> CallState:
        view = await awaited(self.service, job, wanted, self.wait)
        state = state_of(view.id, view)
        self.outcome_of = job if state.ended else None
        return state


def _attachments(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and "bytes" in value and _ATTACHMENT.fullmatch(str(value.get("path"))):
        yield value["path"], str(value.get("mimeType") or "application/octet-stream")
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _attachments(part)


class _Overtaken(Conflict):
    """An identical call was stored first."""
