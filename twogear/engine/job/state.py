"""A job's state. Only `transitions.apply` changes it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from twogear.engine.canonical import digest
from twogear.engine.job.budget import Usage
from twogear.engine.job.records import (
    Cause,
    Charge,
    Decided,
    ItemKind,
    Judged,
    Limits,
    Origins,
    Ranked,
    Recipient,
    Source,
    Status,
    ValueNeeded,
)
from twogear.engine.job.transcript import Exchange, Task, Turn
from twogear.engine.policy.origins import Provenance
from twogear.engine.spec.agent import Budget, Effect
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Event

# Bounded, so that a job's five-thousandth step costs what its two-hundredth did.
REMEMBERED_TURNS = 200
REMEMBERED_EVENTS = 12

CallPhase = Literal["proposed", "asking", "allowed", "claimed", "unknown", "undecidable", "playing"]
"""`asking`: it needs approval. `unknown`: it may have taken effect, and its check may tell. `undecidable`:
a person must tell. `playing`: it is a call to a playbook, whose own calls go ahead of it in the queue."""

Phase = Literal["new", "deciding", "needs_value", "ended"] | CallPhase
"""A job's phase is that of its next call, if it has one."""


def fingerprint_of(tool: str, args: dict[str, Any]) -> str:
    """The same for the same call, in any job."""
    return digest([tool, args])


@dataclass
class Delegation:
    """A call that a remote harness has. It stays `claimed` for as long as that takes."""

    accepted_at: float = 0.0
    turn: int = 0
    """How many remote responses have ended. Each one has an idempotency key of its own."""
    response: str | None = None
    """The one that is running, or that asked `request`."""
    session: str | None = None
    reported: int = 0
    """How many of its output items are on record."""
    request: str | None = None
    prompt: str = ""
    answer: str | None = None


@dataclass
class Call:
    exchange: Exchange
    source: Source
    """Whose arguments these are: after an edit, the editor's."""
    route: Decided | None = None
    """System 1's decision, if the call is its proposal."""
    origin: Origins = field(default_factory=dict)
    authors: tuple[str, ...] = ()
    """The people who wrote or edited it. Under four-eyes they cannot approve it."""
    phase: CallPhase = "proposed"
    id: int = 0
    """Given when the gate takes it up. Records name it `step`."""
    verdict: Judged | None = None
    sent_for_approval: bool = False
    approved_digest: str | None = None
    approved_by: str | None = None
    changed_by: str | None = None
    """Who altered the arguments, in words for the proposer."""
    effect: Effect = "once"
    role: str | None = None
    """Who may resolve an unknown outcome."""
    four_eyes: bool = False
    has_duplicate: bool = False
    """Whether a job that has ended sent this same call, and never learned its outcome."""
    attempts: int = 0
    claimed_at: float = 0.0
    doubt: Cause | None = None
    """Why an attempt may have taken effect unseen."""
    doubted_at: float = 0.0
    error: str = ""
    checks: int = 0
    delegation: Delegation | None = None

    @property
    def is_open_elsewhere(self) -> bool:
        """Whether a remote harness has the task, under an id that is on record."""
        return self.phase == "claimed" and bool(self.delegation and self.delegation.response)

    @property
    def is_write_in_flight(self) -> bool:
        return self.phase == "claimed" and self.effect != "read"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.exchange.tool, self.exchange.args)


@dataclass
class Frame:
    """A playbook under way."""

    name: str
    inputs: dict[str, Any]
    origin: Origins
    spare_id: int
    """Choosing a playbook and making its first call are one step. 0 once that call has taken the id."""
    position: int = 0
    items: list[Any] | None = None
    """Set while the step at `position` loops."""
    iteration: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    """By position. A loop's is a list."""
    unexamined: tuple[int, Any] | None = None
    """The newest result, until its step's `expect` has been judged."""
    need: ValueNeeded | None = None
    supplied: dict[str, Any] = field(default_factory=dict)
    guessed: bool = False
    """Whether an uncertified choice has shaped the run since a person last approved one of its calls."""
    trouble: tuple[str, str] | None = None
    log: list[str] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Item:
    """A wait for a person."""

    id: str
    kind: ItemKind
    role: str | None
    not_by: tuple[str, ...]
    until: float | None


@dataclass(frozen=True)
class Hold:
    """A wait for something outside the job to be put right."""

    reason: str
    until: None = None


@dataclass(frozen=True)
class Backoff:
    """A pause before the next attempt."""

    until: float


Wait = Item | Hold | Backoff
W = TypeVar("W", bound=Wait)


@dataclass(frozen=True)
class Escalation:
    reason: str
    to: Recipient = "system2"
    detail: str | None = None


@dataclass(frozen=True)
class Ending:
    status: Status
    stop_reason: str | None = None
    output: str | None = None
    completed_by: Source | None = None
    error: str | None = None
    verified: bool = False
    """Whether a playbook's postcondition held."""


@dataclass
class JobState:
    tenant: str
    uid: str
    records: int = 0
    ticket: int = 0
    """Changes whenever the work that is due does. An answer to a request with an older ticket is stale."""
    last_at: float = 0.0
    idle: bool = True
    """Whether the time since the last record was spent waiting."""

    id: str = ""
    agent: str = ""
    started_by: str = ""
    goal: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    task: Task = field(default_factory=Task)
    limits: Limits = field(default_factory=Limits)
    salt: str = ""

    agent_version: str = ""
    catalog_version: str = ""
    budget: Budget = field(default_factory=Budget)
    has_planner: bool = False
    longest_call: float = 0.0
    usage: Usage = field(default_factory=Usage)

    turns: deque[Turn] = field(default_factory=lambda: deque(maxlen=REMEMBERED_TURNS))
    turn_count: int = 0
    rounds: int = 0
    """The turns that called a tool."""
    events: list[Event] = field(default_factory=list)
    unscreened: int = 0
    """How many of the last events System 1 has not yet screened for instructions."""
    provenance: Provenance = field(default_factory=lambda: Provenance(REMEMBERED_TURNS))

    calls: deque[Call] = field(default_factory=deque)
    """The current turn's unsettled calls. They run one at a time, in order."""
    last_call_id: int = 0
    frame: Frame | None = None
    escalation: Escalation | None = None
    candidates: list[Ranked] = field(default_factory=list)
    """System 1's latest, for whoever takes over."""
    blind: bool = False
    """Whether the planner's next choice is evidence about System 1, and so must not see `candidates`."""
    waits: list[Wait] = field(default_factory=list)
    """At most one of each type."""
    reservation: Charge | None = None
    """What is set aside for the LLM request in flight."""

    llm_failures: int = 0
    llm_lost: int = 0
    """How many of those failures may have been billed."""
    malformed_replies: int = 0
    refused_turns: int = 0
    turn_had_result: bool = False
    last_refusal: Escalation | None = None
    rejected: set[str] = field(default_factory=set)
    asked_after_rejection: int = 0
    last_run: str = ""
    repeats: int = 0
    last_write: str = ""
    writes: set[str] = field(default_factory=set)
    handed_over_writes: set[str] = field(default_factory=set)

    ending: Ending | None = None
    ended: bool = False

    def wait(self, kind: type[W]) -> W | None:
        return next((each for each in self.waits if isinstance(each, kind)), None)

    @property
    def item(self) -> Item | None:
        return self.wait(Item)

    @property
    def held(self) -> str | None:
        """Why the job waits with nothing in the inbox."""
        return hold.reason if (hold := self.wait(Hold)) else None

    @property
    def status(self) -> Status:
        if self.ended and self.ending:
            return self.ending.status
        return "waiting" if self.item or self.held else "running"

    @property
    def phase(self) -> Phase:
        if self.ended or not self.records:
            return "ended" if self.ended else "new"
        return "needs_value" if self.need else self.calls[0].phase if self.calls else "deciding"

    @property
    def call(self) -> Call | None:
        return self.calls[0] if self.calls else None

    @property
    def need(self) -> ValueNeeded | None:
        return self.frame.need if self.frame else None

    @property
    def awaits_screening(self) -> bool:
        """Whether the planner is next, and would read text that System 1 has not seen."""
        return bool(
            self.unscreened and self.has_planner and self.escalation and self.escalation.to == "system2"
        )

    def id_of(self, call: Call) -> int:
        return call.id or self.last_call_id + 1

    def next_id(self, prefix: str) -> str:
        """An id for the next record's subject, the same whenever that record is written."""
        return f"{prefix}_{digest([self.uid, self.records])[:16]}"

    def salted(self, value: Any) -> str:
        return digest([self.salt, value])

    def call_digest(self, call_id: int, tool: Tool, args: dict[str, Any]) -> str:
        """What an approval is bound to."""
        return self.salted([self.tenant, self.uid, call_id, tool.version, args])

    def idempotency_key(self, call_id: int) -> str:
        return f"{self.uid}-{call_id}"

    def origins(self, call: Call) -> Origins:
        """System 1, a playbook and an editor say where their values came from. The planner's are traced."""
        args = call.exchange.args
        return {name: call.origin.get(name) or self.provenance.origin_of(args[name]) for name in args}
