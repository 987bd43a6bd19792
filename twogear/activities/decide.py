"""Asking System 1 for the next call, or for a value that a playbook needs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.job import decisions
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Decided
from twogear.schemas.system1 import Choice, Decision
from twogear.serving.asking import OVER_BUDGET, Breaker, Checked, Local, Request, WithRemote
from twogear.serving.batcher import shared_by
from twogear.serving.model_sets import ModelSet, NotYet
from twogear.store import switches
from twogear.store.journal import Edit

# For so long a commit waits for a local decision, which would otherwise need a commit of its own.
_WAIT_SECONDS = 0.05
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class Decider:
    def __init__(self, runtime: Runtime, models_of: Callable[[JobRef], Awaitable[ModelSet]] | None) -> None:
        self._runtime, self._models_of, spec = runtime, models_of, runtime.spec.system1
        local = Local(shared_by(runtime.journal.database).batcher, spec.latency_budget_ms)
        self._system1 = Checked(WithRemote(Breaker(local)), spec.sample)

    async def begin(self, edit: Edit) -> Work | None:
        state, models_of = edit.job.state, self._models_of
        draft = replace(
            decisions.draft(state, "system1", edit.policy_version),
            input_hash=decisions.input_hash(state),
            screening=bool(state.escalation and not state.need),
        )
        if models_of is None or edit.switches.system1:
            decisions.add_escalation(edit.job, draft, "system1_halted" if models_of else "system1_off")
            return None
        if self._runtime.definition.version != state.agent_version:
            draft = replace(draft, router_definition=self._runtime.definition.version)
        ticket, seed = state.ticket, f"{state.salt}:{draft.id}"
        given = decisions.agent_state(state), state.need, replace(state.usage), state.budget, seed

        async def decide() -> Step:
            try:
                models = await models_of(edit.ref)
            except NotYet as wait:
                return unless_stale(ticket, partial(self._wait_for_model, wait.waited, draft))
            router, began = models.router, time.perf_counter()
            own = replace(
                draft, model_version=router.version, device=router.device, precision=router.precision
            )
            reply = await self._system1.ask(Request(edit.ref.tenant, models, own, *given))
            timed = replace(reply.draft, latency_ms=round((time.perf_counter() - began) * 1000, 2))
            return unless_stale(ticket, partial(self._record, reply.answer, timed))

        # A commit waits for one decision at most, so a row of questions holds no lock for long.
        # A remote model is paid for, so it is not asked from a transaction that may yet fail.
        has_decided = any(
            isinstance(record, Decided) and record.model_version for record in edit.job.new_records
        )
        if has_decided or self._runtime.spec.system1.remote:
            return decide
        deciding = asyncio.ensure_future(decide())
        deciding.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may await it.
        await asyncio.wait([deciding], timeout=_WAIT_SECONDS)
        if deciding.done() and not deciding.exception():
            return await deciding.result()(edit)
        return lambda: deciding

    async def _wait_for_model(self, waited: float, draft: Decided, edit: Edit) -> None:
        left = (self._runtime.spec.system1.latency_budget_ms or math.inf) / 1000 - waited
        if left > 0:
            edit.job.pause = min(max(waited / 3, _SHORTEST_PAUSE), _LONGEST_PAUSE, left)
        else:
            await self._record("latency_budget", draft, edit)

    async def _record(self, answer: Decision | Choice | str, draft: Decided, edit: Edit) -> None:
        if edit.switches.system1:
            return
        if isinstance(answer, Decision):
            decisions.add_system1_decision(edit.job, answer, draft, shadow=bool(draft.shadow))
        elif isinstance(answer, Choice):
            decisions.add_choice(edit.job, answer, draft, shadow=bool(draft.shadow))
        elif answer != OVER_BUDGET and await self._is_over_outage_cap(edit):
            detail = f"System 1 gave no answer ({answer}), and this hour's `system2.outage_cap` is used up."
            decisions.add_escalation(edit.job, draft, "outage_cap", to="human", detail=detail)
        else:
            decisions.add_escalation(edit.job, draft, answer)

    async def _is_over_outage_cap(self, edit: Edit) -> bool:
        if (planner := self._runtime.spec.system2) is None:
            return False
        return await switches.count_fallback(edit.connection, edit.job.state.agent) > planner.outage_cap
