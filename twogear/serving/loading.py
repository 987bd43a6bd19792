"""Getting an agent's System 1 ready."""

from dataclasses import replace
from pathlib import Path

from twogear.agent import Agent
from twogear.engine.spec.catalog import Definition
from twogear.serving.remote_tier import AgentRouter, RemoteTier
from twogear.settings import Settings
from twogear.system1.bundle import Bundle
from twogear.system1.data.training_set import TrainingSet, read_calibration
from twogear.system1.encoder.model import RememberingEncoder, load_encoder
from twogear.system1.encoder.placement import place
from twogear.system1.questions.entailment import EntailmentFiles
from twogear.system1.questions.files import QuestionFolder
from twogear.system1.router import Router
from twogear.system1.trained import TrainedModel

_REMOTE = {
    "first": "The first tool of a job is chosen by the remote model instead, which needs a certificate of its own.",
    "second": "Where it is unsure of a first tool, the remote model is asked, which needs a certificate of its own.",
}


def load_system1(agent: Agent, definition: Definition, settings: Settings) -> tuple[Router | None, bool, str]:
    """The router, whether it only shadows, and what it will do and where. No remote model is called."""
    spec = agent.spec.system1
    if spec.mode == "off":
        return None, False, "System 1 is off (`system1.mode`)."
    router, data, where = _placed_router(agent, definition, settings, None)
    router = AgentRouter(
        router,
        RemoteTier(spec.remote, router, data, agent.spec.policy.confidence_floor) if spec.remote else None,
        {name: QuestionFolder.load(Path(folder)) for name, folder in spec.questions.items()},
        EntailmentFiles.find(spec.entailment, settings.cache) if spec.entailment else None,
        data.calibration_sketch(),
    )
    if spec.remote:
        where += f" {_REMOTE[spec.remote.tier]}"
    if spec.mode == "shadow" or (spec.mode is None and not spec.model and not agent.examples()):
        why = ": `system1.mode` says so"
        if not spec.mode:
            why = " until a model that it has learned is promoted: the agent has no `system1.examples`"
        return router, True, f"System 1 only shadows, and takes no call{why}. {where}"
    return router, False, f"{router.explain()} {where}"


async def close_system1(router: Router | None) -> None:
    if isinstance(router, AgentRouter) and router.remote:
        await router.remote.client.close()


def router_of(
    agent: Agent,
    definition: Definition,
    settings: Settings,
    model: Path | None = None,
    max_error: float | None = None,
) -> Router:
    """`model` and `max_error` stand in for the agent's."""
    return _placed_router(agent, definition, settings, model, max_error)[0]


def file_training_set(agent: Agent, definition: Definition) -> TrainingSet:
    """What the agent file's router is fitted from."""
    folder = agent.spec.system1.model
    return _training_set(agent, definition, Bundle.load(Path(folder)) if folder else None)


def _training_set(agent: Agent, definition: Definition, bundle: Bundle | None) -> TrainingSet:
    spec, tools = agent.spec.system1, list(definition.tools.values())
    calibration = []
    if spec.calibration:
        calibration = read_calibration(
            Path(spec.calibration), definition.tools, columns=spec.columns, encoding=spec.encoding
        )
    if bundle is None:
        return TrainingSet(tools, agent.examples(), spec.max_error, spec.out_of_scope, calibration)
    limits = {key: getattr(spec, key) for key in spec.model_fields_set & {"max_error", "out_of_scope"}}
    data = bundle.training_set.for_tools(tools, agent.examples())
    return replace(data, calibration=calibration or data.calibration, **limits)


def _placed_router(
    agent: Agent,
    definition: Definition,
    settings: Settings,
    model: Path | None,
    max_error: float | None = None,
) -> tuple[Router, TrainingSet, str]:
    spec, cache = agent.spec.system1, settings.cache
    bundle = Bundle.load(Path(folder)) if (folder := model or spec.model) else None
    data = _training_set(agent, definition, bundle)
    data = data if max_error is None else replace(data, max_error=max_error)
    if bundle is None:
        encoder, where = place(load_encoder(spec.encoder, cache), settings.device, settings.backend)
        return (
            TrainedModel.cached(RememberingEncoder(encoder), data, cache).router(encoder, data),
            data,
            where,
        )
    if spec.encoder and load_encoder(spec.encoder, cache).identity != bundle.encoder.identity:
        bundle = replace(bundle, stale="`system1.encoder` is not the encoder that it was calibrated with")
    encoder, where = place(bundle.encoder, settings.device, settings.backend)
    return bundle.router(data, cache, encoder), data, where
