"""A job's state. Only `transitions.apply` changes it."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from twogear.engine.canonical import digest
from twogear.engine.job.budget import Usage
from twogear.engine.job.conversation import Notes
from twogear.engine.job.records import (
    Asked,
    Cause,
    Charge,
    Decided,
    EventReceived,
    ItemKind,
    Judged,
    Limits,
    Origins,
    ProposedCall,
    Purpose,
    Ranked,
    Recalled,
    Recipient,
    Source,
    Status,
    ValueNeeded,
    Write,
)
from twogear.engine.job.transcript import Exchange, Task, Turn
from twogear.engine.policy.gate import ApprovalTerms, Approver
from twogear.engine.policy.origins import Provenance
from twogear.engine.spec.agent import Budget, Effect
from twogear.engine.spec.catalog import Definition, Tool
from twogear.engine.templates import as_text
from twogear.schemas.system1 import Event

# Bounded, so that a job's five-thousandth step costs what its two-hundredth did.
REMEMBERED_TURNS = 200
REMEMBERED_EVENTS = 12
_LOGGED_CHARACTERS = 4000

CallPhase = Literal["proposed", "asking", "allowed", "claimed", "unknown", "undecidable", "playing"]
"""`asking`: it needs approval. `unknown`: it may have taken effect, and its check may tell. `undecidable`:
a person must tell. `playing`: it is a call to a playbook, whose own calls go ahead of it in the queue."""

Phase = Literal["new", "deciding", "needs_value", "undoing", "ended"] | CallPhase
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


@dataclass(frozen=True)
class Approval:
    approver: Approver
    digest: str
    summary: str | None


@dataclass
class Call:
    exchange: Exchange
    source: Source
    """Whose arguments these are: after an edit, the editor's."""
    route: Decided | None = None
    """System 1's decision, if the call is its proposal."""
    final: bool = False
    """Whether the job was started for this call."""
    expects: bool = False
    purpose: Purpose | None = None
    serves: int = 0
    origin: Origins = field(default_factory=dict)
    authors: tuple[str, ...] = ()
    """The people who wrote or edited it. Under four-eyes they cannot approve it."""
    phase: CallPhase = "proposed"
    id: int = 0
    """Given when the gate takes it up. Records name it `step`."""
    verdict: Judged | None = None
    terms: ApprovalTerms | None = None
    """Under which it was last sent for approval."""
    sent_for_approval: bool = False
    approvals: list[Approval] = field(default_factory=list)
    previewed: str | None = None
    """The fingerprint of the read that gave `preview`, or failed to."""
    preview: Any = None
    changed_by: str | None = None
    """Who altered the arguments, in words for the proposer."""
    edited: bool = False
    effect: Effect = "once"
    role: str | None = None
    """Who may resolve an unknown outcome."""
    four_eyes: bool = False
    has_duplicate: bool = False
    """Whether another job sent this same call, and its outcome is or was unknown."""
    done_in_family: bool = False
    held_behind: bool = False
    """Whether it has waited for a job that had yet to learn the same call's outcome."""
    interruptions: int = 0
    attempts: int = 0
    claimed_at: float = 0.0
    doubt: Cause | None = None
    """Why an attempt may have taken effect unseen."""
    doubted_at: float = 0.0
    error: str = ""
    checks: int = 0
    is_checking: bool = False
    delegation: Delegation | None = None

    @property
    def is_open_elsewhere(self) -> bool:
        """Whether a remote harness has the task, under an id that is on record."""
        return self.phase == "claimed" and bool(self.delegation and self.delegation.response)

    @property
    def ends_the_job(self) -> bool:
        """Whether nobody waits to read its outcome and decide what comes next."""
        return self.final or self.route is not None

    @property
    def is_write_in_flight(self) -> bool:
        return self.phase == "claimed" and self.effect != "read"

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.exchange.tool, self.exchange.args)


@dataclass
class SentWrite:
    """A write that was claimed at least once."""

    tool: str
    fingerprint: str
    undoes: int | None
    """If it is an undo, the write that it takes back."""
    answers: set[tuple[int, str]] = field(default_factory=set)
    """Each attempt that has answered, with how."""
    outcome: str | None = None
    undo: ProposedCall | None = None
    undone: bool = False
    undo_failure: str | None = None


@dataclass
class Expectation:
    """A playbook's read, of whose result it expects something."""

    position: int
    iteration: int | None
    call: ProposedCall
    read_at: float
    stale: bool = False
    """The job has waited since."""
    touched: bool = False
    """The playbook's own work may have changed the answer since, on purpose."""
    baseline: tuple[Any] | None = None
    """The answer just after that work. If the expectation failed then, it is no longer held to."""


@dataclass
class Child:
    uid: str
    job: str
    status: Status = "running"
    stop_reason: str | None = None
    result: Any = None
    handed_over: bool = False


@dataclass
class Children:
    """The child jobs of one step."""

    calls: list[ProposedCall]
    parallel: int
    started: list[Child] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)
    """Each child's index, by uid."""
    open: set[str] = field(default_factory=set)
    to_retry: list[int] = field(default_factory=list)
    exhausted: str | None = None
    """The limit of the shared budget at which a child has stopped."""

    @property
    def can_start_one(self) -> bool:
        remain = bool(self.to_retry) or len(self.started) < len(self.calls)
        return remain and len(self.open) < self.parallel and not self.exhausted


@dataclass
class Frame:
    """A playbook under way."""

    name: str
    inputs: dict[str, Any]
    origin: Origins
    spare_id: int
    """Choosing a playbook and making its first call are one step. 0 once that call has taken the id."""
    undoes: bool = False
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
    expectations: dict[int, Expectation] = field(default_factory=dict)
    """By the id of the call that first made the read."""
    reread: tuple[Expectation, Any] | None = None
    """The newest repeated read and its result, until the playbook has gone on from it."""
    retried: bool = False
    children: Children | None = None

    def move_on(self) -> None:
        self.supplied, self.iteration = {}, self.iteration + 1
        if self.items is None or self.iteration >= len(self.items):
            self.position, self.items, self.iteration = self.position + 1, None, 0

    def take(self, result: Any) -> None:
        """The result of the step at `position`."""
        if self.items is None:
            self.results[self.position] = result
        else:
            self.results[self.position].append(result)
        self.unexamined = (self.position, result)
        self.move_on()

    def note(self, call: Call, told: str) -> None:
        self.log.append(f"{call.exchange.tool}({as_text(call.exchange.args)}) -> {told[:_LOGGED_CHARACTERS]}")

    @property
    def stale(self) -> tuple[int, Expectation] | None:
        return next((pair for pair in self.expectations.items() if pair[1].stale), None)


@dataclass(frozen=True)
class Item:
    """A wait for a person."""

    asked: Asked

    @property
    def id(self) -> str:
        return self.asked.item

    @property
    def kind(self) -> ItemKind:
        return self.asked.kind


@dataclass(frozen=True)
class Hold:
    """A wait for something outside the job to be put right."""

    reason: str


@dataclass(frozen=True)
class Backoff:
    """A pause before the next attempt."""

    until: float


@dataclass(frozen=True)
class NextCheck:
    """A pause before the next look at an unknown outcome. It may run beside an item."""

    until: float


@dataclass(frozen=True)
class Timer:
    """A wait for a moment, or for an event if that comes first."""

    until: float | None
    event: str | None


@dataclass(frozen=True)
class OpenChildren:
    """A wait for child jobs to end."""


Wait = Item | Hold | Backoff | NextCheck | Timer | OpenChildren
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
    result: Any = None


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
    started_locally: bool = False
    parent: str | None = None
    within: list[str] = field(default_factory=list)
    asked_by: list[str] = field(default_factory=list)
    begun_with: str | None = None
    """The tool or playbook that the job was started for."""
    steered_by: set[str] = field(default_factory=set)
    informed_by: set[str] = field(default_factory=set)
    """Who sent the events that its waits took or answered its questions, and its parent's authors."""
    thread: str | None = None
    """The job's conversation or session."""
    in_session: bool = False
    goal: str = ""
    context: dict[str, Any] = field(default_factory=dict)
    task: Task = field(default_factory=Task)
    limits: Limits = field(default_factory=Limits)
    salt: str = ""

    agent_version: str = ""
    catalog_version: str = ""
    budget: Budget = field(default_factory=Budget)
    budget_changes: dict[str, Any] = field(default_factory=dict)
    """What retries have given in place of the agent's limits."""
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
    results: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """For rules: the successful calls of this job and its thread, by tool."""
    reads: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The reads among them, by fingerprint."""
    recalled: list[Recalled] = field(default_factory=list)
    """The successful calls of the thread's earlier jobs."""
    notes: Notes | None = None
    """What this job will add to its thread."""
    mailbox: list[EventReceived] = field(default_factory=list)
    """Events that no wait has taken."""
    messages: list[str] = field(default_factory=list)
    """Steering messages that no decision has answered."""
    messages_shown: int = 0
    keys: set[str] = field(default_factory=set)
    """Of all events and messages."""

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
    sent: dict[int, SentWrite] = field(default_factory=dict)
    edited: list[dict[str, Any]] = field(default_factory=list)
    """The calls that ran with an approver's arguments."""
    child_count: int = 0
    completed_children: list[Write] = field(default_factory=list)
    restored: bool = False
    """Whether a person must confirm that the next write was not made before the database was restored."""

    set_aside: list[Call] | None = None
    """Once undoing has begun, the calls that a retry would go on with."""

    ending: Ending | None = None
    ended: bool = False
    erased: bool = False
    """Set by the store in place of a fold, which needs the content."""

    def wait(self, kind: type[W]) -> W | None:
        return next((each for each in self.waits if isinstance(each, kind)), None)

    def wait_for(self, wait: Wait) -> None:
        self.stop_waiting(type(wait))
        self.waits.append(wait)

    def stop_waiting(self, *kinds: type[Wait]) -> None:
        self.waits = [each for each in self.waits if not isinstance(each, kinds)]

    def learn(self, tool: str, args: dict[str, Any], trusted: Any, *, is_read: bool) -> None:
        """A read that is made again replaces its earlier answers, so that no rule rests on what is no longer so."""
        entry = self.reads.setdefault(fingerprint_of(tool, args), {}) if is_read else {}
        entry.update(args=args, result=trusted)
        self.results.setdefault(tool, []).append(entry)

    def remember(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.turn_count += 1

    def note(self, event: Event) -> None:
        events = self.events
        events.append(event)
        self.unscreened += 1
        if len(events) > REMEMBERED_EVENTS:
            # A message may have changed what the job is for, so the last few outlive calls and results.
            messages = [index for index, each in enumerate(events) if each.type == "user_message"][-3:]
            del events[next(index for index in range(len(events)) if index not in messages)]

    def transcript(self) -> list[Turn]:
        """What the planner is shown: the latest turns, and then the messages that it has yet to answer."""
        return [*self.turns, *(Turn("user", message=text) for text in self.messages)]

    def output_schema(self, definition: Definition) -> dict[str, Any] | None:
        playbook = definition.playbooks.get(self.begun_with or "")
        own = playbook.output if playbook else None
        return own if self.parent else self.task.output or own or definition.output

    @property
    def must_undo(self) -> bool:
        failed = self.ending is not None and self.ending.status in ("failed", "cancelled")
        return failed and not self.ended and self.frame is not None and self.frame.undoes

    @property
    def children(self) -> Children | None:
        return self.frame.children if self.frame else None

    @property
    def item(self) -> Item | None:
        return self.wait(Item)

    @property
    def held(self) -> str | None:
        """Why the job waits with nothing in the inbox."""
        if hold := self.wait(Hold):
            return hold.reason
        if timer := self.wait(Timer):
            return "timer" if timer.event is None else "event"
        return "children" if self.wait(OpenChildren) else None

    @property
    def status(self) -> Status:
        if self.ended and self.ending:
            return self.ending.status
        return "waiting" if self.item or self.held else "running"

    @property
    def phase(self) -> Phase:
        if self.ended or not self.records:
            return "ended" if self.ended else "new"
        if self.need or self.calls:
            return "needs_value" if self.need else self.calls[0].phase
        return "deciding" if self.set_aside is None else "undoing"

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
        traced = self.provenance.origins_of({name: args[name] for name in args if name not in call.origin})
        return {name: call.origin.get(name) or traced[name] for name in args}
