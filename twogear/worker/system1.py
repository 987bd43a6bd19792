"""Getting an agent's System 1 ready."""

from twogear.agent import Agent
from twogear.engine.catalog import Definition
from twogear.settings import Settings
from twogear.system1.encoder import load_encoder
from twogear.system1.router import Router


def load_system1(agent: Agent, definition: Definition, settings: Settings) -> tuple[Router | None, bool, str]:
    """The router, whether it only shadows, and a sentence on what it will do."""
    spec = agent.spec.system1
    if spec.mode == "off":
        return None, False, "System 1 is off (`system1.mode`)."
    examples, tools = agent.examples(), list(definition.tools.values())
    encoder = load_encoder(spec.encoder, settings.cache)
    router = Router.fit(encoder, tools, examples, max_error=spec.max_error, cache=settings.cache)
    if spec.mode == "shadow" or (spec.mode is None and not examples):
        why = "`system1.mode` says so" if spec.mode else "the agent has no `system1.examples`"
        return router, True, f"System 1 only shadows, and takes no call: {why}."
    return router, False, router.explain()
