"""Asking System 1. Each class has one concern, and wraps a model that knows nothing of it."""

import asyncio
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from twogear.engine.job.budget import Usage
from twogear.engine.job.records import Decided, ValueNeeded
from twogear.engine.rollout import Sampler, sample_rate
from twogear.engine.spec.agent import Budget
from twogear.faults import log_fault
from twogear.schemas.system1 import AgentState, Choice, Decision
from twogear.serving import batcher
from twogear.serving.batcher import Batcher, InferenceRequest, QueueFull
from twogear.serving.model_sets import ModelSet
from twogear.system1.compiler import compile_state
from twogear.system1.heads.classifier import Opinion

OVER_BUDGET = "remote_over_budget"
_FAILURES_TO_TRIP = 5
_TRIPPED_SECONDS = 30.0


@dataclass(frozen=True)
class Request:
    """What a decision needs of a job, copied while the job is locked."""

    tenant: str
    models: ModelSet
    draft: Decided
    state: AgentState
    need: ValueNeeded | None
    usage: Usage
    budget: Budget
    seed: str
    """For the sample. No caller can foresee it."""
    opinion: Opinion | None = None

    @property
    def chooses_a_tool(self) -> bool:
        return not (self.need or self.draft.screening)


@dataclass(frozen=True)
class Reply:
    answer: Decision | Choice | str
    """A string is the reason why there is none."""
    draft: Decided


class Model(Protocol):
    async def ask(self, request: Request) -> Reply: ...


class Local:
    def __init__(self, shared: Batcher, budget_ms: float | None) -> None:
        self._batcher, self._seconds = shared, budget_ms and budget_ms / 1000

    async def ask(self, request: Request) -> Reply:
        router, draft = request.models.router, request.draft
        question: InferenceRequest[Any]
        if need := request.need:
            question = batcher.one_of(router, request.state.objective, need.options, pick=need.kind == "pick")
        else:
            certificate = request.models.certificate_for(request.opinion)
            draft = replace(draft, certificate=asdict(certificate) if certificate else None)
            question = batcher.next_call(
                router,
                request.state,
                audit_id=draft.id,
                policy_version=draft.policy_version,
                opinion=request.opinion,
                certificate=certificate,
            )
        try:
            async with asyncio.timeout(self._seconds):
                answer: Decision | Choice = await self._batcher.ask(question)
        except TimeoutError:
            return Reply("latency_budget", request.draft)
        except QueueFull as error:
            return Reply(error.code, request.draft)
        if isinstance(answer, Decision):
            draft = replace(draft, assurance=answer.assurance, familiar=answer.familiar)
        ran_on = question.ran_on
        return Reply(answer, replace(draft, device=ran_on.get("device"), precision=ran_on.get("precision")))


class Breaker:
    """A model that keeps failing is left alone for a while."""

    def __init__(self, inner: Model) -> None:
        self._inner, self._failures, self._tripped_until = inner, 0, 0.0

    async def ask(self, request: Request) -> Reply:
        if time.monotonic() < self._tripped_until:
            return Reply("system1_error", request.draft)
        try:
            reply = await self._inner.ask(request)
        except Exception as error:
            log_fault("System 1", error)
            self._failures += 1
            if self._failures >= _FAILURES_TO_TRIP:
                self._tripped_until = time.monotonic() + _TRIPPED_SECONDS
            return Reply("system1_error", request.draft)
        self._failures = 0
        return reply


class WithRemote:
    """Only the tool is a remote model's to choose. The record says what it answered, and what that cost."""

    def __init__(self, inner: Model) -> None:
        self._inner = inner

    async def ask(self, request: Request) -> Reply:
        local, remote, router = await self._inner.ask(request), request.models.remote, request.models.router
        if remote is None:
            return local
        decision = local.answer if request.chooses_a_tool and isinstance(local.answer, Decision) else None
        if decision is None or not remote.is_wanted(router, request.state, decision):
            return Reply(local.answer, replace(local.draft, tier="local"))
        text, client, draft = (
            compile_state(request.state).text,
            remote.client,
            replace(request.draft, tier="remote"),
        )
        estimate = client.estimate(text)
        usage = replace(request.usage, tokens=request.usage.tokens + estimate.tokens)
        if usage.exceeded(request.budget, cost_usd=client.cost(estimate)):
            return Reply(OVER_BUDGET, draft)
        reply = await remote.ask(text)
        draft = replace(draft, tokens=reply.tokens, cost_usd=client.cost(reply))
        draft = replace(draft, unpriced_tokens=client.unpriced_tokens(reply))
        if reply.vote is None:
            return Reply(reply.fault or "system1_error", draft)
        opinion = remote.opinion(router, reply.vote, reply.served_by)
        draft = replace(draft, remote=remote.facts(reply.vote, reply.served_by, opinion))
        return await self._inner.ask(replace(request, draft=draft, opinion=opinion))


class Checked:
    """Marks the decisions that are not System 1's to carry out: those in shadow, and those drawn for a check."""

    def __init__(self, inner: Model, sample: float) -> None:
        self._inner, self._sample = inner, sample
        self._samplers: dict[str, Sampler] = defaultdict(Sampler)

    async def ask(self, request: Request) -> Reply:
        reply, models = await self._inner.ask(request), request.models
        if isinstance(reply.answer, str):
            return reply
        tool = reply.answer.output.tool if isinstance(reply.answer, Decision) else None
        draft = replace(reply.draft, shadow=models.shadow or tool in models.assurance.withdrawn)
        if request.chooses_a_tool:
            rate = sample_rate(self._sample, warming_up=models.warming_up)
            sampled = self._samplers[request.tenant].draw(request.seed, rate, tool, models.assurance)
            draft = replace(draft, sampled=sampled)
        return Reply(reply.answer, draft)
