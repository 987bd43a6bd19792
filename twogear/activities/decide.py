"""Asking System 1 for the next call, or for a value that a playbook needs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.job import decisions
from twogear.engine.job.budget import Usage
from twogear.engine.job.commands import JobRef
from twogear.engine.job.records import Decided, ValueNeeded
from twogear.engine.spec.agent import Budget
from twogear.faults import log_fault
from twogear.schemas.system1 import AgentState, Choice, Decision
from twogear.serving import batcher
from twogear.serving.batcher import InferenceRequest, QueueFull, shared_by
from twogear.serving.model_sets import ModelSet
from twogear.serving.remote_tier import RemoteTier
from twogear.store import switches
from twogear.store.journal import Edit
from twogear.system1.compiler import compile_state
from twogear.system1.router import Router

_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0
_OVER_BUDGET = "remote_over_budget"

Asked = InferenceRequest[Decision | Choice]


@dataclass(frozen=True)
class _Step:
    """What a decision needs of a job."""

    state: AgentState
    usage: Usage
    budget: Budget
    need: ValueNeeded | None


class Decider:
    def __init__(self, runtime: Runtime, models_of: Callable[[JobRef], Awaitable[ModelSet]] | None) -> None:
        self._runtime, self._models_of = runtime, models_of
        self._batcher = shared_by(runtime.journal.database).batcher
        self._failures = 0
        self._tripped_until = 0.0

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
        # Copied while the job is locked.
        step = _Step(decisions.agent_state(state), replace(state.usage), state.budget, state.need)
        ticket = state.ticket

        async def decide() -> Step:
            return unless_stale(ticket, await self._decide(await models_of(edit.ref), step, draft))

        return decide

    async def _decide(self, models: ModelSet, step: _Step, draft: Decided) -> Step:
        router, remote, began = (
            models.router,
            None if step.need or draft.screening else models.remote,
            time.perf_counter(),
        )
        answer = await self._ask(_question(router, step, draft))
        draft = replace(draft, model_version=router.version, device=router.device, precision=router.precision)
        draft = replace(draft, tier="local" if models.remote else None)
        if remote and isinstance(answer, Decision) and remote.is_wanted(router, step.state, answer):
            answer, draft = await self._ask_remote(
                remote, router, step, answer, replace(draft, tier="remote")
            )
        draft = replace(draft, latency_ms=round((time.perf_counter() - began) * 1000, 2))
        if models.beside and isinstance(answer, Decision) and not draft.screening:
            draft = replace(draft, beside=await self._second_opinion(_question(models.beside, step, draft)))
        return partial(self._record, models, answer, draft)

    async def _record(
        self, models: ModelSet, answer: Decision | Choice | str, draft: Decided, edit: Edit
    ) -> None:
        if edit.switches.system1:
            return
        if isinstance(answer, Decision):
            shadow = models.shadow or answer.output.tool in models.shadowed_tools
            decisions.add_system1_decision(edit.job, answer, draft, shadow=shadow)
        elif isinstance(answer, Choice):
            decisions.add_choice(edit.job, answer, draft, shadow=models.shadow)
        elif answer == _OVER_BUDGET:
            decisions.add_escalation(edit.job, draft, answer)
        else:
            await self._escalate_outage(edit, answer, draft)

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
        self, remote: RemoteTier, router: Router, step: _Step, local: Decision, draft: Decided
    ) -> tuple[Decision | Choice | str, Decided]:
        """Only the tool is the remote model's to choose. Adds to the draft what it said, and what that cost."""
        text, client = compile_state(step.state).text, remote.client
        estimate = client.estimate(text)
        step.usage.tokens += estimate.tokens
        if step.usage.exceeded(step.budget, cost_usd=client.cost(estimate)):
            return _OVER_BUDGET, draft
        reply = await remote.ask(text)
        draft = replace(draft, tokens=reply.tokens, cost_usd=client.cost(reply))
        if reply.vote is None:
            return reply.fault or "system1_error", draft
        opinion = remote.opinion(router, reply.vote, reply.served_by)
        request = batcher.next_call(
            router, step.state, audit_id=draft.id, policy_version=draft.policy_version, opinion=opinion
        )
        return await self._ask(request), replace(
            draft, remote=remote.facts(reply.vote, reply.served_by, opinion)
        )

    async def _second_opinion(self, question: Asked) -> dict[str, Any] | None:
        """Its failure is not the acting model's, so it escalates nothing."""
        try:
            answer = await self._infer(question)
        except (TimeoutError, QueueFull):
            return None
        except Exception as error:
            log_fault("The model beside System 1", error)
            return None
        assert isinstance(answer, Decision)
        return answer.output.model_dump(include={"model_version", "tool", "confidence"})

    async def _infer(self, question: Asked) -> Decision | Choice:
        budget_ms = self._runtime.spec.system1.latency_budget_ms
        async with asyncio.timeout(budget_ms and budget_ms / 1000):
            return await self._batcher.ask(question)

    async def _escalate_outage(self, edit: Edit, reason: str, draft: Decided) -> None:
        planner = self._runtime.spec.system2
        if (
            planner
            and await switches.count_fallback(edit.connection, edit.job.state.agent) > planner.outage_cap
        ):
            detail = f"System 1 gave no answer ({reason}), and this hour's `system2.outage_cap` is used up."
            decisions.add_escalation(edit.job, draft, "outage_cap", to="human", detail=detail)
        else:
            decisions.add_escalation(edit.job, draft, reason)


def _question(router: Router, step: _Step, draft: Decided) -> Asked:
    if need := step.need:
        return batcher.one_of(router, step.state.objective, need.options, pick=need.kind == "pick")
    return batcher.next_call(router, step.state, audit_id=draft.id, policy_version=draft.policy_version)
