"""Getting an agent's System 1 ready."""

from dataclasses import replace
from pathlib import Path

from twogear.agent import Agent
from twogear.engine.catalog import Definition
from twogear.settings import Settings
from twogear.system1.bundle import Bundle
from twogear.system1.encoder import load_encoder
from twogear.system1.fitted import fit_router
from twogear.system1.router import Router


def load_system1(agent: Agent, definition: Definition, settings: Settings) -> tuple[Router | None, bool, str]:
    """The router, whether it only shadows, and a sentence on what it will do."""
    spec = agent.spec.system1
    if spec.mode == "off":
        return None, False, "System 1 is off (`system1.mode`)."
    router = router_of(agent, definition, settings)
    if spec.mode == "shadow" or (spec.mode is None and not spec.model and not agent.examples()):
        why = "`system1.mode` says so" if spec.mode else "the agent has no `system1.examples`"
        return router, True, f"System 1 only shadows, and takes no call: {why}."
    return router, False, router.explain()


def router_of(agent: Agent, definition: Definition, settings: Settings, model: Path | None = None) -> Router:
    """`model` stands in for the agent's `system1.model`."""
    spec, tools = agent.spec.system1, list(definition.tools.values())
    if not (folder := model or spec.model):
        return fit_router(
            load_encoder(spec.encoder, settings.cache),
            tools,
            agent.examples(),
            max_error=spec.max_error,
            out_of_scope=spec.out_of_scope,
            cache=settings.cache,
        )
    bundle = Bundle.load(Path(folder))
    if spec.encoder and load_encoder(spec.encoder, settings.cache).identity != bundle.encoder.identity:
        bundle = replace(bundle, stale="`system1.encoder` is not the encoder that it was calibrated with")
    limits = {key: getattr(spec, key) for key in spec.model_fields_set & {"max_error", "out_of_scope"}}
    return bundle.router(replace(bundle.lessons.for_tools(tools, agent.examples()), **limits), settings.cache)
