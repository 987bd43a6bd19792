"""One request to System 2, with its cost reserved first. An LLM that is unavailable holds the job."""

import time
from dataclasses import dataclass, replace
from functools import partial

from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.job import decisions, machine
from twogear.engine.job.conversation import with_attachments
from twogear.engine.job.effects import backoff
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Charge, LlmFailed, LlmReserved
from twogear.engine.job.state import Ending, JobState
from twogear.engine.spec.providers import Price
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Candidate
from twogear.store.journal import Edit
from twogear.system2.planner import Brief, Planner, PlannerFailure, Reply, Request

_LONGEST_PAUSE = 55.0


@dataclass(frozen=True)
class _Attempt:
    request: Request
    price: Price | None
    reserved: Charge
    is_hurried: bool
    """Whether the job's time budget allows it less than `system2.timeout`."""


async def begin(runtime: Runtime, planner: Planner | None, edit: Edit) -> Work | None:
    job, state = edit.job, edit.job.state
    if state.reservation:
        failed = LlmFailed(cause="interrupted", error="The worker stopped during the request.")
        job.add(replace(failed, retry_in=backoff(state.llm_failures + 1), **vars(state.reservation)))
    elif planner is None:
        draft = decisions.draft(state, "code", edit.policy_version)
        decisions.add_escalation(job, draft, "planner_removed", to="human")
    elif edit.switches.everything:
        machine.hold(job, "halted")
    elif not planner.is_loaded:
        return planner.load
    else:
        return await _reserve(runtime, planner, edit)
    return None


def _pause(failure: PlannerFailure, at_least: float) -> float:
    return min(max(failure.retry_after or 0.0, at_least), _LONGEST_PAUSE)


async def _reserve(runtime: Runtime, planner: Planner, edit: Edit) -> Work | None:
    job, state, spec = edit.job, edit.job.state, planner.spec
    if edit.switches.everything:  # Perhaps since the probe was sent.
        machine.hold(job, "halted")
        return None
    request = planner.prepare(_brief(state, await edit.terms()))
    price = planner.price(request.input_tokens)
    allowance = state.usage.output_allowance(
        state.budget, price or Price(), request.input_tokens, state.limits.output_tokens
    )
    if isinstance(allowance, str):
        machine.end(job, Ending("stopped", allowance))
        return None
    output_tokens = min(allowance, planner.output_cap(request.brief))
    timeout = min(spec.timeout, max(1.0, state.budget.time - state.usage.seconds))
    attempt = _Attempt(
        request, price, _charge(price, request.input_tokens, output_tokens), timeout < spec.timeout
    )
    job.add(LlmReserved(model=spec.model, reserved=attempt.reserved))
    ticket = state.ticket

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
            return unless_stale(ticket, partial(_record_failure, attempt, answer, latency_ms))
        if answer is None:
            return None
        input_hash = state.salted((answer.request or request).body)
        return unless_stale(ticket, partial(_record_reply, attempt, answer, latency_ms, input_hash))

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
        brief, goal=task, tools=None, turns=[], omitted_turns=0, escalation_reason=None, candidates=[]
    )


def _charge(price: Price | None, read: int, written: int, cached: int = 0) -> Charge:
    if price is None:
        return Charge(tokens=read + written, cost_usd=0.0, unpriced_tokens=read + written)
    return Charge(tokens=read + written, cost_usd=price.of(read, written, cached))


async def _record_failure(attempt: _Attempt, failure: PlannerFailure, latency_ms: float, edit: Edit) -> None:
    job, state = edit.job, edit.job.state
    pause = _pause(failure, backoff(state.llm_failures + 1))
    record = LlmFailed(cause="provider", latency_ms=latency_ms, error=str(failure))
    if failure.maybe_billed:
        record = replace(record, **vars(attempt.reserved))
    if not failure.retryable:
        job.add(record)
        machine.end(job, Ending("failed", "planner_error", error=record.error))
    elif failure.timed_out and attempt.is_hurried:
        job.add(record)
        machine.end(job, Ending("stopped", "budget_time"))
    else:
        job.add(replace(record, cause="unavailable", retry_in=pause))


async def _record_reply(
    attempt: _Attempt, reply: Reply, latency_ms: float, input_hash: str, edit: Edit
) -> None:
    job, state, request = edit.job, edit.job.state, reply.request or attempt.request
    # A provider that reports no usage must not make the budget endless.
    read = reply.input_tokens or request.input_tokens
    written = reply.output_tokens or len(as_text(reply.native)) // 4
    record = replace(
        decisions.draft(state, "system2", edit.policy_version),
        model_version=request.body["model"],
        input_hash=input_hash,
        latency_ms=latency_ms,
        input_tokens=read,
        cached_tokens=reply.cached_tokens,
        output_tokens=written,
        usage_estimated=reply.input_tokens is None or reply.output_tokens is None,
        native=reply.native,
        **vars(_charge(attempt.price, read, written, reply.cached_tokens)),
    )
    if state.need and reply.answer is None:
        decisions.add_escalation(job, record, "unwritten_value")
    elif state.need:
        job.add(replace(record, output="value", value=reply.value))
    elif reply.malformed:
        job.add(replace(record, output="malformed", problem=reply.malformed))
    elif reply.exchanges:
        job.add(replace(record, output="calls", calls=decisions.as_calls(reply.exchanges)))
    else:
        job.add(replace(record, output="answer", answer=reply.answer))
