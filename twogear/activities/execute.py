"""Calling a tool: claim the call, make it, record what came of it."""

import copy
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from twogear.activities.delegate import Delegate
from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.errors import Unavailable
from twogear.engine.job import checks, effects, machine
from twogear.engine.job.records import Rejudged
from twogear.engine.spec.catalog import Descriptor, Tool
from twogear.store import agents
from twogear.store import effects as ledger
from twogear.store.journal import Edit
from twogear.tools.outcome import Outcome
from twogear.tools.python.declaration import Context
from twogear.tools.toolbox import Toolbox


@dataclass(frozen=True)
class _Offer:
    """How a tool describes itself just before a claim. With neither field, it is gone."""

    descriptor: Descriptor | None = None
    outage: str | None = None


class Executor:
    def __init__(self, runtime: Runtime, toolbox: Toolbox) -> None:
        self._runtime, self._toolbox = runtime, toolbox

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
        if call.phase == "allowed" or tool.rules.check is None:
            return await self._look_up(edit, tool.name, partial(self._claim, tool))
        return await self._look_up(edit, tool.rules.check.tool, partial(self._claim_check, tool))

    async def _look_up(self, edit: Edit, name: str, claim: "partial[Any]") -> Work | None:
        """A server may be slow to describe a tool, so it is asked with no lock held."""
        tool, ticket = self._runtime.definition.tools.get(name), edit.job.state.ticket
        if tool is None or tool.server is None:
            work: Work | None = await claim(_Offer(tool.descriptor if tool else None), edit)
            return work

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
        is_write = tool.rules.effect != "read"
        duplicate = (
            await ledger.duplicate(edit.connection, edit.ref.uid, call.fingerprint) if is_write else None
        )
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
        elif duplicate == "open":
            machine.hold(job, "same_call_unresolved")
        elif duplicate and not call.has_duplicate:
            job.add(Rejudged(step=call.id, has_twin=True))
        elif effects.claim(job, tool, terms):
            if duplicate:
                await ledger.dismiss_duplicates(edit.connection, edit.ref.uid, call.fingerprint)
            if offer.outage is not None:
                effects.record_failed_attempt(job, tool, "unsent", offer.outage)
            elif tool.name in self._runtime.spec.harnesses:
                return Delegate(self._runtime, edit.ref, job.state, tool).run
            else:
                return partial(self._call, edit, tool, call.id, call.attempts)
        return None

    async def _call(self, claimed: Edit, tool: Tool, call_id: int, attempt: int) -> Step | None:
        sending = self._send(claimed, tool, claimed.job.state.calls[0].exchange.args)
        is_read = tool.rules.effect == "read"
        answer = await (self._runtime.endings.unless_ended(claimed.ref, sending) if is_read else sending)
        return answer and partial(_record, tool, call_id, attempt, *answer)

    async def _send(self, claimed: Edit, tool: Tool, args: dict[str, Any]) -> tuple[Outcome, float]:
        """The outcome, and how many milliseconds it took."""
        state, began = claimed.job.state, time.perf_counter()
        # A tool may change what it is given. The job's state must not change with it.
        args, values = copy.deepcopy((args, state.context))
        context = Context(state.id, state.tenant, state.idempotency_key(state.calls[0].id), values)
        # The job's rules, at wherever this worker finds the tool.
        server = self._runtime.definition.tools[tool.name].server
        outcome = await self._toolbox.call(
            Tool(descriptor=tool.descriptor, rules=tool.rules, server=server), args, context
        )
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
            checks.record_failed_check(job, probe, error, 0.0, transient=offer.outage is not None)
            return None
        ticket = job.state.ticket

        async def look() -> Step:
            return unless_stale(
                ticket, partial(_record_check, tool, probe, *await self._send(edit, probe.tool, probe.args))
            )

        return look


async def _record(
    tool: Tool, call_id: int, attempt: int, outcome: Outcome, latency_ms: float, edit: Edit
) -> None:
    job, call = edit.job, edit.job.state.call
    if call is None or (call.id, call.attempts) != (call_id, attempt):
        return
    # Late: another worker has given this attempt up, and the workflow no longer waits for it.
    late = edit.wake = call.phase != "claimed"
    if outcome.status == "ok":
        effects.succeed(job, tool, effects.storable(outcome.value), latency_ms=latency_ms, late=late)
    elif not late or (outcome.status == "timeout" and call.phase == "unknown"):
        effects.record_failed_attempt(job, tool, outcome.status, outcome.error or "", latency_ms)


async def _record_check(
    tool: Tool, probe: checks.Probe, outcome: Outcome, latency_ms: float, edit: Edit
) -> None:
    if outcome.status == "ok":
        checks.conclude(edit.job, tool, probe, effects.storable(outcome.value), latency_ms)
    else:
        transient = outcome.status != "refused"
        checks.record_failed_check(edit.job, probe, outcome.error or "", latency_ms, transient=transient)


def _is_halted(edit: Edit, tool: str) -> bool:
    """Halting a playbook halts its steps."""
    frame = edit.job.state.frame
    return edit.switches.stop(tool) or (frame is not None and edit.switches.stop(frame.name))
