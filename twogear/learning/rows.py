"""Labels as rows of an examples file: making them from a job, training on them, and scoring a model by them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from twogear.engine.audit.chain import Link
from twogear.engine.audit.feedback import chooses_a_tool
from twogear.engine.canonical import dumps
from twogear.engine.job import decisions
from twogear.engine.job.encoding import Record
from twogear.engine.job.records import Answered, CallResult, Decided, Judged, PlaybookEnded
from twogear.engine.job.state import JobState
from twogear.engine.job.transitions import apply
from twogear.engine.rollout import Draw
from twogear.engine.spec.agent import Floors
from twogear.engine.spec.catalog import Definition, Tool
from twogear.schemas.system1 import AgentState, Prediction
from twogear.store.learning.labels import Labelling, StoredLabel
from twogear.system1.compiler import MAX_CHARACTERS, state_of
from twogear.system1.data.examples import Example, example_from
from twogear.system1.data.masking import encoder_text
from twogear.system1.data.rows import BadRow
from twogear.system1.heads.classifier import Opinion
from twogear.system1.router import Query, Router
from twogear.system1.train import is_right

_LARGEST_ROW = 32 * 2**10


def wording_of(text: str) -> str:
    """The same for requests that differ only in their values, letter case or punctuation."""
    return " ".join(re.findall(r"\w+", encoder_text(text[:MAX_CHARACTERS]).casefold()))


def row_for(state: AgentState, tool: str | None, args: dict[str, Any] | None) -> dict[str, Any]:
    """It leaves out the text of results, which no head reads."""
    events = [
        event.model_copy(update={"text": None}) if event.type == "tool_result" else event
        for event in state.recent_events
    ]
    kept = AgentState(objective=state.objective, recent_events=events, context=state.context)
    return Example(state.objective, tool, args, kept if events or state.context else None).row()


def example_of(row: Mapping[str, Any]) -> Example:
    """Whether or not the agent still has its tool."""
    state = AgentState.model_validate(row["state"]) if "state" in row else None
    return Example(row["text"], row["tool"], row.get("args"), state)


def tools_before(row: Mapping[str, Any]) -> list[str]:
    return [
        event.name or "" for event in state_of(example_of(row)).recent_events if event.type == "tool_result"
    ]


@dataclass
class _Lesson:
    """A decision that System 1 passed on, and what the planner made of it."""

    seq: int
    state: AgentState
    draw: Draw | None
    first: bool
    passed_on: bool
    chosen: bool = False
    offered: str = ""
    """The version of the definition that the planner chose from."""
    tool: str | None = None
    args: dict[str, Any] | None = None
    succeeded: bool | None = None
    """None until the planner's call is settled. An edit or a refusal counts as failure."""
    went_on: bool = False

    def follow(self, record: Record, state: JobState) -> None:
        """`state` is the job's before the record."""
        match record:
            case Judged(source="system1", outcome="escalate") if not self.chosen:
                self.passed_on = True
            case Decided(source="system2", output="calls" | "answer", purpose=None) if (
                self.passed_on and not self.chosen
            ):
                # If the planner has heard more than System 1 had, it answered another question.
                self.passed_on = self.chosen = state.events == self.state.recent_events
                self.offered = state.agent_version
                if record.calls:
                    self.tool, self.args = record.calls[0].tool, record.calls[0].args
                    self.went_on = len(record.calls) > 1
            case Decided(output="calls", purpose=None) if self.chosen:
                self.went_on = True
            case _ if self.chosen and self.succeeded is None:
                self._follow_call(record, in_playbook=state.frame is not None)

    def _follow_call(self, record: Record, *, in_playbook: bool) -> None:
        match record:
            case PlaybookEnded():
                self.succeeded = record.outcome == "done"
            case _ if in_playbook:
                pass
            case Judged(outcome="block") | Answered(edited=True) | Answered(action="reject"):
                self.succeeded = False
            case Judged(source="system2") if record.tool == self.tool:
                self.args = record.args  # As the gate repaired them.
            case CallResult(outcome="ok" | "failed") if record.tool == self.tool:  # Not its preview's.
                self.succeeded = record.outcome == "ok"

    def label(self, definition: Definition, *, completed: bool) -> Labelling:
        tool = definition.tools.get(self.tool or "")
        ends_the_job = tool and (tool.rules.reply is not None or tool.name in definition.playbooks)
        # System 1's call would have ended the job there, and the planner saw more to do.
        fits = tool and not (ends_the_job and self.succeeded and self.went_on)
        row = row_for(self.state, self.tool, self.args) if fits else row_for(self.state, None, None)
        teaches = completed and (bool(self.succeeded) if tool else self.succeeded is not False)
        teaches = teaches and len(dumps(row)) <= _LARGEST_ROW
        return Labelling(self.seq, row, self.draw, self.first, self.offered, teaches)


def planners_labels(
    links: Sequence[Link], pinned: Mapping[str, Definition], *, completed: bool
) -> list[Labelling]:
    """Takes an ended job's records, and the definitions that they name.

    A drawn decision gives a label however the job went, or the sample would lean.
    """
    if not links or any(link.content is None and link.content_digest for link in links):
        return []
    state = JobState(links[0].tenant, links[0].chain)
    lessons: list[_Lesson] = []
    for link in links:
        record = link.record()
        for lesson in lessons:
            if lesson is lessons[-1] or lesson.chosen:
                lesson.follow(record, state)
        if isinstance(record, Decided) and chooses_a_tool(record):
            given = decisions.agent_state(state)
            lessons.append(_Lesson(link.seq, given, record.sampled, not lessons, record.to == "system2"))
        apply(state, record, link.at.timestamp())
    labels = (
        lesson.label(pinned[lesson.offered], completed=completed) for lesson in lessons if lesson.chosen
    )
    return [label for label in labels if label.teaches or label.draw]


def newest_of_each(labels: Iterable[StoredLabel]) -> list[StoredLabel]:
    """One label for each request at each point of a job: a person's if there is any, and else the newest."""
    kept: dict[tuple[str, str], StoredLabel] = {}
    for label in sorted(labels, key=lambda label: (not label.by_planner, label.labelled_at)):
        state = state_of(example_of(label.row))
        point = [(event.name, event.status, event.text, event.trusted) for event in state.recent_events]
        kept[state.objective, repr(point)] = label
    return list(kept.values())


def examples_of(labels: Iterable[StoredLabel], tools: Mapping[str, Tool]) -> list[Example]:
    """Those for a tool that has gone are left out."""
    examples = []
    for label in newest_of_each(labels):
        with suppress(BadRow):
            examples.append(replace(example_from(label.row, tools), by_planner=label.by_planner))
    return examples


def is_outdated(label: StoredLabel, offered: Mapping[str, Definition], tools: Mapping[str, Tool]) -> bool:
    """The planner found no tool for it, but the agent has been given another since."""
    return bool(
        label.row["tool"] is None and label.offered and tools.keys() - offered[label.offered].tools.keys()
    )


def agrees(
    label: Example, tools: Mapping[str, Tool], tool: str, args: dict[str, Any], inferred: bool
) -> bool | None:
    return is_right(tool, args, inferred, label, tools[tool]) if tool in tools else False


def score(
    router: Router, labels: Sequence[Example], floors: Floors, opinions: Sequence[Opinion | None] = ()
) -> list[tuple[Prediction | None, bool | None]]:
    """For each label, the call that a certificate would let through, and whether that is right.

    Here `familiar` means that the call goes ahead without this model's certificate. `opinions` are what
    a remote model was recorded to say.
    """
    queries = [
        Query(state_of(label), opinion=opinion, certificate=opinion.certificate if opinion else None)
        for label, opinion in zip(labels, opinions or [None] * len(labels), strict=True)
    ]
    results: list[tuple[Prediction | None, bool | None]] = []
    for label, decision in zip(labels, router.decide_many(queries), strict=True):
        call = decision.prediction
        risk = decision.risk or (router.tools[call.tool].rules.risk if call else "low")
        if call is None or call.confidence < floors.for_risk(risk, certified=True):
            results.append((None, None))
            continue
        floor = floors.for_risk(risk, certified=decision.assurance == "certified")
        call = replace(call, familiar=decision.assurance is not None and call.confidence >= floor)
        results.append((call, agrees(label, router.tools, call.tool, call.args, call.inferred)))
    return results
