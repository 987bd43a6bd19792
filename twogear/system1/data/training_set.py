"""All that a model is fitted from."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from twogear.engine.errors import ConfigError
from twogear.engine.spec.catalog import Tool
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import Encoder
from twogear.system1.heads import training

RECIPE: tuple[int, ...] = (7, training.RECIPE)
"""Raise the first number whenever the same inputs would give another model, or stored fits outlive the change."""
_LEARNED_FROM = {"descriptor": True, "rules": {"risk", "effect", "args", "trusted"}}


@dataclass(frozen=True)
class TrainingSet:
    tools: Sequence[Tool]
    examples: Sequence[Example]
    max_error: float = 0.05
    out_of_scope: float | None = None
    calibration: Sequence[Example] = ()
    """Rows that only calibrate and bound. With none, the examples do, by cross-validation."""

    def __post_init__(self) -> None:
        if not 0 < self.max_error < 1:
            raise ConfigError(f"The max error {self.max_error} is not between 0 and 1. Write 5% as 0.05.")
        if not 0 <= (self.out_of_scope or 0) < 1:
            raise ConfigError(
                f"The out-of-scope share {self.out_of_scope} is not from 0 to under 1. Write 20% as 0.2."
            )
        known = {None, *(tool.name for tool in self.tools)}
        for example in (*self.examples, *self.calibration):
            if example.tool not in known:
                raise ConfigError(
                    f"An example names the tool {example.tool!r}, which the agent lacks. "
                    "Correct the name, or add the tool."
                )

    def version(self, encoder: Encoder, recipe: Sequence[int] = ()) -> str:
        """The same in whichever order the tools and rows came. `recipe` is an earlier release's."""
        tools = [tool.model_dump(mode="json", include=_LEARNED_FROM) for tool in self.tools]  # type: ignore[arg-type]
        rows = [[example.row() for example in examples] for examples in (self.examples, self.calibration)]
        parts = [sorted(map(_text, part)) for part in (tools, *rows)]
        settings = [*(recipe or RECIPE), encoder.identity, self.max_error, self.out_of_scope]
        return hashlib.sha256(_text([settings, parts]).encode()).hexdigest()[:16]

    def for_tools(self, tools: Sequence[Tool], more: Sequence[Example]) -> Self:
        """For another catalog, with further examples. No tool fits a request for one that has gone."""
        names = {tool.name for tool in tools}

        def kept(rows: Sequence[Example]) -> list[Example]:
            return [row if row.tool in names else replace(row, tool=None, args=None) for row in rows]

        # A newer label for the same request wins.
        relabelled = {_request(example) for example in more}
        examples = [row for row in kept(self.examples) if _request(row) not in relabelled]
        return replace(self, tools=tools, examples=[*examples, *more], calibration=kept(self.calibration))


def _request(example: Example) -> str:
    return _text([example.text, example.row().get("state")])


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
