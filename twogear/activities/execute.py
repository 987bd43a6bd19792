"""Calling a tool: claim the call, make it, record what came of it."""

import asyncio
import copy
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from twogear.activities.delegate import Delegate
from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.errors import Unavailable
from twogear.engine.job import checks, effects, machine
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Progressed, Rejudged
from twogear.engine.job.state import JobState
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.faults import log_fault
from twogear.store import agents
from twogear.store import effects as ledger
from twogear.store.journal import Edit, JobEnded
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import Context
from twogear.tools.toolbox import Toolbox

_IN_FLIGHT_SECONDS = 0.25
_UNRESOLVED_SECONDS = 5.0
_PROGRESS_SECONDS = 0.5


@dataclass(frozen=True)
class _Offer:
    """How a tool describes itself just before a claim. With neither field, it is gone."""

    descriptor: Descriptor | None = None
    outage: str | None = None


class Executor:
    def __init__(self, runtime: Runtime, toolbox: Toolbox) -> None:
        self._runtime, self._toolbox = runtime, toolbox
        self._overdue: set[asyncio.Task[None]] = set()
        """Writes that have timed out and run on. The event loop holds its tasks only weakly."""

    async def begin(self, edit: Edit) -> Work | None:
        job, state, call = edit.job, edit.job.state, edit.job.state.calls[0]
        tool = (await edit.terms()).definition.tools[call.exchange.tool]
        if call.delegation and call.is_open_elsewhere and tool.name in self._runtime.spec.harnesses:
            # An answer sets the remote agent to work again.
            if call.delegation.request and _is_halted(edit, tool.name) and not state.ending:
                machine.hold(job, "halted")
                return None
            return Delegate(self._runtime, edit.ref, state, tool).run
        if call.phase == "claimed":
            effects.record_failed_attempt(job, tool, "interrupted", effects.INTERRUPTED)
            return None
        if call.phase == "allowed":
            return await self._look_up(edit, tool.name, partial(self._claim, tool))
        check = tool.rules.check  # A deploy may have taken it away.
        return await self._look_up(edit, check.tool if check else "", partial(self._claim_check, tool))

    async def _look_up(
        self, edit: Edit, name: str, claim: Callable[[_Offer, Edit], Awaitable[Work | None]]
    ) -> Work | None:
        """A server may be slow to describe a tool, so it is asked with no lock held."""
        tool, ticket = self._runtime.definition.tools.get(name), edit.job.state.ticket
        if tool is None or tool.server is None:
            return await claim(_Offer(tool.descriptor if tool else None), edit)

        async def ask_server() -> Step:
            try:
                offer = _Offer(await self._toolbox.current(tool, fresh=tool.rules.effect != "read"))
            except Unavailable as error:
                offer = _Offer(outage=str(error))
            return unless_stale(ticket, partial(claim, offer))

        return ask_server

    async def _is_accepted(self, edit: Edit, offered: Descriptor) -> bool:
        runtime = self._runtime
        server = runtime.definition.tools[offered.name].server
        if server is None:
            return True  # A Python tool changes only with a deploy.
        signed_by = runtime.spec.mcp[server].signed_by
        return await agents.pinned(edit.connection, runtime.spec.name, offered, signed_by) == offered

    async def _claim(self, tool: Tool, offer: _Offer, edit: Edit) -> Work | None:
        job, call, live, terms = edit.job, edit.job.state.calls[0], offer.descriptor, await edit.terms()
        if _is_halted(edit, tool.name):
            machine.hold(job, "halted")
        elif live is None and offer.outage is None:
            effects.record_failed_attempt(job, tool, "refused", f"{tool.name} is no longer on offer")
        elif live and not await self._is_accepted(edit, live):
            machine.hold(job, "tool_changed")
        elif live and live != tool.descriptor:
            # The call goes back to the gate, and its approval no longer fits.
            await self._runtime.pin(edit, terms.definition.describing(live))
            self._runtime.definition = self._runtime.definition.describing(live)
        elif (tool.rules.effect == "read" or await _is_clear_of_others(edit, tool)) and effects.claim(
            job, tool, terms
        ):
            if call.has_duplicate:
                await ledger.dismiss_duplicates(edit.connection, edit.ref.uid, call.fingerprint)
            if offer.outage is not None:
                effects.record_failed_attempt(job, tool, "unsent", offer.outage)
            elif tool.name in self._runtime.spec.harnesses:
                return Delegate(self._runtime, edit.ref, job.state, tool).run
            else:
                return partial(self._call, edit, tool, call.id, call.attempts)
        return None

    async def _call(self, claimed: Edit, tool: Tool, call_id: int, attempt: int) -> Step | None:
        ref, state, reports = claimed.ref, claimed.job.state, asyncio.Queue[str]()
        context = self._context(state, reports.put_nowait)
        sending = asyncio.ensure_future(self._send(tool, state.calls[0].exchange.args, context))
        reporting = asyncio.ensure_future(
            self._report(ref, Progressed(step=call_id, tool=tool.name, text=""), reports)
        )
        try:
            # An undo belongs to a job that is ending already.
            if not state.ending and not await self._runtime.endings.unless_ended(
                ref, asyncio.shield(sending)
            ):
                context.cancellation.set()
                if tool.rules.effect == "read":
                    return None
            outcome, latency_ms = await sending
        finally:
            sending.cancel()
            reporting.cancel()
        record = partial(_record, tool, call_id, attempt)
        if outcome.late and tool.rules.effect != "read":
            self._overdue.add(task := asyncio.create_task(self._await_late(ref, outcome.late, record)))
            task.add_done_callback(self._overdue.discard)
        return partial(record, outcome, latency_ms)

    async def _await_late(
        self, ref: JobRef, late: Awaitable[Outcome], record: Callable[..., Awaitable[None]]
    ) -> None:
        try:
            await self._runtime.commit_with_retry(ref, partial(record, await late, 0.0, alone=True))
        except Exception as error:
            log_fault(f"Job {ref.uid}: a late answer", error)

    async def _report(self, ref: JobRef, record: Progressed, reports: asyncio.Queue[str]) -> None:
        """The newest report, at growing intervals, so that a talkative tool does not swell the audit."""

        async def add(text: str) -> None:
            with suppress(Unavailable, JobEnded):
                async with self._runtime.journal.edit(ref, by_workflow=True) as edit:
                    if (call := edit.job.state.call) and (call.id, call.phase) == (record.step, "claimed"):
                        edit.job.add(replace(record, text=text))

        for count in itertools.count():
            text = await reports.get()
            while not reports.empty():
                text = reports.get_nowait()
            await asyncio.shield(add(text))
            await asyncio.sleep(_PROGRESS_SECONDS * (1 + count / 10))

    def _context(self, state: JobState, on_progress: Callable[[str], None] = lambda text: None) -> Context:
        # A tool may change what it is given. The job's state must not change with it.
        key = state.idempotency_key(state.calls[0].id)
        return Context(state.id, state.tenant, key, copy.deepcopy(state.context), on_progress)

    async def _send(self, tool: Tool, args: dict[str, Any], context: Context) -> tuple[Outcome, float]:
        """The outcome, and how many milliseconds it took."""
        # The job's rules, at wherever this worker finds the tool.
        server, began = self._runtime.definition.tools[tool.name].server, time.perf_counter()
        outcome = await self._toolbox.call(tool.changed(server=server), copy.deepcopy(args), context)
        return outcome, round((time.perf_counter() - began) * 1000, 2)

    async def _claim_check(self, tool: Tool, offer: _Offer, edit: Edit) -> Work | None:
        job, live = edit.job, offer.descriptor
        if tool.rules.check and edit.switches.stop(tool.rules.check.tool):
            machine.hold(job, "halted")
            return None
        if live and not await self._is_accepted(edit, live):
            machine.hold(job, "tool_changed")
            return None
        if (probe := checks.begin(job, await edit.terms())) is None:
            return None
        if live is None:
            error = offer.outage or f"{probe.tool.name} is no longer on offer"
            checks.record_failed_check(job, probe.tool, error, 0.0, transient=offer.outage is not None)
            return None
        ticket, context = job.state.ticket, self._context(job.state)

        async def look() -> Step:
            return unless_stale(
                ticket,
                partial(_record_check, tool, probe, *await self._send(probe.tool, probe.args, context)),
            )

        return look


async def _is_clear_of_others(edit: Edit, tool: Tool) -> bool:
    """Whether a write may be claimed, given what other jobs have done with the very same call."""
    job, call, frame = edit.job, edit.job.state.calls[0], edit.job.state.frame
    reads = list(frame.expectations.values()) if frame and not (call.purpose or call.doubt) else []
    # A parent and its children are one piece of work, in which a repeat needs approval.
    related = (job.state.parent or job.state.child_count) and not (call.done_in_family or call.purpose)
    family = edit.family if related and not call.attempts else None
    connection, uid, in_turn = edit.connection, edit.ref.uid, bool(reads or family)
    others = await ledger.duplicates(connection, uid, tool.name, call.fingerprint, in_turn=in_turn)
    if others.unresolved and not call.doubt:
        machine.hold(job, "same_call_unresolved", _UNRESOLVED_SECONDS)
    elif in_turn and others.in_flight:
        job.pause = _IN_FLIGHT_SECONDS
    elif others.done_at and any(read.read_at <= others.done_at for read in reads):
        job.add(Rejudged(step=call.id, stale=True))
    elif (others.lost or (call.held_behind and others.done_at)) and not call.has_duplicate:
        job.add(Rejudged(step=call.id, has_twin=True))
    elif others.done_at and family and await ledger.done_in_family(connection, uid, family, call.fingerprint):
        job.add(Rejudged(step=call.id, repeated=True))
    else:
        return True
    return False


async def _record(
    tool: Tool,
    call_id: int,
    attempt: int,
    outcome: Outcome,
    latency_ms: float,
    edit: Edit,
    *,
    alone: bool = False,
) -> None:
    """`alone`: no driver goes on from here."""
    job, answer = edit.job, outcome.value if outcome.status == "ok" else outcome.error or ""
    # If it is late, another worker has given this attempt up, and the workflow no longer waits for it.
    edit.wake = (
        effects.record_answer(job, tool, call_id, attempt, outcome.status, answer, latency_ms) or alone
    )
    if alone:
        machine.settle(job)


async def _record_check(
    tool: Tool, probe: checks.Probe, outcome: Outcome, latency_ms: float, edit: Edit
) -> None:
    if outcome.status == "ok":
        checks.conclude(edit.job, tool, probe, effects.storable(outcome.value), latency_ms)
    else:
        transient = outcome.status != "refused"
        checks.record_failed_check(edit.job, probe.tool, outcome.error or "", latency_ms, transient=transient)


def _is_halted(edit: Edit, tool: str) -> bool:
    """Halting a playbook halts its steps, and its children's."""
    state = edit.job.state
    return any(map(edit.switches.stop, [tool, *state.within, *([state.frame.name] if state.frame else [])]))
