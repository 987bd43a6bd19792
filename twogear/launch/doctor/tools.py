"""Checks of an agent's MCP servers, harnesses and tools. Servers say what they offer; no tool is called."""

import asyncio
from collections.abc import Generator, Iterator

from twogear.agent import Agent
from twogear.engine.errors import TwogearError
from twogear.engine.spec.catalog import Definition, Tool
from twogear.launch.doctor.findings import Finding, Patient, fault
from twogear.tools.harness import Harness, HarnessError
from twogear.tools.toolbox import Offer, Toolbox

_HARNESS_SECONDS = 15


def examine(agent: Agent, patient: Patient) -> Generator[Finding, None, Definition | None]:
    """Returns the agent's definition, if every server has answered and the allowlist fits."""
    offers, complete = [Offer(function.descriptor) for function in agent.functions], True
    for server, listed in zip(agent.spec.mcp, asyncio.run(_list_each(agent)), strict=True):
        if isinstance(listed, TwogearError):
            complete = False
            yield fault("mcp", listed)
        else:
            offers += listed
            yield Finding("mcp", "ok", f"The server {server} offers {len(listed)} tools.")
    allowed = [
        (Tool(descriptor=offer.descriptor, rules=rules, server=offer.server), offer)
        for offer in offers
        if (rules := agent.spec.tools.get(offer.descriptor.name))
    ]
    patient.offered = {tool.name: tool.descriptor for tool, _ in allowed if tool.server}
    definition = None
    try:
        if complete:
            definition = agent.define(offers)
            yield Finding("tools", "ok", f"The allowlist's {len(agent.spec.tools)} tools are on offer.")
    except TwogearError as error:
        yield fault("tools", error)
    for tool, offer in allowed:
        for doubt in _doubts(tool, offer):
            yield Finding("tools", "warning", doubt)
    if unchecked := [
        tool.name for tool, _ in allowed if tool.rules.effect == "once" and not tool.rules.check
    ]:
        yield Finding(
            "tools",
            "warning",
            f"Writes with no `check`: {', '.join(unchecked)}. After a crash or a time-out, a person must find out "
            "what happened. Give each a `check`, or its true `effect` if that is `read` or `idempotent`.",
        )
    return definition


async def _list_each(agent: Agent) -> list[list[Offer] | TwogearError]:
    async def listed(server: str) -> list[Offer] | TwogearError:
        try:
            async with Toolbox([], {server: agent.spec.mcp[server]}, agent.folder) as toolbox:
                return toolbox.offered()
        except TwogearError as error:
            return error

    return await asyncio.gather(*map(listed, agent.spec.mcp))


def examine_harnesses(agent: Agent) -> Iterator[Finding]:
    async def each() -> list[Finding]:
        return await asyncio.gather(*(_examine_harness(agent, name) for name in agent.spec.harnesses))

    yield from asyncio.run(each())


async def _examine_harness(agent: Agent, name: str) -> Finding:
    harness = Harness(agent.spec.harnesses[name])
    try:
        async with asyncio.timeout(_HARNESS_SECONDS):
            capabilities = await harness.capabilities()
            await harness.require_key()
            await harness.require_harness()
    except (HarnessError, TimeoutError) as error:
        cause = str(error).rstrip(":. ") or f"It gave no answer in {_HARNESS_SECONDS} s"
        return Finding("harness", "fault", f"`harnesses.{name}` fails. {cause}.")
    finally:
        await harness.close()
    if agent.spec.tools[name].effect == "idempotent" and "idempotency" not in capabilities:
        cause = f"The harness {name} cannot tell a repeated task, so none would be sent."
        return Finding("harness", "fault", f"{cause} Give it `effect: once` under `tools`.")
    return Finding("harness", "ok", f"The harness {name} answers, and takes the key.")


def _doubts(tool: Tool, offer: Offer) -> Iterator[str]:
    """Only where the server claims more danger than the file admits. The file has the authority either way."""
    name, rules, hints = tool.name, tool.rules, offer.hints
    if hints.get("readOnlyHint"):
        return
    if rules.effect == "read" and (hints.get("readOnlyHint") is False or hints.get("destructiveHint")):
        yield f"{name} has `effect: read`, but its server says that it writes. If so, write `effect: once`."
    if rules.effect == "idempotent" and hints.get("idempotentHint") is False:
        yield f"{name} has `effect: idempotent`, but its server says that it is not. If so, write `effect: once`."
    if hints.get("destructiveHint") and not rules.needs_approval:
        yield f"{name} needs no approval, but its server says that it may destroy data. If so, set its `approval`."
