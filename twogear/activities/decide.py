"""decide: ask System 1."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from twogear.activities.gate import judge_due_calls
from twogear.activities.runtime import Runtime
from twogear.engine import decisions, machine
from twogear.engine.commands import JobRef
from twogear.engine.contracts import AgentState, Decision
from twogear.engine.job import Job
from twogear.faults import log_fault
from twogear.store import switches
from twogear.store.journal import Edit
from twogear.system1.router import Router

_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0


class Decider:
    def __init__(self, runtime: Runtime, router: Router | None, *, shadow: bool) -> None:
        self._runtime, self._router, self._shadow = runtime, router, shadow
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="system1")
        self._failures = 0
        self._tripped_until = 0.0

    async def decide(self, ref: JobRef) -> Job:
        async with self._runtime.edit(ref) as edit:
            state = edit.job.state
            if machine.due(state, edit.job.now) != "decide":
                return edit.job
            given, position = decisions.agent_state(state), state.records
            audit_id, policy_version = state.next_id("dec"), edit.policy_version
            facts: dict[str, Any] = {
                "input_hash": state.salted(given.model_dump()),
                "policy_version": policy_version,
            }
            if self._router is None or edit.switches.system1:
                decisions.add_escalation(
                    edit.job, "system1", "system1_halted" if self._router else "system1_off", facts
                )
                return edit.job
        decision, latency_ms = await self._ask(self._router, given, audit_id, policy_version)
        facts |= {
            "latency_ms": latency_ms,
            "device": self._router.device,
            "precision": self._router.precision,
        }
        async with self._runtime.edit(ref) as edit:
            if edit.job.state.records == position and not edit.switches.system1:
                if decision:
                    decisions.add_system1_decision(edit.job, decision, facts, shadow=self._shadow)
                else:
                    await self._escalate_outage(edit, facts)
                await judge_due_calls(self._runtime, edit)
        return edit.job

    async def _ask(
        self, router: Router, given: AgentState, audit_id: str, policy_version: str
    ) -> tuple[Decision | None, float]:
        def timed() -> tuple[Decision, float]:
            began = time.perf_counter()
            decision = router.decide(given, audit_id=audit_id, policy_version=policy_version)
            return decision, round((time.perf_counter() - began) * 1000, 2)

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
