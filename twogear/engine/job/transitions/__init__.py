"""How each record changes a job's state, and in which phases it may come.

The state is never stored: it is `apply` folded over the job's audit chain. So what is not on record
did not happen, an activity that is run twice finds its own earlier answer, and any past state can be
rebuilt from Postgres alone. A transition reads only the record and the state, never today's agent file.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from twogear.engine.job import records as r
from twogear.engine.job.budget import nano_usd
from twogear.engine.job.encoding import Record
from twogear.engine.job.state import Backoff, Hold, JobState, NextCheck, Phase
from twogear.engine.job.transitions import calls, life, playbooks, turns

_THINKING: list[Phase] = ["deciding", "needs_value"]
_ASKING: list[Phase] = ["deciding", "proposed", "asking", "claimed", "undecidable"]
_CHECKING: list[Phase] = ["unknown", "undecidable"]
_CALLING: list[Phase] = ["proposed", "asking", "allowed", "claimed", *_CHECKING]
_OPEN: list[Phase] = [*_THINKING, *_CALLING, "playing", "undoing"]

TRANSITIONS: dict[type[Record], tuple[Callable[[JobState, Any], None], Collection[Phase]]] = {
    r.Started: (life.started, ["new"]),
    r.Pinned: (life.pinned, _OPEN),
    r.Held: (life.held, _OPEN),
    r.Restored: (life.restored, _OPEN),
    r.EventReceived: (life.event_received, _OPEN),
    r.Steered: (life.steered, _OPEN),
    r.CancelRequested: (life.cancel_requested, _OPEN),
    r.UndoBegun: (life.undo_begun, _OPEN),
    r.Remembered: (life.no_change, _OPEN),
    r.Ended: (life.ended, _OPEN),
    r.Retried: (life.retried, ["ended"]),
    r.Decided: (turns.decided, [*_THINKING, "playing", "proposed", "asking", "undoing"]),
    r.LlmReserved: (turns.llm_reserved, _THINKING),
    r.LlmFailed: (turns.llm_failed, _THINKING),
    r.Asked: (turns.asked, _ASKING),
    r.Answered: (turns.answered, _ASKING),
    r.Expired: (turns.expired, ["asking"]),
    r.Judged: (calls.judged, ["proposed"]),
    r.Rejudged: (calls.rejudged, ["allowed"]),
    r.Claimed: (calls.claimed, ["allowed"]),
    r.Progressed: (life.no_change, ["claimed"]),
    r.Delegated: (calls.delegated, ["claimed"]),
    r.CallResult: (calls.result, [*_CALLING, "ended"]),
    r.LateResult: (calls.late_result, [*_OPEN, "ended"]),
    r.Checking: (calls.checking, _CHECKING),
    r.Checked: (calls.checked, _CHECKING),
    r.WaitBegun: (playbooks.wait_begun, ["playing", "allowed"]),
    r.WaitEnded: (playbooks.wait_ended, ["playing", "allowed"]),
    r.LoopBegun: (playbooks.loop_begun, ["playing"]),
    r.StepSkipped: (playbooks.step_skipped, ["playing"]),
    r.ValueNeeded: (playbooks.value_needed, ["playing"]),
    r.ChildrenBegun: (playbooks.children_begun, ["playing"]),
    r.ChildStarted: (playbooks.child_started, ["playing"]),
    r.ChildEnded: (playbooks.child_ended, ["playing"]),
    r.ChildrenEnded: (playbooks.children_ended, ["playing"]),
    r.PlaybookEnded: (playbooks.playbook_ended, ["playing", "proposed"]),
}
"""Each kind's transition, and the phases in which it is legal."""

# These come from outside while a job waits or works. They end no wait, and make no answer stale.
_INCIDENTAL = (r.Pinned, r.Restored, r.EventReceived, r.Steered, r.Progressed, r.LateResult, r.ChildEnded)

# Of a gap between two records, this much counts beyond the work that the later one reports.
# The rest was an outage, which should not spend a job's time.
_OVERHEAD_SECONDS = 5.0


class IllegalRecord(Exception):
    """The record cannot come in the job's phase. The state is as it was."""


@dataclass
class JobChange:
    """A state and its new records. The store commits all of them or none."""

    state: JobState
    now: float
    new_records: list[Record] = field(default_factory=list)
    pause: float | None = None
    """Set if work is due but cannot begin: the seconds until the next look. That needs no record."""

    def add(self, record: Record) -> None:
        apply(self.state, record, self.now)
        self.new_records.append(record)


def apply(state: JobState, record: Record, at: float) -> None:
    transition, phases = TRANSITIONS[type(record)]
    if state.phase not in phases or (state.ended and isinstance(record, r.CallResult) and not state.calls):
        raise IllegalRecord(f"a record of the kind {record.KIND} cannot come in the phase {state.phase}")
    state.records += 1
    if state.notes:
        state.notes.feed(record)
    if isinstance(record, _INCIDENTAL):
        transition(state, record)
        return
    _charge(state, record, at)
    state.ticket, state.last_at = state.records, at
    if not isinstance(record, r.Held):
        # A job that waits for its planner stays held while each new request is tried.
        tries_planner = (
            isinstance(record, r.LlmReserved | r.LlmFailed) and state.held == "planner_unavailable"
        )
        state.stop_waiting(*([Backoff] if tries_planner else [Backoff, Hold]))
    if isinstance(record, r.Metered) and record.retry_in:
        state.wait_for((NextCheck if isinstance(record, r.Checked) else Backoff)(at + record.retry_in))
    transition(state, record)
    has_waited = isinstance(record, r.Started | r.Answered | r.Expired | r.WaitEnded | r.Retried)
    has_waited |= isinstance(record, r.LlmFailed) and record.cause == "unavailable"
    state.idle = has_waited or state.status == "waiting" or state.wait(NextCheck) is not None


def _charge(state: JobState, record: Record, at: float) -> None:
    usage, work = state.usage, record if isinstance(record, r.Metered) else r.Metered()
    if not (state.idle or (isinstance(record, r.LlmFailed) and record.cause == "unavailable")):
        paused = backoff.until - state.last_at if (backoff := state.wait(Backoff)) else 0.0
        worked = work.latency_ms / 1000 + max(0.0, paused) + _OVERHEAD_SECONDS
        usage.seconds += max(0.0, min(at - state.last_at, worked))
    usage.tokens += work.tokens
    usage.output_tokens += work.output_tokens
    usage.unpriced_tokens += work.unpriced_tokens
    usage.nano_usd += nano_usd(work.cost_usd)
