"""Feedback: what the rest of a job's audit says of each System 1 decision. It reads no content."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from twogear.engine.job.encoding import Record
from twogear.engine.job.records import Answered, CallResult, Decided, Judged, Source

Signal = Literal[
    "tool_failure", "schema_violation", "correction", "policy_block", "latency_overshoot", "override"
]
KINDS_READ = tuple(kind.KIND for kind in (Decided, Judged, CallResult, Answered))

_PLAUSIBLE = 0.2
_SCHEMA_REASONS = ("invalid_arguments", "invalid_argument", "unknown_tool")


@dataclass
class Observation:
    """One choice of the next tool, and what came of it until System 1 was asked again."""

    seq: int
    record: Decided
    after: tuple[str, ...]
    """The tools that had answered by then."""
    first: bool
    taken: bool
    """Whether System 1's call went ahead, or would have but for a block or a person."""
    instead: tuple[Source, str | None] | None = None
    """Who decided in System 1's place, and their tool. No tool: they answered."""
    signals: set[Signal] = field(default_factory=set)

    @property
    def route(self) -> str | None:
        """The tool that System 1 was sure of, in shadow too."""
        return self.record.tool

    @property
    def escalated(self) -> bool:
        """Shadowing or a check alone does not count: it says nothing of the traffic."""
        return not (self.taken or (self.route and (self.record.shadow or self.record.sampled)))

    @property
    def overruled(self) -> bool:
        return self.taken and bool(self.signals & {"override", "correction"})

    @property
    def suggestion(self) -> tuple[Source, str | None]:
        """What a reviewer is asked to confirm, and whose it is."""
        likely = (each.tool for each in self.record.candidates or () if each.probability >= _PLAUSIBLE)
        return self.instead or ("system1", self.route or next(likely, None))

    @property
    def disputed(self) -> bool:
        has_signal = self.taken and self.signals - {"latency_overshoot"}
        return self.route is not None and (bool(has_signal) or self.suggestion[1] != self.route)


def chooses_a_tool(record: Decided) -> bool:
    """Not a playbook's pick, and not a mere screening of text for the planner."""
    return record.source == "system1" and record.output in ("calls", "escalate") and not record.screening


def observe(records: Iterable[tuple[int, Record]]) -> list[Observation]:
    """Takes one job's records with their positions, in order."""
    found: list[Observation] = []
    answered: tuple[str, ...] = ()
    for seq, record in records:
        if isinstance(record, Decided) and chooses_a_tool(record):
            found.append(Observation(seq, record, answered, not found, record.output == "calls"))
        if isinstance(record, CallResult) and record.outcome in ("ok", "failed"):
            answered += (record.tool,)
        if found:
            found[-1].signals.update(_signals(record))
            _follow(found[-1], record)
    return found


def _follow(seen: Observation, record: Record) -> None:
    match record:
        case Judged(source="system1", outcome="escalate"):
            seen.taken = False
        case _ if seen.taken or seen.instead:
            pass
        case Judged(source="system2" | "human", tool=str()):
            seen.instead = (record.source, record.tool)
        case Decided(source="system2" | "human", output="answer"):
            seen.instead = (record.source, None)


def _signals(record: Record) -> Iterable[Signal]:
    match record:
        case Decided(output="malformed"):
            yield "schema_violation"
        case Decided(source="system1", escalation_reason="latency_budget"):
            yield "latency_overshoot"
        case Decided(source="system1") if record.escalation_reason in _SCHEMA_REASONS:
            yield "schema_violation"
        case Judged():
            if record.reason in _SCHEMA_REASONS or record.repaired:
                yield "schema_violation"
            if record.outcome == "block" and record.reason not in _SCHEMA_REASONS:
                yield "policy_block"
        case CallResult():
            if record.outcome in ("failed", "unknown"):
                yield "tool_failure"
            if record.cause == "timeout":
                yield "latency_overshoot"
        case Answered(kind="approval", action="reject"):
            yield "override"
        case Answered(kind="approval", edited=True):
            yield "correction"
