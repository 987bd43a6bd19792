"""Asking System 1 with no services."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twogear.agentfile import finding
from twogear.cli.options import AsJson
from twogear.cli.terminal import say_json, tell
from twogear.engine.errors import ConfigError

if TYPE_CHECKING:
    from twogear.engine.policy.rules import Policy
    from twogear.schemas.system1 import AgentState, DecisionOutput
    from twogear.system1.preflight import Preflight

app = typer.Typer()


@app.command()
def decide(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="An AgentState, or JSON Lines of states or of text rows.")
    ],
    model: Annotated[Path | None, typer.Option(help="A bundle. [default: each state's own catalog]")] = None,
    agent: Annotated[Path | None, typer.Option(help="An agent, for its tools, examples and policy.")] = None,
    policy: Annotated[Path | None, typer.Option(help="A policy file, in place of the agent's.")] = None,
    max_error: Annotated[
        float | None, typer.Option(help="In place of the model's bound. 1 takes a best guess.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Ask System 1 alone. Prints one decision a line, as JSON. No tool runs."""
    from twogear.engine.policy.rules import Policy
    from twogear.system1.data.examples import state_from
    from twogear.system1.data.rows import read_rows

    states = read_rows(file, ("text",), state_from)
    if not states:
        raise ConfigError(f"""{file}: the file is empty. Write a state, or rows like {{"text": "Hello"}}.""")
    if not (model or agent or all(state.tool_catalog for state in states)):
        if not finding.in_current_folder():
            raise ConfigError(
                f"{file}: there are no tools to choose from. Give --model or --agent, or each state a `tool_catalog`."
            )
        agent = Path()
    # An agent's tools are imported here. What they print must not end up among the decisions.
    with redirect_stdout(sys.stderr):
        rules = None
        if policy:
            from twogear.agent import read_policy

            rules = Policy(read_policy(policy))
        ask = _decider(model, agent, rules, max_error)
    for state in states:
        output = ask(state)
        say_json(
            output.model_dump(exclude={key for key in ("issues", "assurance") if not getattr(output, key)})
        )


def _decider(
    model: Path | None, agent: Path | None, policy: "Policy | None", max_error: float | None
) -> Callable[["AgentState"], "DecisionOutput"]:
    from twogear.settings import read_settings
    from twogear.system1.bundle import Bundle
    from twogear.system1.preflight import OwnCatalogs, Preflight

    if agent:
        preflight = _of_agent(agent, model, policy, max_error)
    elif model:
        bundle = Bundle.load(model)
        data = bundle.training_set if max_error is None else replace(bundle.training_set, max_error=max_error)
        preflight = Preflight(bundle.router(data, read_settings().cache), policy)
    else:
        if max_error != 1:
            tell("With no examples no request is familiar, so none is routed. For a guess: --max-error 1")
        return OwnCatalogs(read_settings().cache, policy, 0.05 if max_error is None else max_error).decide
    tell(preflight.router.explain())
    return preflight.decide


def _of_agent(
    path: Path, model: Path | None, policy: "Policy | None", max_error: float | None
) -> "Preflight":
    import asyncio

    from twogear.agent import Agent
    from twogear.engine.policy.rules import Policy
    from twogear.engine.spec.catalog import Definition
    from twogear.serving.loading import router_of
    from twogear.settings import read_settings
    from twogear.system1.preflight import Preflight
    from twogear.tools.toolbox import Toolbox

    agent = Agent.load(path)
    if agent.spec.system1.remote:
        tell("Only jobs ask `system1.remote`. These are the local model's decisions.", color="yellow")

    async def define() -> Definition:
        async with Toolbox(agent.functions, agent.spec.mcp, agent.folder) as toolbox:
            return agent.define(toolbox.offered())

    definition = asyncio.run(define())
    router = router_of(agent, definition, read_settings(), model, max_error)
    return Preflight(router, policy or Policy(agent.spec.policy))
