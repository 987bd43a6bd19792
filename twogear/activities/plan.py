"""One request to System 2, with its cost reserved first. An LLM that is unavailable holds the job."""

import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import takewhile

from twogear.activities.runtime import Runtime, Step, Work, unless_stale
from twogear.engine.job import decisions, machine
from twogear.engine.job.conversation import with_attachments
from twogear.engine.job.effects import backoff
from twogear.engine.job.gate import Terms
from twogear.engine.job.records import Charge, LlmFailed, LlmReserved
from twogear.engine.job.state import Ending, JobState
from twogear.engine.job.transcript import WAIT, Exchange, Turn
from twogear.engine.spec.providers import Price
from twogear.engine.templates import as_text, excerpt
from twogear.schemas.system1 import Candidate
from twogear.store.journal import Edit
from twogear.system2.planner import Brief, Planner, PlannerFailure, Reply, Request

_HELD = "planner_unavailable"
_QUIET_RETRIES = 3
"""A hiccup is not worth telling whoever waits for the job."""
_LONGEST_PAUSE = 55.0
_VALUE_RETRIES = 2
_MOST_LOST = 2
"""After this many requests that may have been billed, only a small one is sent until the LLM answers."""
_PROBE_CHARACTERS, _PROBE_TOKENS, _PROBE_SECONDS = 2000, 16, 25.0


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
    elif state.held == _HELD and state.llm_lost >= _MOST_LOST:
        return partial(_probe, runtime, planner, state)
    else:
        return await _reserve(runtime, planner, edit)
    return None


async def _probe(runtime: Runtime, planner: Planner, state: JobState) -> Step:
    """Otherwise an LLM that takes requests and never answers would use up the job's budget."""
    ticket, request = (
        state.ticket,
        planner.prepare(Brief("", excerpt(state.goal, _PROBE_CHARACTERS), tools=None)),
    )
    try:
        await planner.send(
            request, max_output_tokens=_PROBE_TOKENS, timeout=min(planner.spec.timeout, _PROBE_SECONDS)
        )
    except PlannerFailure as failure:
        if failure.retryable:
            return unless_stale(ticket, partial(_stay_held, failure))
    return unless_stale(ticket, partial(_reserve, runtime, planner))


async def _stay_held(failure: PlannerFailure, edit: Edit) -> None:
    job = edit.job
    # A failed probe adds no record, so the pause grows with the time since the last one.
    machine.hold(job, _HELD, retry_in=_pause(failure, min(job.now - job.state.last_at, 30.0)))


def _pause(failure: PlannerFailure, at_least: float) -> float:
    return min(max(failure.retry_after or 0.0, at_least), _LONGEST_PAUSE)


async def _reserve(runtime: Runtime, planner: Planner, edit: Edit) -> Work | None:
    job, state, spec = edit.job, edit.job.state, planner.spec
    if edit.switches.everything:  # Perhaps since the probe was sent.
        machine.hold(job, "halted")
        return None
    request = planner.prepare(_brief(state, await edit.terms(), job.now))
    price = planner.price(request.input_tokens)
    allowance = state.usage.output_allowance(
        state.budget, price or Price(), request.input_tokens, state.limits.output_tokens
    )
    if isinstance(allowance, str):
        machine.stop_at_budget(job, allowance)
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


def _brief(state: JobState, terms: Terms, now: float) -> Brief:
    definition, turns = terms.definition, state.transcript()
    tools = [
        tool for tool in definition.tools.values() if tool.rules.scope in ("default", terms.tenant.scope)
    ]
    brief = Brief(
        instructions=definition.instructions,
        goal=with_attachments(state.goal, state.task.files),
        context=state.context,
        earlier=state.task.earlier,
        earlier_calls=[
            Exchange("", call.tool, call.args, call.excerpt if call.screened else "(not shown)")
            for call in state.recalled
        ],
        caller_instructions=state.task.instructions,
    )
    if need := state.need:
        return replace(
            brief,
            goal=f"{need.prompt}\n\nReply with that value alone. It is for this request:\n{state.goal}",
            tools=None,
            turns=[*(turn for turn in turns if turn.message), *_failed_tries(state)],
            output=need.schema,
        )
    return replace(
        brief,
        tools=tools,
        turns=turns,
        omitted_turns=state.turn_count - len(state.turns),
        escalation_reason=state.escalation.reason if state.escalation else None,
        candidates=[] if state.blind else [Candidate(**vars(each)) for each in state.candidates],
        output=state.output_schema(definition),
        now=datetime.fromtimestamp(now, UTC) if WAIT in definition.tools else None,
    )


def _failed_tries(state: JobState) -> list[Turn]:
    """At the value that a playbook waits for."""
    return list(takewhile(lambda turn: turn.feedback, reversed(state.turns)))[::-1]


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
    elif state.llm_failures < _QUIET_RETRIES and state.llm_lost + failure.maybe_billed < _MOST_LOST:
        job.add(replace(record, cause="unavailable", retry_in=pause))
    else:
        job.add(replace(record, cause="unavailable"))
        machine.hold(job, _HELD, retry_in=pause)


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
    last_try = len(_failed_tries(state)) >= _VALUE_RETRIES or state.malformed_replies >= machine.PATIENCE
    if state.need and (reply.exchanges or (reply.malformed and last_try)):
        detail = reply.malformed and f"{state.need.argument} could not be written. {reply.malformed}"
        decisions.add_escalation(job, record, "unwritten_value", detail=detail)
    elif reply.malformed:
        job.add(replace(record, output="malformed", problem=reply.malformed))
    elif state.need:
        job.add(replace(record, output="value", value=reply.value))
    elif reply.exchanges:
        job.add(replace(record, output="calls", calls=decisions.as_calls(reply.exchanges)))
    else:
        result = reply.value if request.brief.output else None
        job.add(replace(record, output="answer", answer=reply.answer, result=result))
