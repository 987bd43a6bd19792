"""decide: ask System 1 for the next call, or for a value that a playbook needs."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from twogear.activities.gate import judge_due_calls
from twogear.activities.runtime import Runtime
from twogear.engine import decisions, machine
from twogear.engine.choice import Choice
from twogear.engine.commands import JobRef
from twogear.engine.contracts import Decision
from twogear.engine.job import Job
from twogear.faults import log_fault
from twogear.store import switches
from twogear.store.journal import Edit
from twogear.system1.choosing import choose
from twogear.system1.router import Router

_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0

Question = Callable[[], Decision | Choice]


class Decider:
    def __init__(self, runtime: Runtime, router: Router | None, *, shadow: bool) -> None:
        self._runtime, self._router, self._shadow = runtime, router, shadow
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="system1")
        self._failures = 0
        self._tripped_until = 0.0

    async def decide(self, ref: JobRef) -> Job:
        async with self._runtime.edit(ref) as edit:
            job, state = edit.job, edit.job.state
            if machine.due(state, job.now) != "decide":
                return job
            facts: dict[str, Any] = {
                "input_hash": decisions.input_hash(state),
                "policy_version": edit.policy_version,
            }
            if self._router is None or edit.switches.system1:
                decisions.add_escalation(
                    job, "system1", "system1_halted" if self._router else "system1_off", facts
                )
                await judge_due_calls(self._runtime, edit)
                return job
            question, position = _question(self._router, edit), state.records
        answer, latency_ms = await self._ask(question)
        facts |= {"latency_ms": latency_ms, "model_version": self._router.version}
        facts |= {"device": self._router.device, "precision": self._router.precision}
        async with self._runtime.edit(ref) as edit:
            if edit.job.state.records == position and not edit.switches.system1:
                if isinstance(answer, Decision):
                    decisions.add_system1_decision(edit.job, answer, facts, shadow=self._shadow)
                elif answer:
                    decisions.add_choice(edit.job, answer, facts, shadow=self._shadow)
                else:
                    await self._escalate_outage(edit, facts)
                await judge_due_calls(self._runtime, edit)
        return edit.job

    async def _ask(self, question: Question) -> tuple[Decision | Choice | None, float]:
        def timed() -> tuple[Decision | Choice, float]:
            began = time.perf_counter()
            return question(), round((time.perf_counter() - began) * 1000, 2)

        if time.monotonic() < self._tripped_until:
            return None, 0.0
        try:
            answer = await asyncio.get_running_loop().run_in_executor(self._thread, timed)
        except Exception as error:
            log_fault("System 1", error)
            self._failures += 1
            if self._failures >= _FAILURES_TO_TRIP:
                self._tripped_until = time.monotonic() + _TRIPPED_SECONDS
            return None, 0.0
        self._failures = 0
        return answer

    async def _escalate_outage(self, edit: Edit, facts: dict[str, Any]) -> None:
        planner = self._runtime.spec.system2
        if (
            planner
            and await switches.count_fallback(edit.connection, edit.job.state.agent) > planner.outage_cap
        ):
            detail = (
                "System 1 is failing, and this hour's `system2.outage_cap` is used up. See the worker's log."
            )
            decisions.add_escalation(edit.job, "system1", "outage_cap", facts, to="human", detail=detail)
        else:
            decisions.add_escalation(edit.job, "system1", "system1_error", facts)


def _question(router: Router, edit: Edit) -> Question:
    state = edit.job.state
    if need := state.need:
        return partial(
            choose, router._encoder, state.goal, need.content["options"], pick=need.data["kind"] == "pick"
        )
    given = decisions.agent_state(state)
    return partial(router.decide, given, audit_id=state.next_id("dec"), policy_version=edit.policy_version)
