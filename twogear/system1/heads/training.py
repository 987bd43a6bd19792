"""What System 1 learns from examples besides the first tool."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from twogear.engine.arguments.filling import Arguments, Learned, bind
from twogear.engine.arguments.trusted import Fields, result_fields
from twogear.engine.arguments.words import points_back
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Issue
from twogear.system1.compiler import MAX_CHARACTERS, Compiled, compile_example
from twogear.system1.courtesy import message_in
from twogear.system1.data.examples import Example
from twogear.system1.data.training_set import same_arguments
from twogear.system1.encoder.model import Encoder
from twogear.system1.heads.familiarity import Familiarity, without_values
from twogear.system1.heads.precedents import Precedents
from twogear.system1.heads.slot_tagger import SlotTagger
from twogear.system1.heads.steps import StepHead
from twogear.system1.tensors import Arrays, prefixed, unprefixed


@dataclass(frozen=True)
class Heads:
    spans: SlotTagger
    sources: dict[str, dict[str, str]]
    """For each tool, the result field that a parameter is taken from."""
    steps: StepHead | None
    precedents: Precedents
    familiarity: Familiarity | None = None
    unfilled: Sequence[str] = ()
    """Required parameters, as `tool.name`, that have no binding and that no example gave a value."""

    @classmethod
    def fit(cls, encoder: Encoder, tools: Sequence[Tool], examples: Sequence[Example]) -> Self:
        """Takes all the examples, first steps and follow-ups."""
        sources = _sources(examples)
        # A value that came from a result says nothing about where a request gives it.
        worded = [e for e in examples if e.tool not in sources or not _fields_of(e)]
        heads = cls(
            SlotTagger.fit(tools, worded),
            sources,
            StepHead.fit(encoder, examples),
            Precedents.fit(encoder, tools, examples),
        )
        return heads._with_familiarity(encoder, tools, examples)

    def fill(self, tool: Tool, compiled: Compiled, context: Mapping[str, Any]) -> tuple[Arguments, float]:
        """The arguments, and the probability that the tagger's part in them is right."""
        # Results from before a change of intent are about something else, unless the request points at them.
        before = compiled.before if compiled.before and points_back(compiled.request) else ()
        text = compiled.words
        spans, sureness = self.spans.find(tool.name, text)
        learned = Learned(spans, self.sources.get(tool.name, {}))
        events = [*before, *compiled.since]
        arguments = bind(tool, text, context, events=events, earlier=compiled.earlier, learned=learned)
        # "To 12 Elm Street, Leeds Thanks": nothing says whether the last word is part of the value.
        if arguments.spans and max(end for _, end in arguments.spans) > message_in(text).end > 0:
            arguments.issues.append(Issue(field="arguments", code="ambiguous_argument"))
        return arguments, sureness

    def _with_familiarity(self, encoder: Encoder, tools: Sequence[Tool], rows: Sequence[Example]) -> Self:
        by_name = {tool.name: tool for tool in tools}
        reads, writes = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        lacking: dict[str, set[str]] = {}
        for row in rows:
            # Rows from the planner can be thousands. For a read they earn a certificate instead.
            if (tool := by_name.get(row.tool or "")) is None or (
                row.by_planner and tool.rules.effect == "read"
            ):
                continue
            if len((compiled := compile_example(row)).words) > MAX_CHARACTERS:
                continue
            arguments, _ = self.fill(tool, compiled, row.state.context if row.state else {})
            # "Refund the shipping", labelled with an amount, must not make its words familiar for a full refund.
            missing = {issue.field for issue in arguments.issues if issue.code == "missing_argument"}
            if not compiled.is_follow_up:
                lacking[tool.name] = lacking.get(tool.name, missing - tool.rules.args.keys()) & missing
            labelled = {name: value for name, value in (row.args or {}).items() if name not in missing}
            filled = {n: v for n, v in arguments.values.items() if n in labelled or n not in tool.rules.args}
            if row.args is None or same_arguments(tool, filled, labelled):
                write = tool.rules.effect != "read"
                texts = (writes if write else reads)[tool.name]
                texts.append(without_values(compiled.words, arguments.spans, write=write))
        unfilled = sorted(f"{tool}.{name}" for tool, names in lacking.items() for name in names)
        return replace(self, familiarity=Familiarity.fit(encoder, reads, writes), unfilled=unfilled)

    def to_parts(self) -> tuple[dict[str, Any], Arrays]:
        facts: dict[str, Any] = {"sources": self.sources, "unfilled": self.unfilled}
        arrays: Arrays = {}
        for name in ("spans", "steps", "precedents", "familiarity"):
            if head := getattr(self, name):
                facts[name], own = head.to_parts()
                arrays |= prefixed(name, own)
        return facts, arrays

    @classmethod
    def from_parts(cls, facts: dict[str, Any], arrays: Arrays) -> Self:
        def parts(name: str) -> tuple[dict[str, Any], Arrays]:
            return facts[name], unprefixed(name, arrays)

        return cls(
            SlotTagger.from_parts(*parts("spans")),
            facts["sources"],
            StepHead.from_parts(*parts("steps")) if "steps" in facts else None,
            Precedents.from_parts(*parts("precedents")),
            Familiarity.from_parts(*parts("familiarity")) if "familiarity" in facts else None,
            facts.get("unfilled", ()),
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
