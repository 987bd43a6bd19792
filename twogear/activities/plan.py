"""One request to System 2, with its cost reserved first."""

import time
from dataclasses import replace
from functools import partial

from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.job import decisions, machine
from twogear.engine.job.budget import llm_cost
from twogear.engine.job.conversation import with_attachments
from twogear.engine.job.effects import backoff
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Charge, LlmFailed, LlmReserved
from twogear.engine.job.state import Ending, JobState
from twogear.engine.job.transitions import JobChange
from twogear.engine.spec.providers import System2Spec
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Candidate
from twogear.store.journal import Edit
from twogear.system2.planner import Brief, Planner, PlannerFailure, Reply, Request

_MOST_ATTEMPTS = 6


async def begin(runtime: Runtime, planner: Planner | None, edit: Edit) -> Work | None:
    job, state, spec = edit.job, edit.job.state, runtime.spec.system2
    if lost := state.reservation:
        error = "The worker stopped during the request."
        _fail(job, LlmFailed(cause="interrupted", tokens=lost.tokens, cost_usd=lost.cost_usd, error=error))
        return None
    if planner is None or spec is None:
        decisions.add_escalation(
            job, decisions.draft(state, "code", edit.policy_version), "planner_removed", to="human"
        )
        return None
    if edit.switches.everything:
        machine.hold(job, "halted")
        return None
    request = planner.prepare(_brief(state, await edit.terms()))
    allowance = state.usage.output_allowance(
        state.budget, spec.price, request.input_tokens, state.limits.output_tokens
    )
    if isinstance(allowance, str):
        machine.end(job, Ending("stopped", allowance))
        return None
    output_tokens = min(allowance, spec.max_output_tokens)
    cost = llm_cost(spec.price, request.input_tokens, output_tokens)
    reserved = Charge(tokens=request.input_tokens + output_tokens, cost_usd=cost)
    job.add(LlmReserved(model=spec.model, reserved=reserved))
    ticket, timeout = state.ticket, min(spec.timeout, max(1.0, state.budget.time - state.usage.seconds))

    async def ask() -> Step | None:
        began = time.perf_counter()
        answer: Reply | PlannerFailure | None
        try:
            sending = planner.send(request, max_output_tokens=output_tokens, timeout=timeout)
            answer = await runtime.endings.unless_ended(edit.ref, sending)
        except PlannerFailure as failure:
            answer = failure
        latency_ms = round((time.perf_counter() - began) * 1000, 2)
        if isinstance(answer, PlannerFailure):
            return unless_stale(ticket, partial(_record_failure, reserved, answer, latency_ms))
        return (
            unless_stale(ticket, partial(_record_reply, spec, request, answer, latency_ms))
            if answer
            else None
        )

    return ask


def _brief(state: JobState, terms: Terms) -> Brief:
    definition, tenant = terms.definition, terms.tenant
    tools = [tool for tool in definition.tools.values() if tool.rules.scope in ("default", tenant.scope)]
    brief = Brief(
        instructions=definition.instructions,
        goal=with_attachments(state.goal, state.task.files),
        context=state.context,
        tools=tools,
        turns=list(state.turns),
        omitted_turns=state.turn_count - len(state.turns),
        escalation_reason=state.escalation.reason if state.escalation else None,
        candidates=[] if state.blind else [Candidate(**vars(each)) for each in state.candidates],
        earlier=state.task.earlier,
        caller_instructions=state.task.instructions,
    )
    if state.need is None:
        return brief
    task = f"{state.need.prompt}\n\nReply with that text alone. It is for this request:\n{state.goal}"
    return replace(
        brief, goal=task, tools=[], turns=[], omitted_turns=0, escalation_reason=None, candidates=[]
    )


def _fail(
    job: JobChange, record: LlmFailed, *, retryable: bool = True, retry_after: float | None = None
) -> None:
    state = job.state
    failures = state.llm_failures + 1
    pause = max(retry_after or 0.0, backoff(failures))
    if not retryable or failures >= _MOST_ATTEMPTS:
        job.add(record)
        machine.end(job, Ending("failed", "planner_error", error=record.error))
        return
    job.add(replace(record, retry_in=pause))
    if state.usage.seconds + pause >= state.budget.time:
        machine.end(job, Ending("stopped", "budget_time", error=record.error))


async def _record_failure(reserved: Charge, failure: PlannerFailure, latency_ms: float, edit: Edit) -> None:
    record = LlmFailed(cause="provider", latency_ms=latency_ms, error=str(failure))
    if failure.maybe_billed:
        record = replace(record, tokens=reserved.tokens, cost_usd=reserved.cost_usd)
    _fail(edit.job, record, retryable=failure.retryable, retry_after=failure.retry_after)


async def _record_reply(
    spec: System2Spec, request: Request, reply: Reply, latency_ms: float, edit: Edit
) -> None:
    job, state = edit.job, edit.job.state
    # A provider that reports no usage must not make the budget endless.
    read = request.input_tokens if reply.input_tokens is None else reply.input_tokens
    written = len(as_text(reply.native)) // 4 if reply.output_tokens is None else reply.output_tokens
    record = replace(
        decisions.draft(state, "system2", edit.policy_version),
        model_version=spec.model,
        input_hash=state.salted(request.body),
        latency_ms=latency_ms,
        tokens=read + written,
        input_tokens=read,
        output_tokens=written,
        cost_usd=llm_cost(spec.price, read, written),
        usage_estimated=reply.input_tokens is None or reply.output_tokens is None,
        native=reply.native,
    )
    if state.need and reply.answer is None:
        decisions.add_escalation(job, record, "unwritten_value")
    elif state.need:
        job.add(replace(record, output="value", value=reply.answer))
    elif reply.malformed:
        job.add(replace(record, output="malformed", problem=reply.malformed))
    elif reply.exchanges:
        job.add(replace(record, output="calls", calls=decisions.as_calls(reply.exchanges)))
    else:
        job.add(replace(record, output="answer", answer=reply.answer))
