"""decide: ask System 1 for the next call, or for a value that a playbook needs."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from twogear.activities.gate import judge_due_calls
from twogear.activities.runtime import Runtime
from twogear.engine.job import decisions, machine
from twogear.engine.job.budget import Usage
from twogear.engine.job.commands import JobRef
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.agent import Budget
from twogear.faults import log_fault
from twogear.schemas.system1 import AgentState, Choice, Decision
from twogear.serving import batcher
from twogear.serving.batcher import InferenceRequest, QueueFull, shared_by
from twogear.serving.model_sets import ModelSet
from twogear.serving.remote_tier import RemoteTier
from twogear.store import decision_workers, switches
from twogear.store.database import NO_TENANT
from twogear.store.journal import Edit
from twogear.system1.compiler import compile_state
from twogear.system1.router import Router

_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0
_LOOK_AGAIN_SECONDS = 0.5
_OVER_BUDGET = "remote_over_budget"

Asked = InferenceRequest[Decision | Choice]


@dataclass(frozen=True)
class _Step:
    """What a remote decision needs of a job, copied while the job is locked."""

    state: AgentState
    usage: Usage
    budget: Budget


class Decider:
    def __init__(
        self,
        runtime: Runtime,
        models_of: Callable[[JobRef], Awaitable[ModelSet]] | None,
        *,
        dedicated: bool = False,
    ) -> None:
        """`dedicated` is for a decision worker. Without it, decisions are left to one if there is any."""
        self._runtime, self._models_of, self._dedicated = runtime, models_of, dedicated
        self._batcher = shared_by(runtime.journal.database).batcher
        self._failures = 0
        self._tripped_until = 0.0
        self._has_workers, self._looked_at = False, -math.inf

    async def has_workers(self) -> bool:
        if self._models_of and time.monotonic() - self._looked_at > _LOOK_AGAIN_SECONDS:
            async with self._runtime.journal.database.transaction(NO_TENANT) as connection:
                self._has_workers = await decision_workers.any_for(connection, self._runtime.spec.name)
            self._looked_at = time.monotonic()
        return self._has_workers

    async def escalate(self, ref: JobRef) -> JobChange:
        """No decision worker answered in time."""
        async with self._runtime.edit(ref) as edit:
            if machine.due(edit.job.state, edit.job.now) == "decide":
                await self._escalate_outage(edit, "decision_worker_unavailable", _facts(edit))
                await judge_due_calls(self._runtime, edit)
        return edit.job

    async def decide(self, ref: JobRef) -> JobChange:
        elsewhere = not self._dedicated and await self.has_workers()
        models = await self._models_of(ref) if self._models_of and not elsewhere else None
        async with self._runtime.edit(ref) as edit:
            job, state = edit.job, edit.job.state
            if machine.due(state, job.now) != "decide" or elsewhere:
                return job
            facts = _facts(edit)
            if models is None or edit.switches.system1:
                decisions.add_escalation(job, "system1", "system1_halted" if models else "system1_off", facts)
                await judge_due_calls(self._runtime, edit)
                return job
            router, position = models.router, state.records
            question = _question(router, edit)
            beside = None if state.need or state.escalation else models.beside
            same_question = _question(beside, edit) if beside else None
            remote = None if state.need or state.escalation else models.remote
            step = remote and _Step(decisions.agent_state(state), replace(state.usage), state.budget)
        began = time.perf_counter()
        answer = await self._ask(question)
        facts |= {"tier": "local"} if models.remote else {}
        if remote and step and isinstance(answer, Decision) and remote.is_wanted(router, step.state, answer):
            answer = await self._ask_remote(remote, router, step, answer, facts)
        latency_ms = round((time.perf_counter() - began) * 1000, 2)
        facts |= {"latency_ms": latency_ms, "model_version": router.version}
        facts |= {"device": router.device, "precision": router.precision}
        if same_question and isinstance(answer, Decision):
            facts |= await self._second_opinion(same_question)
        async with self._runtime.edit(ref) as edit:
            if edit.job.state.records == position and not edit.switches.system1:
                if self._runtime.definition.version != edit.job.state.agent_version:
                    facts["router_definition"] = self._runtime.definition.version
                if isinstance(answer, Decision):
                    shadow = models.shadow or answer.output.tool in models.shadowed_tools
                    decisions.add_system1_decision(edit.job, answer, facts, shadow=shadow)
                elif isinstance(answer, Choice):
                    decisions.add_choice(edit.job, answer, facts, shadow=models.shadow)
                elif answer == _OVER_BUDGET:
                    decisions.add_escalation(edit.job, "system1", answer, facts)
                else:
                    await self._escalate_outage(edit, answer, facts)
                await judge_due_calls(self._runtime, edit)
        return edit.job

    async def _ask(self, question: Asked) -> Decision | Choice | str:
        """The answer, or the reason why there is none."""
        if time.monotonic() < self._tripped_until:
            return "system1_error"
        try:
            answer = await self._infer(question)
        except TimeoutError:
            return "latency_budget"
        except QueueFull as error:
            return error.code
        except Exception as error:
            log_fault("System 1", error)
            self._failures += 1
            if self._failures >= _FAILURES_TO_TRIP:
                self._tripped_until = time.monotonic() + _TRIPPED_SECONDS
            return "system1_error"
        self._failures = 0
        return answer

    async def _ask_remote(
        self, remote: RemoteTier, router: Router, step: _Step, local: Decision, facts: dict[str, Any]
    ) -> Decision | Choice | str:
        """Only the tool is the remote model's to choose. Adds to `facts` what it said, and what that cost."""
        text, client, stamp = compile_state(step.state).text, remote.client, local.output
        facts["tier"], estimate = "remote", client.estimate(text)
        step.usage.tokens += estimate.tokens
        if step.usage.exceeded(step.budget, cost_usd=client.cost(estimate)):
            return _OVER_BUDGET
        reply = await remote.ask(text)
        facts |= {"tokens": reply.tokens, "cost_usd": client.cost(reply)}
        if reply.vote is None:
            return reply.fault or "system1_error"
        opinion = remote.opinion(router, reply.vote, reply.served_by)
        facts["remote"] = remote.facts(reply.vote, reply.served_by, opinion)
        return await self._ask(
            batcher.next_call(
                router,
                step.state,
                audit_id=stamp.audit_id,
                policy_version=stamp.policy_version,
                opinion=opinion,
            )
        )

    async def _second_opinion(self, question: Asked) -> dict[str, Any]:
        """Its failure is not the acting model's, so it escalates nothing."""
        try:
            answer = await self._infer(question)
        except (TimeoutError, QueueFull):
            return {}
        except Exception as error:
            log_fault("The model beside System 1", error)
            return {}
        assert isinstance(answer, Decision)
        return {"beside": answer.output.model_dump(include={"model_version", "tool", "confidence"})}

    async def _infer(self, question: Asked) -> Decision | Choice:
        budget_ms = self._runtime.spec.system1.latency_budget_ms
        async with asyncio.timeout(budget_ms and budget_ms / 1000):
            return await self._batcher.ask(question)

    async def _escalate_outage(self, edit: Edit, reason: str, facts: dict[str, Any]) -> None:
        planner = self._runtime.spec.system2
        if (
            planner
            and await switches.count_fallback(edit.connection, edit.job.state.agent) > planner.outage_cap
        ):
            detail = f"System 1 gave no answer ({reason}), and this hour's `system2.outage_cap` is used up."
            decisions.add_escalation(edit.job, "system1", "outage_cap", facts, to="human", detail=detail)
        else:
            decisions.add_escalation(edit.job, "system1", reason, facts)


def _facts(edit: Edit) -> dict[str, Any]:
    state = edit.job.state
    facts = {"input_hash": decisions.input_hash(state), "policy_version": edit.policy_version}
    # The planner is next whatever System 1 says, so this is no choice of a tool, and takes no label.
    return facts | {"screening": True} if state.escalation and not state.need else facts


def _question(router: Router, edit: Edit) -> Asked:
    state = edit.job.state
    if need := state.need:
        return batcher.one_of(router, state.goal, need.content["options"], pick=need.data["kind"] == "pick")
    given = decisions.agent_state(state)
    return batcher.next_call(router, given, audit_id=state.next_id("dec"), policy_version=edit.policy_version)
