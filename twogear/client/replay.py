"""A client's side of replay. The server has the recorded versions; another agent file is only here."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from twogear.client.transport import Transport
from twogear.engine.canonical import loads
from twogear.engine.errors import ConfigError, Unavailable
from twogear.schemas.insights import Change, Replay
from twogear.settings import read_settings

if TYPE_CHECKING:
    from twogear.agent import Agent
    from twogear.engine.spec.catalog import Definition


def replay(
    api: Transport,
    agent: str | None,
    under: "Agent | str | os.PathLike[str] | None",
    job: str | None,
    on_progress: Callable[[int, int, int], None] | None,
) -> Replay:
    changed: list[Change] = []
    skipped: Counter[str] = Counter()
    decisions = jobs = 0
    total, parts = _as_recorded(api, agent, job) if under is None else _under(api, under, job)
    for part in parts:
        decisions, jobs = decisions + part.decisions, jobs + part.jobs
        changed += part.changed
        skipped.update(part.skipped)
        if on_progress:
            on_progress(decisions, jobs, total)
    return Replay(decisions=decisions, changed=changed, jobs=jobs, skipped=dict(skipped))


def _lines(api: Transport, path: str, agent: str | None, job: str | None) -> Iterator[Any]:
    with api.stream("GET", path, patient=True, agent=agent, job=job) as response:
        for line in response.iter_lines():
            try:
                part = loads(line)
            except ValueError:
                break
            if part is None:
                return
            yield part
    raise Unavailable("The server stopped before the replay was complete. See its log, and run it again.")


def _as_recorded(api: Transport, agent: str | None, job: str | None) -> tuple[int, Iterator[Replay]]:
    """How many jobs there are, and the result in parts."""
    lines = _lines(api, "/replay", agent, job)
    return next(lines)["jobs"], map(Replay.model_validate, lines)


def _under(
    api: Transport, under: "Agent | str | os.PathLike[str]", job: str | None
) -> tuple[int, Iterator[Replay]]:
    from twogear.agent import Agent
    from twogear.engine.audit.replay import PastRecord, Replayer
    from twogear.engine.policy.rules import Policy
    from twogear.engine.rollout import basis_of
    from twogear.learning.terms import OtherTerms
    from twogear.serving.loading import load_system1

    agent = under if isinstance(under, Agent) else Agent.load(under)
    definition = _definition(api, agent)
    router, shadow, _ = load_system1(agent, definition, read_settings())
    terms = OtherTerms(definition, Policy(agent.spec.policy), router, shadow)
    lines = _lines(api, "/history", agent.name, job)
    heading = next(lines)
    if router and agent.spec.system1.mode != "shadow":
        basis = basis_of(definition.tools.values(), router.max_error)
        terms.promoted = {version for version, own in heading["bases"].items() if own == basis}
    replayer = Replayer(terms)
    return heading["jobs"], (replayer.feed([PastRecord(**past) for past in batch]) for batch in lines)


def _definition(api: Transport, agent: "Agent") -> "Definition":
    """MCP tools are described as a worker last pinned them, so no server is started."""
    from twogear.engine.spec.catalog import Definition
    from twogear.tools.toolbox import Offer

    offers = [Offer(function.descriptor) for function in agent.functions]
    described_here = {offer.descriptor.name for offer in offers} | agent.spec.harnesses.keys()
    if remote := sorted(agent.spec.tools.keys() - described_here):
        recorded = Definition.model_validate(api.send("GET", "/definition", agent=agent.name)).tools
        for name in remote:
            if name not in recorded or recorded[name].server not in agent.spec.mcp:
                raise ConfigError(
                    f"No worker has described the tool {name!r} from one of this file's MCP servers, and replay "
                    "starts none. Leave the tool out of the file that you replay under, or start a worker with it."
                )
            offers.append(Offer(recorded[name].descriptor, recorded[name].server))
    return agent.define(offers)
