"""Finding what would keep jobs from running. Each check goes on after another's fault, and changes nothing."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from twogear.agent import Agent, read_agent_name
from twogear.agentfile import finding
from twogear.engine.errors import ConfigError, TwogearError
from twogear.launch.doctor import llm, models, server, services, tools
from twogear.launch.doctor.findings import Finding, Patient, fault, guarded
from twogear.settings import Settings, read_settings
from twogear.telemetry import traces


def examine(agent: Path | None) -> Iterator[Finding]:
    try:
        settings = read_settings()
    except ConfigError as error:
        # The other settings may name production, so nothing that they name is tried on a guess.
        yield fault("settings", error)
        yield from guarded("agent", _examine_agent(agent or Path(), None, Patient()))
        return
    yield from guarded("traces", _examine_traces())
    patient = Patient()
    if agent or finding.in_current_folder() or not (settings.url or settings.database_url):
        yield from guarded("agent", _examine_agent(agent or Path(), settings, patient))
    if settings.url:
        yield from guarded("api", server.examine(settings, patient))
    if settings.database_url or settings.temporal_address or not settings.url:
        yield from guarded("services", services.examine(settings, patient))


def _examine_traces() -> Iterator[Finding]:
    if traces.is_wanted():
        yield Finding("traces", "ok", "Traces are on. The collector was not tried.")


def _examine_agent(path: Path, settings: Settings | None, patient: Patient) -> Iterator[Finding]:
    with suppress(TwogearError):  # A file that does not load may still say whose workers to look for.
        patient.name = read_agent_name(path)
    agent = Agent.load(path)
    yield Finding("agent", "ok", f"{agent.name} loads from {agent.source}.")
    definition = yield from tools.examine(agent, patient)
    yield from guarded("harness", tools.examine_harnesses(agent))
    if settings:
        yield from guarded("model", models.examine_system1(agent, definition, settings))
    yield from guarded("remote", models.examine_remote(agent, definition))
    yield from guarded("llm", llm.examine(agent.spec.system2, definition))
