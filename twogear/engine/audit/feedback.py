"""Feedback: what the rest of a job's audit says of each System 1 decision. It reads no content."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from twogear.engine.job.records import Source

Signal = Literal[
    "tool_failure", "schema_violation", "correction", "policy_block", "latency_overshoot", "override"
]
KINDS_READ = ("decision", "verdict", "result", "answered")

_PLAUSIBLE = 0.2
_SCHEMA_REASONS = ("invalid_arguments", "invalid_argument", "unknown_tool")


@dataclass
class Observation:
    """One choice of the next tool, and what came of it until System 1 was asked again."""

    seq: int
    data: dict[str, Any]
    after: tuple[str, ...]
    """The tools that had answered by then."""
    first: bool
    taken: bool
    """Whether System 1's call went ahead, or would have but for a block or a person."""
    instead: tuple[Source, str | None] | None = None
    """Who decided in System 1's place, and their tool. No tool: they answered."""
    signals: set[Signal] = field(default_factory=set)

    @property
    def model_version(self) -> str | None:
        return self.data.get("model_version")

    @property
    def route(self) -> str | None:
        """The tool that System 1 was sure of, in shadow too."""
        return self.data.get("tool")

    @property
    def confidence(self) -> float:
        return float(self.data["confidence"])

    @property
    def escalated(self) -> bool:
        """Shadowing alone does not count: it says nothing of the traffic."""
        return not (self.taken or (self.route and self.data.get("shadow")))

    @property
    def overruled(self) -> bool:
        return self.taken and bool(self.signals & {"override", "correction"})

    @property
    def suggestion(self) -> tuple[Source, str | None]:
        """What a reviewer is asked to confirm, and whose it is."""
        likely = (
            each["tool"] for each in self.data.get("candidates", ()) if each["probability"] >= _PLAUSIBLE
        )
        return self.instead or ("system1", self.route or next(likely, None))

    @property
    def disputed(self) -> bool:
        other = self.data.get("beside", {}).get("tool")
        if self.route is None:
            return bool(other and self.instead and self.instead[1] != other)
        return (
            bool(self.taken and self.signals - {"latency_overshoot"})
            or self.suggestion[1] != self.route
            or other not in (None, self.route)
        )


def chooses_a_tool(kind: str, data: dict[str, Any]) -> bool:
    """Not a playbook's pick, and not a mere screening of text for the planner."""
    by_system1 = kind == "decision" and data["source"] == "system1"
    return by_system1 and data["output"] in ("calls", "escalate") and not data.get("screening")


def observe(records: Iterable[tuple[int, str, dict[str, Any]]]) -> list[Observation]:
    """Takes the position, kind and data of one job's records, in order."""
    found: list[Observation] = []
    answered: tuple[str, ...] = ()
    for seq, kind, data in records:
        if chooses_a_tool(kind, data):
            found.append(Observation(seq, data, answered, not found, data["output"] == "calls"))
        if kind == "result" and data["outcome"] in ("ok", "failed"):
            answered += (data["tool"],)
        if found:
            found[-1].signals.update(_signals(kind, data))
            _follow(found[-1], kind, data)
    return found


def _follow(seen: Observation, kind: str, data: dict[str, Any]) -> None:
    if kind == "verdict" and data["source"] == "system1" and data["outcome"] == "escalate":
        seen.taken = False
    elif seen.taken or seen.instead or data.get("source") not in ("system2", "human"):
        return
    elif kind == "verdict" and data["tool"]:
        seen.instead = (data["source"], data["tool"])
    elif kind == "decision" and data["output"] == "answer":
        seen.instead = (data["source"], None)


def _signals(kind: str, data: dict[str, Any]) -> Iterable[Signal]:
    match kind:
        case "decision" if data["output"] == "malformed":
            yield "schema_violation"
        case "decision" if data["source"] == "system1" and data["escalation_reason"] == "latency_budget":
            yield "latency_overshoot"
        case "decision" if data["source"] == "system1" and data["escalation_reason"] in _SCHEMA_REASONS:
            yield "schema_violation"
        case "verdict":
            if data["reason"] in _SCHEMA_REASONS or data.get("repaired"):
                yield "schema_violation"
            if data["outcome"] == "block" and data["reason"] not in _SCHEMA_REASONS:
                yield "policy_block"
        case "result":
            if data["outcome"] in ("failed", "unknown"):
                yield "tool_failure"
            if data.get("cause") == "timeout":
                yield "latency_overshoot"
        case "answered" if data["kind"] == "approval":
            if data["action"] == "reject":
                yield "override"
            elif data["edited"]:
                yield "correction"
