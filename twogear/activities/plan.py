"""plan: one request to System 2, with its cost reserved first."""

import time
from dataclasses import dataclass, replace
from typing import Any

from twogear.activities.gate import judge_due_calls
from twogear.activities.runtime import Runtime
from twogear.engine.job import decisions, machine
from twogear.engine.job.budget import llm_cost
from twogear.engine.job.commands import JobRef
from twogear.engine.job.conversation import with_attachments
from twogear.engine.job.effects import backoff
from twogear.engine.job.gate import Tenant
from twogear.engine.job.state import Ending, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.providers import System2Spec
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Candidate
from twogear.store.journal import Edit
from twogear.system2.planner import Brief, Planner, PlannerFailure, Reply, Request

_MOST_ATTEMPTS = 6


@dataclass(frozen=True)
class _Attempt:
    request: Request
    output_tokens: int
    timeout: float
    position: int
    """How many records the job had once this attempt's cost was reserved."""
    facts: dict[str, Any]


async def plan(runtime: Runtime, planner: Planner | None, ref: JobRef) -> JobChange:
    spec = runtime.spec.system2
    async with runtime.edit(ref) as edit:
        if machine.due(edit.job.state, edit.job.now) != "plan":
            return edit.job
        if reservation := edit.job.state.reservation:
            _fail(edit.job, {"cause": "interrupted", **reservation}, "The worker stopped during the request.")
            return edit.job
        if planner is None or spec is None:
            facts = {"policy_version": edit.policy_version, "input_hash": None}
            decisions.add_escalation(edit.job, "code", "planner_removed", facts, to="human")
            await judge_due_calls(runtime, edit)
            return edit.job
        attempt = await _reserve(runtime, planner, spec, edit)
    if attempt is None:
        return edit.job

    began = time.perf_counter()
    answer: Reply | PlannerFailure | None
    try:
        sending = planner.send(
            attempt.request, max_output_tokens=attempt.output_tokens, timeout=attempt.timeout
        )
        answer = await runtime.endings.unless_ended(ref, sending)
    except PlannerFailure as failure:
        answer = failure
    timing = {"latency_ms": round((time.perf_counter() - began) * 1000, 2)}

    async def write(edit: Edit) -> None:
        state = edit.job.state
        if state.records != attempt.position or state.reservation is None:
            return
        if isinstance(answer, PlannerFailure):
            charge = state.reservation if answer.maybe_billed else {"tokens": 0, "cost_usd": 0.0}
            data = {"cause": "provider", **timing, **charge}
            _fail(edit.job, data, str(answer), retryable=answer.retryable, retry_after=answer.retry_after)
        elif answer:
            _add_reply(edit.job, spec, attempt, answer, timing)
            await judge_due_calls(runtime, edit)

    return await runtime.insist(ref, write)


def _brief(state: JobState, definition: Definition, tenant: Tenant) -> Brief:
    tools = [tool for tool in definition.tools.values() if tool.rules.scope in ("default", tenant.scope)]
    brief = Brief(
        instructions=definition.instructions,
        goal=with_attachments(state.goal, state.task.files),
        context=state.context,
        tools=tools,
        turns=list(state.turns),
        omitted_turns=state.turn_count - len(state.turns),
        escalation_reason=state.escalation.reason if state.escalation else None,
        candidates=[Candidate(**candidate) for candidate in state.candidates],
        earlier=state.task.earlier,
        caller_instructions=state.task.instructions,
    )
    if state.need is None:
        return brief
    task = (
        f"{state.need.content['prompt']}\n\nReply with that text alone. It is for this request:\n{state.goal}"
    )
    return replace(
        brief, goal=task, tools=[], turns=[], omitted_turns=0, escalation_reason=None, candidates=[]
    )


async def _reserve(runtime: Runtime, planner: Planner, spec: System2Spec, edit: Edit) -> _Attempt | None:
    job, state = edit.job, edit.job.state
    if edit.switches.everything:
        machine.hold(job, "halted")
        return None
    request = planner.prepare(_brief(state, await runtime.pinned(edit), edit.tenant))
    allowance = state.usage.output_allowance(
        state.budget, spec.price, request.input_tokens, state.task.output_tokens
    )
    if isinstance(allowance, str):
        machine.end(job, Ending("stopped", allowance))
        return None
    output_tokens = min(allowance, spec.max_output_tokens)
    facts = {
        "model_version": spec.model,
        "policy_version": edit.policy_version,
        "input_hash": state.salted(request.body),
    }
    job.add(
        "llm_reserved", {"model": spec.model, "reserved": _charge(spec, request.input_tokens, output_tokens)}
    )
    timeout = min(spec.timeout, max(1.0, state.budget.time - state.usage.seconds))
    return _Attempt(request, output_tokens, timeout, state.records, facts)


def _charge(spec: System2Spec, input_tokens: int, output_tokens: int) -> dict[str, Any]:
    return {
        "tokens": input_tokens + output_tokens,
        "cost_usd": llm_cost(spec.price, input_tokens, output_tokens),
    }


def _fail(
    job: JobChange,
    data: dict[str, Any],
    error: str,
    *,
    retryable: bool = True,
    retry_after: float | None = None,
) -> None:
    state = job.state
    failures = state.llm_failures + 1
    pause = max(retry_after or 0.0, backoff(failures))
    if not retryable or failures >= _MOST_ATTEMPTS:
        job.add("llm_failed", data, {"error": error})
        machine.end(job, Ending("failed", "planner_error", error=error))
        return
    job.add("llm_failed", data | {"retry_in": pause}, {"error": error})
    if state.usage.seconds + pause >= state.budget.time:
        machine.end(job, Ending("stopped", "budget_time", error=error))


def _add_reply(
    job: JobChange, spec: System2Spec, attempt: _Attempt, reply: Reply, timing: dict[str, float]
) -> None:
    # A provider that reports no usage must not make the budget endless.
    estimated = reply.input_tokens is None or reply.output_tokens is None
    read = attempt.request.input_tokens if reply.input_tokens is None else reply.input_tokens
    written = len(as_text(reply.native)) // 4 if reply.output_tokens is None else reply.output_tokens
    data = attempt.facts | timing | _charge(spec, read, written)
    data |= {"input_tokens": read, "output_tokens": written, "usage_estimated": estimated}
    content: dict[str, Any] = {"native": reply.native}
    if job.state.need and reply.answer is None:
        decisions.add_escalation(job, "system2", "unwritten_value", data)
        return
    if job.state.need:
        output, content["value"] = "value", reply.answer
    elif reply.malformed:
        output, content["problem"] = "malformed", reply.malformed
    elif reply.exchanges:
        output, content["calls"] = "calls", decisions.as_calls(reply.exchanges)
    else:
        output, content["answer"] = "answer", reply.answer
    decisions.add_decision(job, "system2", data | {"output": output}, content)
