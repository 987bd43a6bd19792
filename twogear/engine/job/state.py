"""A job's state. Only `transitions.apply` changes it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

from twogear.engine.canonical import digest
from twogear.engine.job.budget import Usage
from twogear.engine.job.records import ItemKind, Record, Source, Status
from twogear.engine.job.transcript import Exchange, Task, Turn
from twogear.engine.policy.origins import Provenance
from twogear.engine.spec.agent import Budget, Effect, Risk
from twogear.engine.spec.catalog import Tool
from twogear.schemas.system1 import Event, Origin


@dataclass
class Delegation:
    accepted_at: float = 0.0
    """When the harness first took the task."""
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

    def follow(self, event: str, content: dict[str, Any]) -> None:
        """The transition of a `delegated` record."""
        if event == "accepted":
            self.response, self.session = content["response"], content["session"]
            self.reported, self.request, self.answer = 0, None, None
        elif event == "progress":
            self.reported += 1
        elif event == "question":
            self.turn, self.request, self.answer = self.turn + 1, content["request"], None
            self.prompt = content.get("prompt", "")
        else:
            self.turn, self.response, self.request = self.turn + 1, None, None


# Bounded, so that a job's five-thousandth step costs what its two-hundredth did.
REMEMBERED_TURNS = 200
REMEMBERED_EVENTS = 12

Phase = Literal["proposed", "allowed", "claimed", "unknown", "undecidable", "playing"]
"""`unknown`: the call may have taken effect, and its check will tell. `undecidable`: a person must.
`playing`: the call is to a playbook, whose own calls go ahead of it in the queue."""


def fingerprint_of(tool: str, args: dict[str, Any]) -> str:
    """The same for the same call, in any step."""
    return digest([tool, args])


@dataclass
class Call:
    exchange: Exchange
    source: Source
    """Whose arguments these are: after an edit, the editor's."""
    routed_by_system1: bool = False
    confidence: float = 1.0
    certified: bool = False
    raised_risk: Risk | None = None
    origin: dict[str, Origin] = field(default_factory=dict)
    authors: tuple[str, ...] = ()
    """The people who wrote or edited it. Under four-eyes they cannot approve it."""
    phase: Phase = "proposed"
    step: int = 0
    """0 until the gate takes it up."""
    policy_version: str = ""
    tenant_scope: str = ""
    """With `policy_version`, the live terms under which it was allowed."""
    sent_for_approval: bool = False
    approved_digest: str | None = None
    approved_by: str | None = None
    changed_by: str | None = None
    """Who altered the arguments, in words for the proposer."""
    effect: Effect = "once"
    role: str | None = None
    """Who may resolve an unknown outcome."""
    four_eyes: bool = False
    has_twin: bool = False
    """Whether a job that has ended sent this same call, and never learned its outcome."""
    attempts: int = 0
    claimed_at: float = 0.0
    doubt: str | None = None
    """Why an attempt may have taken effect unseen: `error`, `timeout` or `interrupted`."""
    doubted_at: float = 0.0
    error: str = ""
    checks: int = 0
    delegation: Delegation | None = None

    @property
    def is_open_elsewhere(self) -> bool:
        """Whether a remote harness has the task, under an id that is on record."""
        return self.phase == "claimed" and bool(self.delegation and self.delegation.response)

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.exchange.tool, self.exchange.args)


@dataclass
class Frame:
    """A playbook under way."""

    name: str
    inputs: dict[str, Any]
    origin: dict[str, Origin]
    spare_step: int
    """Choosing a playbook and making its first call are one step. 0 once that call has taken the number."""
    position: int = 0
    items: list[Any] | None = None
    """Set while the step at `position` loops."""
    iteration: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    """By position. A loop's is a list."""
    unexamined: tuple[int, Any] | None = None
    """The newest result, until its step's `expect` has been judged."""
    need: Record | None = None
    supplied: dict[str, Any] = field(default_factory=dict)
    guessed: bool = False
    """Whether an uncertified choice has shaped the run since a person last approved one of its calls."""
    trouble: tuple[str, str] | None = None
    log: list[str] = field(default_factory=list)
    writes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Item:
    """What a job is waiting for a person to decide."""

    id: str
    kind: ItemKind
    role: str | None
    not_by: tuple[str, ...]
    expires_at: float | None


@dataclass(frozen=True)
class Escalation:
    reason: str
    to: Literal["system2", "human", "quarantine"] = "system2"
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
    last_at: float = 0.0
    idle: bool = True
    """Whether the time since the last record was spent waiting for a person."""

    id: str = ""
    agent: str = ""
    started_by: str = ""
    goal: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    task: Task = field(default_factory=Task)
    salt: str = ""
    """Erased with the content. Without it, no digest on the chain can be matched to a guess."""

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
    unseen_events: int = 0
    """How many of the last events System 1 has not yet screened for instructions."""
    provenance: Provenance = field(default_factory=lambda: Provenance(REMEMBERED_TURNS))

    calls: deque[Call] = field(default_factory=deque)
    """The current turn's unsettled calls. They run one at a time, in order."""
    run: Frame | None = None
    escalation: Escalation | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)
    """System 1's latest, for whoever takes over."""
    item: Item | None = None
    held: str | None = None
    not_before: float = 0.0
    reservation: dict[str, Any] | None = None
    """The tokens and cost set aside for the LLM request in flight."""

    llm_failures: int = 0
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

    @property
    def status(self) -> Status:
        if self.ended and self.ending:
            return self.ending.status
        return "waiting" if self.item or self.held else "running"

    @property
    def call(self) -> Call | None:
        return self.calls[0] if self.calls else None

    @property
    def need(self) -> Record | None:
        """The `value_needed` record that a playbook waits on."""
        return self.run.need if self.run else None

    @property
    def awaits_screening(self) -> bool:
        """Whether the planner is next, and would read text that System 1 has not seen."""
        return bool(
            self.unseen_events and self.has_planner and self.escalation and self.escalation.to == "system2"
        )

    def next_id(self, prefix: str) -> str:
        """An id for the next record's subject, the same whenever that record is written."""
        return f"{prefix}_{digest([self.uid, self.records])[:16]}"

    def salted(self, value: Any) -> str:
        return digest([self.salt, value])

    def call_digest(self, step: int, tool: Tool, args: dict[str, Any]) -> str:
        """What an approval is bound to."""
        return self.salted([self.tenant, self.uid, step, tool.version, args])

    def idempotency_key(self, step: int) -> str:
        return f"{self.uid}-{step}"
