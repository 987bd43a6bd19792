"""All that a model is fitted from."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from twogear.engine.arguments.repair import retyped
from twogear.engine.arguments.validation import normalize
from twogear.engine.errors import ConfigError
from twogear.engine.rollout import sketch_of
from twogear.engine.spec.catalog import Tool
from twogear.system1.data.examples import Example, read_examples
from twogear.system1.data.masking import masked_row
from twogear.system1.encoder.model import Encoder

RECIPE: tuple[int, ...] = (12, 6)
"""Raise it whenever the same inputs would give another model, or stored fits outlive the change."""
_FIRST_MASKED_RECIPE = 8
_LEARNED_FROM = {"descriptor": True, "rules": {"risk", "effect", "args", "trusted"}}


@dataclass(frozen=True)
class TrainingSet:
    tools: Sequence[Tool]
    examples: Sequence[Example]
    max_error: float = 0.05
    out_of_scope: float | None = None
    calibration: Sequence[Example] = ()
    """A random sample of real requests. Nothing is fitted on it, and only it can certify the model."""

    def __post_init__(self) -> None:
        if not 0 < self.max_error <= 1:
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

    @cached_property
    def masked(self) -> "TrainingSet":
        """What is fitted, and what a bundle keeps."""
        examples, calibration = ([*map(masked_row, rows)] for rows in (self.examples, self.calibration))
        return replace(self, examples=examples, calibration=calibration)

    def version(self, encoder: Encoder, recipe: Sequence[int] = ()) -> str:
        """The same in whichever order the tools and rows came. `recipe` is an earlier release's."""
        tools = [tool.model_dump(mode="json", include=_LEARNED_FROM) for tool in self.tools]  # type: ignore[arg-type]
        if self.calibration and not (recipe and recipe[0] < _FIRST_MASKED_RECIPE):
            # A certificate is about the calls that it would let through, and approvals change which those are.
            tools += [{"approved": tool.name} for tool in self.tools if tool.rules.needs_approval]
        kept = self if recipe and recipe[0] < _FIRST_MASKED_RECIPE else self.masked
        rows = [[example.row() for example in examples] for examples in (kept.examples, kept.calibration)]
        parts = [sorted(map(_text, part)) for part in (tools, *rows)]
        settings = [*(recipe or RECIPE), encoder.identity, self.max_error, self.out_of_scope]
        return hashlib.sha256(_text([settings, parts]).encode()).hexdigest()[:16]

    def calibration_sketch(self) -> str:
        """Of its requests alone: new labels, order, letter case or punctuation do not make it a new sample."""
        return sketch_of(re.sub(r"\W+", "", masked_row(row).text.casefold()) for row in self.calibration)

    def for_tools(self, tools: Sequence[Tool], more: Sequence[Example]) -> Self:
        """For another catalog, with further examples. No tool fits a request for one that has gone."""
        names = {tool.name for tool in tools}

        def kept(rows: Sequence[Example]) -> list[Example]:
            return [row if row.tool in names else replace(row, tool=None, args=None) for row in rows]

        # A newer label for the same request wins.
        relabelled = {_request(example) for example in more}
        examples = [row for row in kept(self.examples) if not relabelled or _request(row) not in relabelled]
        return replace(self, tools=tools, examples=[*examples, *more], calibration=kept(self.calibration))


def read_calibration(path: Path, tools: Collection[str], **options: Any) -> list[Example]:
    """`options` are those of `read_examples`."""
    if rows := read_examples(path, tools, **options):
        return rows
    raise ConfigError(f"{path}: the file has no rows. Add some, or leave the calibration file out.")


def same_arguments(tool: Tool, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Leaving a parameter out is the same as giving null, or its default."""
    properties = tool.descriptor.input_schema.get("properties", {})
    defaults = {name: own.get("default") for name, own in properties.items() if isinstance(own, dict)}
    left, right = (
        {name: value for name, value in args.items() if value is not None and value != defaults.get(name)}
        for args in ((first, second) if first == second else (retyped(tool, first), retyped(tool, second)))
    )
    return bool(normalize(left) == normalize(right))


def _request(example: Example) -> str:
    masked = masked_row(example)
    return _text([masked.text, masked.row().get("state")])


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
