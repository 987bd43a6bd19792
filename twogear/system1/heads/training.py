"""What System 1 learns from examples besides the first tool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import NDArray

from twogear.engine.arguments.trusted import Fields, result_fields
from twogear.engine.spec.catalog import Tool
from twogear.system1.data.examples import Example
from twogear.system1.encoder.model import Encoder
from twogear.system1.heads.precedents import Precedents
from twogear.system1.heads.slot_tagger import SlotTagger
from twogear.system1.heads.steps import StepHead

RECIPE = 2
"""Part of a bundle's version. Raise it whenever the same examples would give other skills."""


@dataclass(frozen=True)
class Heads:
    spans: SlotTagger
    sources: dict[str, dict[str, str]]
    """For each tool, the result field that a parameter is taken from."""
    steps: StepHead | None
    precedents: Precedents

    @classmethod
    def fit(
        cls, encoder: Encoder, tools: Sequence[Tool], examples: Sequence[Example], max_error: float
    ) -> Self:
        """Takes all the examples, first steps and follow-ups."""
        sources = _sources(examples)
        # A value that came from a result says nothing about where a request gives it.
        worded = [e for e in examples if e.tool not in sources or not _fields_of(e)]
        return cls(
            SlotTagger.fit(tools, worded, max_error),
            sources,
            StepHead.fit(encoder, examples, max_error),
            Precedents.fit(encoder, tools, examples),
        )

    def to_parts(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        facts: dict[str, Any] = {"sources": self.sources}
        arrays: dict[str, NDArray[Any]] = {}
        for name, skill in (("spans", self.spans), ("steps", self.steps), ("precedents", self.precedents)):
            if skill:
                facts[name], own = skill.to_parts()
                arrays |= {f"{name}.{key}": array for key, array in own.items()}
        return facts, arrays

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Self:
        def parts(name: str) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
            own = {
                key.partition(".")[2]: array for key, array in arrays.items() if key.startswith(f"{name}.")
            }
            return facts[name], own

        return cls(
            SlotTagger.from_parts(*parts("spans")),
            facts["sources"],
            StepHead.from_parts(*parts("steps")) if "steps" in facts else None,
            Precedents.from_parts(*parts("precedents")),
        )


def _fields_of(example: Example) -> Fields:
    return result_fields(example.state.recent_events) if example.state else {}


def _sources(examples: Sequence[Example]) -> dict[str, dict[str, str]]:
    """A field is a parameter's source if it alone held the labelled value in every row that has results."""
    fitting: dict[tuple[str, str], set[str]] = {}
    for example in examples:
        if example.tool and (fields := _fields_of(example)):
            for name, value in (example.args or {}).items():
                paths = {
                    p
                    for p, held in fields.items()
                    if held == value or (isinstance(held, list) and value in held)
                }
                fitting[example.tool, name] = fitting.get((example.tool, name), paths) & paths
    sources: dict[str, dict[str, str]] = {}
    for (tool, name), paths in sorted(fitting.items()):
        if len(paths) == 1:
            sources.setdefault(tool, {})[name] = paths.pop()
    return sources
