"""A short exchange with the agent's LLM, sent as a job would send it. No tool runs."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from twogear.engine.job.transcript import ASK_USER, Exchange, Turn
from twogear.engine.spec.catalog import Definition
from twogear.engine.spec.providers import System2Spec
from twogear.launch.doctor.findings import Finding
from twogear.system2.answers import WRITTEN_AS_TEXT
from twogear.system2.planner import Brief, Planner, Reply
from twogear.system2.prices import price_of

_GOAL = (
    f'This is a test of the connection. Call {ASK_USER} with the question "Ready?", and no other tool. '
    "When you have its result, answer OK."
)
_TOOL_CALLING = (
    "Use a model that can call tools, and start its server with tool calling on "
    "(vLLM: --enable-auto-tool-choice and --tool-call-parser; llama.cpp: --jinja)."
)


def examine(spec: System2Spec | None, definition: Definition | None) -> Iterator[Finding]:
    if spec is None:
        yield Finding("llm", "ok", "None is configured, so escalations wait in the inbox for a person.")
        return
    tools = list(definition.tools.values()) if definition else []
    handed_over = [Turn("system1", [Exchange("test", tool.name, {}, "A test.")]) for tool in tools[:1]]
    brief = Brief(definition.instructions if definition else "", _GOAL, tools=tools, turns=handed_over)
    first, *later = asyncio.run(_exchange(spec, brief))
    if problem := next((reply.malformed for reply in (first, *later) if reply.malformed), None):
        remedy = (
            _TOOL_CALLING if problem == WRITTEN_AS_TEXT else "Check `system2.model` and `system2.params`."
        )
        yield Finding("llm", "fault", f"A reply of {spec.model} could not be used. {problem} {remedy}")
    elif later:
        done = f"takes the agent's tools ({len(tools)}) and a call made for it, makes a call, and reads its result"
        yield Finding("llm", "ok", f"{spec.model} {done}.")
    else:
        cause = f"{spec.model} answers, but made no call when it was asked to."
        yield Finding("llm", "warning", f"{cause} {_TOOL_CALLING}")
    if price := price_of(spec):
        rates = (
            f"${price.input:g} for a million input tokens, and ${price.output:g} for a million output tokens"
        )
        yield Finding("llm", "ok", f"Jobs are charged {rates}.")
    else:
        cause = (
            f"The price of {spec.model} is unknown, so only `budget.tokens` limits what a job spends on it."
        )
        yield Finding("llm", "warning", f"{cause} Set `system2.price`, to 0 if the model is free.")


async def _exchange(spec: System2Spec, brief: Brief) -> list[Reply]:
    """The second request sends the model's own call back, which is what providers are strictest about."""
    planner = Planner(spec)

    async def ask(brief: Brief) -> Reply:
        cap = planner.output_cap(brief)
        return await planner.send(planner.prepare(brief), max_output_tokens=cap, timeout=spec.timeout)

    try:
        first = await ask(brief)
        if not first.exchanges:
            return [first]
        own = Turn("system2", [replace(call, outcome="Yes.") for call in first.exchanges], first.native)
        return [first, await ask(replace(brief, turns=[*brief.turns, own]))]
    finally:
        await planner.close()
