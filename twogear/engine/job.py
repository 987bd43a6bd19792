"""A job that is being added to."""

from dataclasses import dataclass, field
from typing import Any

from twogear.engine.records import Kind, Record
from twogear.engine.state import JobState
from twogear.engine.transitions import apply


@dataclass
class Job:
    """A state and its new records. The store commits all of them or none."""

    state: JobState
    now: float
    new_records: list[Record] = field(default_factory=list)
    found_held: bool = False
    """Whether a hold was looked into and still stands. That needs no new record."""

    def add(self, kind: Kind, data: dict[str, Any], content: dict[str, Any] | None = None) -> None:
        record = Record(kind, data, content or {})
        apply(self.state, record, self.now)
        self.new_records.append(record)
