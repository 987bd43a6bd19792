"""System 1 alone, for another agent loop. It needs no service, runs no tool and records nothing."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from twogear.engine.errors import ConfigError
from twogear.engine.policy.rules import Policy
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import AgentState, DecisionOutput
from twogear.settings import read_settings
from twogear.system1.bundle import Bundle
from twogear.system1.data.examples import Example, example_from, read_examples, state_from
from twogear.system1.data.rows import BadRow
from twogear.system1.data.toolsfile import read_tools, tools_from
from twogear.system1.encoder.model import load_encoder
from twogear.system1.preflight import Preflight
from twogear.system1.trained import fit_router

StrPath = str | os.PathLike[str]
Row = Mapping[str, Any]


class System1:
    """Decides one step at a time. Threads may share it.

    `tools` is a tools file or its entries, `examples` an examples file or its rows, and `policy` a policy
    file or its keys. `calibration` is like `examples`, but drawn at random from real requests.
    Any mistake raises a `TwogearError` that names its cause and remedy.
    """

    def __init__(
        self,
        tools: StrPath | Sequence[Row],
        examples: StrPath | Iterable[Row] = (),
        *,
        calibration: StrPath | Iterable[Row] = (),
        max_error: float = 0.05,
        out_of_scope: float | None = None,
        encoder: str | None = None,
        policy: StrPath | Row | None = None,
    ) -> None:
        catalog, cache = _tools(tools), read_settings().cache
        rows, rules = _examples(examples, catalog), _policy(policy)
        router = fit_router(
            load_encoder(encoder, cache),
            catalog,
            rows,
            calibration=_examples(calibration, catalog, "calibration"),
            max_error=max_error,
            out_of_scope=out_of_scope,
            cache=cache,
        )
        self._preflight = Preflight(router, rules)

    @classmethod
    def load(
        cls,
        bundle: StrPath,
        *,
        tools: StrPath | Sequence[Row] | None = None,
        examples: StrPath | Iterable[Row] = (),
        max_error: float | None = None,
        policy: StrPath | Row | None = None,
    ) -> Self:
        """A bundle from `twogear train`. With today's `tools` or further `examples`, it is refitted in memory."""
        loaded = Bundle.load(Path(bundle).expanduser())
        data = loaded.training_set
        catalog = list(data.tools) if tools is None else _tools(tools)
        if (more := _examples(examples, catalog)) or tools is not None:
            data = data.for_tools(catalog, more)
        if max_error is not None:
            data = replace(data, max_error=max_error)
        system1 = cls.__new__(cls)
        system1._preflight = Preflight(loaded.router(data, read_settings().cache), _policy(policy))
        return system1

    def decide(self, state: AgentState | Row | str) -> DecisionOutput:
        """Takes a state, a mapping of its keys, or just the request."""
        if isinstance(state, str):
            state = AgentState(objective=state)
        try:
            return self._preflight.decide(state if isinstance(state, AgentState) else state_from(dict(state)))
        except BadRow as bad:
            raise ConfigError(f"This is not a state: {bad}") from None

    def __repr__(self) -> str:
        return f"<{self._preflight.router.explain()}>"


def _tools(given: StrPath | Sequence[Row]) -> list[Tool]:
    return read_tools(Path(given)) if isinstance(given, str | os.PathLike) else tools_from(given, "tools")


def _examples(given: StrPath | Iterable[Row], tools: list[Tool], name: str = "examples") -> list[Example]:
    names = {tool.name for tool in tools}
    if isinstance(given, str | os.PathLike):
        return read_examples(Path(given), names)
    examples = []
    for index, row in enumerate(given):
        try:
            examples.append(example_from(dict(row) if isinstance(row, Mapping) else {}, names))
        except BadRow as bad:
            raise ConfigError(f"{name}[{index}]: {bad}") from None
    return examples


def _policy(given: StrPath | Row | None) -> Policy | None:
    if given is None:
        return None
    from twogear.agent import Agent, read_policy  # Slow to import, and only a policy needs it.

    return Policy(
        Agent("policy", policy=given).spec.policy if isinstance(given, Mapping) else read_policy(given)
    )
