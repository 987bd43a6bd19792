"""execute: claim a call, make it, record what came of it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from twogear.activities.delegate import Delegate
from twogear.activities.gate import judge_due_calls
from twogear.activities.runtime import Runtime
from twogear.engine.errors import Unavailable
from twogear.engine.job import checks, effects, machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Definition, Descriptor, Tool
from twogear.store import agents
from twogear.store import effects as ledger
from twogear.store.journal import Edit
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import Context
from twogear.tools.toolbox import Toolbox

_READ_ON_SECONDS = 0.25

Work = Callable[[], Awaitable[JobChange]]
"""A call that is on record, to be made once its transaction has committed."""


@dataclass(frozen=True)
class _LiveDescriptor:
    """How a tool described itself just before a claim. Looking may take a while, so no lock is held."""

    name: str
    descriptor: Descriptor | None = None
    outage: str | None = None


class Executor:
    def __init__(self, runtime: Runtime, toolbox: Toolbox) -> None:
        self._runtime, self._toolbox = runtime, toolbox
        self._in_flight: dict[JobRef, asyncio.Future[JobChange]] = {}

    async def execute(self, ref: JobRef) -> JobChange:
        # Temporal may give up on an attempt that is only slow. The call itself goes on, and its
        # result is recorded; a retry that lands on this worker waits for it.
        if ref not in self._in_flight:
            self._in_flight[ref] = asyncio.ensure_future(self._execute(ref))
            self._in_flight[ref].add_done_callback(lambda done: self._forget(ref, done))
        return await asyncio.shield(self._in_flight[ref])

    def _forget(self, ref: JobRef, done: asyncio.Future[JobChange]) -> None:
        del self._in_flight[ref]
        if not done.cancelled():
            done.exception()  # Marks it as seen, or asyncio would log its text.

    async def _execute(self, ref: JobRef) -> JobChange:
        sighting = await self._look(self._runtime.journal.last_seen(ref))
        while True:
            async with self._runtime.edit(ref) as edit:
                job, state = edit.job, edit.job.state
                if machine.due(state, job.now) != "execute":
                    return job
                call, definition = state.calls[0], await self._runtime.pinned(edit)
                tool, work = definition.tools[call.exchange.tool], None
                if call.is_open_elsewhere and tool.name in self._runtime.spec.harnesses:
                    assert call.delegation
                    # An answer sets the remote agent to work again.
                    if call.delegation.request and _is_halted(edit, tool) and not state.ending:
                        machine.hold(job, "halted")
                        return job
                    attach = Delegate(self._runtime, ref, state, tool).run
                    break
                if call.phase == "claimed":
                    effects.record_failed_attempt(job, tool, "interrupted", effects.INTERRUPTED, {})
                    return job
                if sighted := sighting is not None and sighting.name == _next_tool(state, definition):
                    assert sighting is not None
                    prepare = self._claim if call.phase == "allowed" else self._begin_check
                    work = await prepare(ref, edit, definition, sighting)
            if sighted:
                return await work() if work else job
            sighting = await self._look(state, definition)
        return await attach()

    async def _look(
        self, state: JobState | None, definition: Definition | None = None
    ) -> _LiveDescriptor | None:
        name = state and _next_tool(state, definition or self._runtime.definition)
        if not name:
            return None
        tool = self._runtime.definition.tools.get(name)
        if tool is None:
            return _LiveDescriptor(name)
        if name in self._runtime.spec.harnesses:
            return _LiveDescriptor(name, tool.descriptor)
        try:
            return _LiveDescriptor(name, await self._toolbox.current(tool, fresh=tool.rules.effect != "read"))
        except Unavailable as error:
            return _LiveDescriptor(name, outage=str(error))

    async def _is_accepted(self, edit: Edit, offered: Descriptor) -> bool:
        runtime = self._runtime
        server = runtime.definition.tools[offered.name].server
        if server is None:
            return True  # A Python tool changes only with a deploy.
        signed_by = runtime.spec.mcp[server].signed_by
        return await agents.pinned(edit.connection, runtime.spec.name, offered, signed_by) == offered

    async def _claim(
        self, ref: JobRef, edit: Edit, definition: Definition, sighting: _LiveDescriptor
    ) -> Work | None:
        job, call, live = edit.job, edit.job.state.calls[0], sighting.descriptor
        tool = definition.tools[sighting.name]
        twin = (
            None
            if tool.rules.effect == "read"
            else await ledger.duplicate(edit.connection, ref.uid, call.fingerprint)
        )
        if _is_halted(edit, tool):
            machine.hold(job, "halted")
        elif live is None and sighting.outage is None:
            effects.record_failed_attempt(job, tool, "refused", f"{tool.name} is no longer on offer", {})
        elif live and not await self._is_accepted(edit, live):
            machine.hold(job, "tool_changed")
        elif live and live != tool.descriptor:
            await self._adopt(edit, definition, live)
        elif twin == "open":
            machine.hold(job, "same_call_unresolved")
        elif twin and not call.has_twin:
            job.add("rejudged", {"step": call.step, "has_twin": True})
        elif effects.claim(job, tool, edit.policy_version, edit.tenant):
            if twin:
                await ledger.dismiss_duplicates(edit.connection, ref.uid, call.fingerprint)
            if sighting.outage is None:
                return self._call(ref, job.state, tool)
            effects.record_failed_attempt(job, tool, "unsent", sighting.outage, {})
        await judge_due_calls(self._runtime, edit)
        return None

    async def _adopt(self, edit: Edit, definition: Definition, live: Descriptor) -> None:
        """Pin the tool's new descriptor. The call goes back to the gate, and its approval no longer fits."""
        await self._runtime.pin(edit, definition.describing(live))
        self._runtime.definition = self._runtime.definition.describing(live)

    def _sender(self, ref: JobRef, state: JobState, tool: Tool, args: dict[str, Any]) -> Awaitable[Outcome]:
        key = state.idempotency_key(state.calls[0].step)
        context = Context(
            job_id=state.id, tenant=ref.tenant, idempotency_key=key, context=_copy(state.context)
        )
        # The job's rules, at wherever this worker finds the tool.
        server = self._runtime.definition.tools[tool.name].server
        here = Tool(descriptor=tool.descriptor, rules=tool.rules, server=server)
        return self._toolbox.call(here, _copy(args), context)

    def _call(self, ref: JobRef, state: JobState, tool: Tool) -> Work:
        if tool.name in self._runtime.spec.harnesses:
            return Delegate(self._runtime, ref, state, tool).run

        async def work() -> JobChange:
            until = time.monotonic() + _READ_ON_SECONDS
            job, following = await self._attempt(ref, state, tool, until)
            while following:
                job, following = await self._attempt(ref, job.state, following, until)
            return job

        return work

    async def _attempt(
        self, ref: JobRef, state: JobState, tool: Tool, until: float
    ) -> tuple[JobChange, Tool | None]:
        """Make the claimed call. Also gives the tool of a read that was claimed along with its result."""
        call, following = state.calls[0], None
        attempt = (call.step, call.attempts)
        began, sending = time.perf_counter(), self._sender(ref, state, tool, call.exchange.args)
        outcome = await (
            self._runtime.endings.unless_ended(ref, sending) if tool.rules.effect == "read" else sending
        )
        timing = {"latency_ms": round((time.perf_counter() - began) * 1000, 2)}

        async def write(edit: Edit) -> None:
            nonlocal following
            now, following = edit.job.state.call, None
            if outcome is None or edit.job.state.ended or now is None or (now.step, now.attempts) != attempt:
                return
            # Late: another worker has given this attempt up, and the workflow no longer waits for it.
            late = edit.wake = now.phase != "claimed"
            if outcome.status == "ok":
                effects.succeed(edit.job, tool, effects.storable(outcome.value), timing | {"late": late})
            elif not late or (outcome.status == "timeout" and now.phase == "unknown"):
                effects.record_failed_attempt(edit.job, tool, outcome.status, outcome.error or "", timing)
            await judge_due_calls(self._runtime, edit)
            if not late and time.monotonic() < until:
                following = await self._claim_next_read(ref, edit)

        job = await self._runtime.insist(ref, write)
        return job, following

    async def _claim_next_read(self, ref: JobRef, edit: Edit) -> Tool | None:
        """This saves a commit. Only for Python tools, since no server may be asked while the job is locked."""
        state, definition = edit.job.state, await self._runtime.pinned(edit)
        if machine.due(state, edit.job.now) != "execute" or state.calls[0].phase != "allowed":
            return None
        tool = definition.tools[state.calls[0].exchange.tool]
        here = self._runtime.definition.tools.get(tool.name)
        if tool.rules.effect != "read" or here is None or here.server:
            return None
        return (
            tool
            if await self._claim(ref, edit, definition, _LiveDescriptor(tool.name, here.descriptor))
            else None
        )

    async def _begin_check(
        self, ref: JobRef, edit: Edit, definition: Definition, sighting: _LiveDescriptor
    ) -> Work | None:
        job, state, live = edit.job, edit.job.state, sighting.descriptor
        if edit.switches.stop(sighting.name):
            machine.hold(job, "halted")
            return None
        if live and not await self._is_accepted(edit, live):
            machine.hold(job, "tool_changed")
            return None
        policy = await self._runtime.versions.policy(edit.connection, edit.policy_version)
        probe = checks.begin(job, definition, policy, edit.tenant)
        if probe is None:
            return None
        if live is None:
            error = sighting.outage or f"{sighting.name} is no longer on offer"
            checks.record_failed_check(job, probe, error, {}, transient=sighting.outage is not None)
            return None
        tool, position = definition.tools[state.calls[0].exchange.tool], state.records

        async def work() -> JobChange:
            began = time.perf_counter()
            outcome = await self._sender(ref, state, probe.tool, probe.args)
            timing = {"latency_ms": round((time.perf_counter() - began) * 1000, 2)}

            async def write(edit: Edit) -> None:
                if edit.job.state.records != position:
                    return
                if outcome.status == "ok":
                    checks.conclude(edit.job, tool, probe, effects.storable(outcome.value), timing)
                else:
                    checks.record_failed_check(
                        edit.job, probe, outcome.error or "", timing, transient=outcome.status != "refused"
                    )
                await judge_due_calls(self._runtime, edit)

            return await self._runtime.insist(ref, write)

        return work


def _is_halted(edit: Edit, tool: Tool) -> bool:
    """Halting a playbook halts its steps."""
    run = edit.job.state.run
    return edit.switches.stop(tool.name) or (run is not None and edit.switches.stop(run.name))


def _copy(values: dict[str, Any]) -> dict[str, Any]:
    """A tool may change what it is given. The job's state must not change with it."""
    return dict(json.loads(json.dumps(values)))


def _next_tool(state: JobState, definition: Definition) -> str | None:
    """The tool that is about to be called: the call's own, or its check's."""
    call = state.call
    tool = definition.tools.get(call.exchange.tool) if call else None
    if call is None or tool is None or call.phase == "claimed":
        return None
    return tool.rules.check.tool if call.phase == "unknown" and tool.rules.check else tool.name
