"""What a job that went well did, in the form that a playbook can be drafted from."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from twogear.engine.audit.replay import PastRecord
from twogear.engine.job.encoding import Record, Unreadable
from twogear.engine.job.records import Answered, CallResult, Decided, Ended, Expired, Judged, Started

_FEWEST_CALLS, _MOST_CALLS = 2, 20
_TRACES_OF_A_SHAPE = 200
_MOST_LEAVES = 1000
_LONGEST_TEXT = 2000
_PLAIN_KEY = re.compile(r"[\w-]+")

Path = tuple[str | int, ...]
Shape = tuple[tuple[str, tuple[str, ...]], ...]


@dataclass
class TracedCall:
    tool: str
    args: dict[str, Any]
    writes: bool
    fields: dict[Path, Any]
    """The result's parts, by where they lie."""


@dataclass
class Trace:
    job: str
    goal: str
    context: dict[Path, Any]
    calls: list[TracedCall] = field(default_factory=list)
    answer: str = ""
    llm_calls: int = 0
    cost_usd: float = 0.0

    @property
    def shape(self) -> Shape:
        return tuple((call.tool, tuple(sorted(call.args))) for call in self.calls)


def _parts(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for key, part in value.items():
            if _PLAIN_KEY.fullmatch(key):
                yield from _parts(part, (*path, key))
    elif isinstance(value, list):
        if len(repr(value)) <= _LONGEST_TEXT:
            yield path, value
        for index, part in enumerate(value):
            yield from _parts(part, (*path, index))
    elif not isinstance(value, str) or len(value) <= _LONGEST_TEXT:
        yield path, value


def _fields(value: Any) -> dict[Path, Any]:
    return dict(islice(_parts(value, ()), _MOST_LEAVES))


def _went_wrong(record: Record) -> bool:
    """Or went in a way that a fixed sequence of calls cannot repeat."""
    match record:
        case Judged():
            return record.outcome == "block" or record.playbook
        case CallResult():
            return record.outcome == "failed" or bool(record.settled_by)
        case Answered():
            return (
                record.action == "reject" or bool(record.edited) or record.kind in ("question", "quarantine")
            )
    return isinstance(record, Expired)


class Traces:
    """Sorts jobs by their shape: the same tools in the same order, given the same parameters."""

    def __init__(self) -> None:
        self.by_shape: defaultdict[Shape, list[Trace]] = defaultdict(list)
        self._trace: Trace | None = None
        self._args: dict[str, Any] = {}

    def feed(self, past: PastRecord) -> None:
        try:
            record = past.record()
        except Unreadable:
            self._trace = None
            return
        if isinstance(record, Started):
            usable = 0 < len(record.goal) <= _LONGEST_TEXT
            self._trace = Trace(past.job, record.goal, _fields(record.context)) if usable else None
        trace = self._trace
        if trace is None or past.content is None or _went_wrong(record) or len(trace.calls) > _MOST_CALLS:
            self._trace = None
        elif isinstance(record, Judged):
            self._args = record.args
        elif isinstance(record, CallResult) and record.outcome == "ok":
            trace.calls.append(
                TracedCall(record.tool, self._args, record.effect != "read", _fields(record.result))
            )
        elif isinstance(record, Decided) and record.source == "system2":
            trace.llm_calls, trace.cost_usd = trace.llm_calls + 1, trace.cost_usd + record.cost_usd
        elif isinstance(record, Ended) and record.status == "completed" and len(trace.calls) >= _FEWEST_CALLS:
            trace.answer = (record.output or "")[:_LONGEST_TEXT]
            alike = self.by_shape[trace.shape]
            alike.append(trace)
            del alike[:-_TRACES_OF_A_SHAPE]
