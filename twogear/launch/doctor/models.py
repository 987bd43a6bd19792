"""Checks of System 1 and its device."""

import asyncio
import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twogear.agent import Agent
from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Definition
from twogear.launch.doctor.findings import Finding, fault
from twogear.serving.loading import load_system1
from twogear.serving.remote_client import RemoteClient
from twogear.settings import Settings
from twogear.system1.bundle import Bundle
from twogear.system1.encoder.download import DEFAULT_ENCODER, is_at_hand
from twogear.system1.encoder.model import load_encoder
from twogear.system1.encoder.placement import place, why_no_gpu


def examine_system1(agent: Agent, definition: Definition | None, settings: Settings) -> Iterator[Finding]:
    spec = agent.spec.system1
    if spec.mode == "off":
        yield Finding("system1", "ok", "System 1 is off (`system1.mode`).")
        return
    if not spec.model and not is_at_hand(spec.encoder, settings.cache):
        yield Finding(
            "model",
            "warning",
            f"The encoder {spec.encoder or DEFAULT_ENCODER} is not in {settings.cache}, so System 1 was not "
            "checked. The first job downloads it. With no network, set `system1.encoder` to a folder.",
        )
        if settings.device == "cuda" and (why := why_no_gpu()):
            yield Finding(
                "device", "fault", f"TWOGEAR_DEVICE is cuda, but {why}. Provide a GPU, or unset it."
            )
        return
    encoder = (
        Bundle.load(Path(spec.model)).encoder if spec.model else load_encoder(spec.encoder, settings.cache)
    )
    yield Finding("model", "ok", f"{spec.model or spec.encoder or DEFAULT_ENCODER} loads.")
    try:
        where = place(encoder, settings.device, settings.backend)[1]
        yield Finding("device", "ok", where)
    except ConfigError as error:
        yield fault("device", error)
        settings = settings.model_copy(update={"device": "cpu", "backend": "onnx"})
    if definition is None:
        return
    if spec.entailment and not is_at_hand(spec.entailment, settings.cache / "entailment"):
        cause = f"{spec.entailment} is not downloaded yet, so it was not checked."
        yield Finding("model", "warning", f"{cause} With no network, set `system1.entailment` to a folder.")
        agent = copy.copy(agent)
        agent.spec = agent.spec.model_copy(update={"system1": spec.model_copy(update={"entailment": None})})
    with _overlay(settings.cache) as cache:
        router, shadow, explanation = load_system1(
            agent, definition, settings.model_copy(update={"cache": cache})
        )
    assert router
    if router.stale:
        yield Finding("system1", "fault", f"{router.explain()} Train it again with `twogear train`.")
    elif shadow and spec.mode:
        yield Finding("system1", "ok", "System 1 only shadows (`system1.mode`).")
    elif shadow:
        cause = explanation.partition(" Its encoder")[0]
        remedy = "Add rows to `system1.examples`, or label past decisions with `twogear review`."
        yield Finding("labels", "warning", f"{cause} {remedy}")
    else:
        yield Finding("labels", "ok", router.explain())


@contextmanager
def _overlay(cache: Path) -> Iterator[Path]:
    """A cache that reads like the real one, and keeps what is added to itself."""
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("encoders", "entailment/encoders", "heads"):
            Path(scratch, kind).mkdir(parents=True)
            for entry in (cache / kind).glob("*"):
                Path(scratch, kind, entry.name).symlink_to(entry.absolute())
        yield Path(scratch)


def examine_remote(agent: Agent, definition: Definition | None) -> Iterator[Finding]:
    spec = agent.spec.system1
    if not (spec.remote and spec.mode != "off" and definition and definition.tools):
        return
    reply = asyncio.run(RemoteClient(spec.remote, list(definition.tools.values())).ask("Hello"))
    if reply.fault:
        yield Finding("remote", "fault", f"The remote System 1 fails: {reply.cause}. Check `system1.remote`.")
    else:
        yield Finding("remote", "ok", f"The remote System 1 answers as {reply.served_by}.")
