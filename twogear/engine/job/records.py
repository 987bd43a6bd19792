"""The records of a job's chain. Their kinds and fields are a stored format: a release only adds to them."""

from dataclasses import field
from typing import Any, Literal

from twogear.engine.job.encoding import Always, Content, Json, Part, Record
from twogear.engine.job.transcript import Message, Task
from twogear.engine.policy.gate import ApprovalTerms
from twogear.engine.spec.agent import Effect, Risk
from twogear.schemas.system1 import Origin

Source = Literal["code", "system1", "system2", "human", "external"]
Status = Literal["running", "waiting", "completed", "stopped", "failed", "cancelled"]
ItemKind = Literal["approval", "question", "escalation", "unknown_outcome", "quarantine"]
Action = Literal["approve", "reject", "answer", "done", "retry", "failed"]
Recipient = Literal["system2", "human", "quarantine"]
Purpose = Literal["preview", "recheck", "undo"]
"""Why code makes a call that nobody proposed. Such a call is no step of the budget."""
Origins = dict[str, Origin]


class Metered(Record):
    """A record of work that the job's budget is charged for."""

    latency_ms: float = 0.0
    tokens: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    """Those of `tokens` that have no known price, and so are not in `cost_usd`."""
    cost_usd: float = 0.0
    usage_estimated: bool = False
    retry_in: float = 0.0
    """Seconds until the next attempt."""


# A job's beginning and end.


class Limits(Part):
    """A caller's own limits. They apply beside the agent's budget."""

    rounds: int | None = None
    seconds: int | None = None
    output_tokens: int | None = None


class Started(Record, kind="started"):
    job: str
    agent: str
    by: str
    local: bool = False
    """Whether `by` is the local stack's own key."""
    parent: str | None = None
    """The parent job's uid."""
    within: list[str] = field(default_factory=list)
    """The playbooks that its ancestors run."""
    asked_by: list[str] = field(default_factory=list)
    """Who has steered its ancestors."""
    authors: list[str] = field(default_factory=list)
    """Who has had any other part in what its ancestors do."""
    conversation: str | None = None
    session: str | None = None
    """Names the outside agent's calls that share their results and a budget."""
    external: bool = False
    """Whether the job is an outside agent's call. Its goal then only labels it, and is no user's text."""
    after: int = 0
    """The job recalls the memories of its conversation or session up to this one."""
    limits: Limits = Limits()
    budget: Json = field(default_factory=dict)
    """The limits that a retry gave the parent in place of the agent's."""
    goal: Content[str]
    context: Content[Json]
    salt: Content[str]
    """Erased with the content. Without it, no digest on the chain can be matched to a guess."""
    task: Content[Task] = field(default_factory=Task)


class Pinned(Record, kind="pinned"):
    agent_version: str
    catalog_version: str
    budget: Json
    has_planner: bool
    longest_call: float


class Held(Record, kind="held"):
    reason: str


class Restored(Record, kind="restored"):
    """The database has gone back in time, so the job may have done more than its chain says."""


class Retried(Record, kind="retried"):
    by: str
    budget: Json
    """The limits that replace the agent's."""


class Recalled(Part):
    """A successful call, as later jobs of a conversation or session know it."""

    tool: str
    args: Json
    trusted: Any
    excerpt: str
    screened: bool = False
    """Whether the excerpt may be shown to a planner."""
    read: bool = False


class Remembered(Record, kind="remembered"):
    """What this job adds to its conversation or session."""

    said: Content[list[Message]]
    results: Content[list[Recalled]]


class CancelRequested(Record, kind="cancel_requested"):
    reason: str
    by: str | None


class Spent(Part):
    steps: int
    decided_by: dict[str, int]
    tokens: int
    cost_usd: float
    unpriced_tokens: int = 0


class Write(Part):
    step: int
    tool: str
    job: str | None = None
    """Set for a child job, whose playbook is then the `tool`."""


class Ended(Record, kind="ended"):
    status: Status
    stop_reason: str | None
    completed_by: Source | None
    verified: bool
    unresolved_step: int | None
    usage: Spent
    undone: list[Write] = field(default_factory=list)
    not_undone: list[Write] = field(default_factory=list)
    output: Content[str | None]
    error: Content[str | None]
    result: Content[Any] = None
    edited: Content[list[Json]] = field(default_factory=list)
    """The `tool` and `args` of each call that ran with an approver's arguments."""


# Decisions.


class ProposedCall(Part):
    id: str
    tool: str
    args: Json
    origin: Origins = field(default_factory=dict)


class Ranked(Part):
    tool: str
    probability: float


class Decided(Metered, kind="decision"):
    """Whoever decides, the record has the same first fields."""

    id: str
    source: Source
    output: Literal["calls", "step", "value", "doubt", "answer", "malformed", "escalate"]
    """`step` is a playbook's call. `value` and `doubt` answer a playbook's `value_needed`."""
    model_version: Always[str | None] = None
    catalog_version: str
    policy_version: Always[str] = ""
    input_hash: Always[str | None] = None
    confidence: Always[float] = 1.0
    latency_ms: Always[float] = 0.0
    cost_usd: Always[float] = 0.0
    escalation_reason: Always[str | None] = None
    to: Recipient | None = None
    tool: Always[str | None] = None
    by: str | None = None
    playbook: str | None = None
    position: int | None = None
    final: bool = False
    """The job was started for this one call, and ends with it."""
    expects: bool = False
    """The playbook has an `expect` on this step."""
    purpose: Purpose | None = None
    serves: int | None = None
    """With a purpose, the step that is previewed, read again or undone."""
    # System 1's own fields.
    certified: bool | None = None
    """None if no model was asked, because System 1 was off, halted or down."""
    assurance: str | None = None
    familiar: bool | None = None
    certificate: Json | None = None
    sampled: Literal["random", "check"] | None = None
    shadow: bool | None = None
    screening: bool = False
    """The planner is next whatever System 1 says. It only looks for instructions in new text."""
    raised_risk: Risk | None = None
    candidates: list[Ranked] | None = None
    choice: int | None = None
    probabilities: list[float] | None = None
    device: str | None = None
    precision: str | None = None
    tier: str | None = None
    remote: Json | None = None
    beside: Json | None = None
    router_definition: str | None = None
    decision_output: Content[Json | None] = None

    calls: Content[list[ProposedCall]] = field(default_factory=list)
    answer: Content[str | None] = None
    result: Content[Any] = None
    """The answer as data, where the job has an `output` schema."""
    value: Content[Any] = None
    detail: Content[str | None] = None
    native: Content[Any] = None
    """The planner's reply as its provider needs it back."""
    problem: Content[str | None] = None


class Charge(Part):
    tokens: int
    cost_usd: float
    unpriced_tokens: int = 0


class LlmReserved(Record, kind="llm_reserved"):
    model: str
    reserved: Charge


class LlmFailed(Metered, kind="llm_failed"):
    cause: Literal["provider", "unavailable", "interrupted", "abandoned"]
    tokens: Always[int] = 0
    cost_usd: Always[float] = 0.0
    error: Content[str | None] = None


# The gate, and people.


class Judged(Record, kind="verdict"):
    step: int
    """The call's id within its job."""
    source: Source
    policy_version: str
    tool: str | None
    outcome: Literal["allow", "escalate", "approval", "block"]
    reason: str
    rule: Always[int | None] = None
    risk: Risk | None = None
    """The class that the call was judged in. Release 0.1 does not record it."""
    tool_version: str | None = None
    digest: str | None = None
    tenant_scope: Always[str] = "default"
    repaired: bool = False
    playbook: bool = False
    undoes: bool = False
    """The playbook has `on_failure: undo`."""
    terms: ApprovalTerms | None = None
    approved_by: str | None = None
    """The last of the approvers."""
    args: Content[Json]
    origin: Content[Always[Origins]] = field(default_factory=dict)
    message: Content[str]


class Rejudged(Record, kind="rejudged"):
    """Something that the verdict rested on has changed, so the call goes back to the gate."""

    step: int
    has_twin: bool = False
    """Another job has sent the same call, and its outcome is or was unknown."""
    stale: bool = False
    """Another job has made the same call since this one's playbook looked."""
    repeated: bool = False
    """Another job of the same family has made the same call."""


class Asked(Record, kind="asked"):
    item: str
    kind: ItemKind
    reason: str | None
    role: Always[str | None] = None
    not_by: Always[list[str]] = field(default_factory=list)
    expires_at: Always[float | None] = None
    step: int | None = None
    tool: str | None = None
    digest: str | None = None
    candidates: list[Ranked] | None = None
    count: int = 1
    """How many approvals it takes. Until they are there, the same item is asked again."""
    approved_by: list[str] = field(default_factory=list)
    message: Content[str | None]
    summary: Content[str | None] = None
    args: Content[Json | None] = None
    origin: Content[Origins | None] = None
    idempotency_key: Content[str | None] = None
    goal: Content[str | None] = None


class Answered(Record, kind="answered"):
    item: str
    kind: ItemKind
    action: Action
    by: str
    step: int | None = None
    edited: bool | None = None
    digest: str | None = None
    """What an approval is bound to. None for an edit that somebody else must approve."""
    policy_version: str | None = None
    roles: list[str] | None = None
    interest: Literal["requester", "author"] | None = None
    """The approver's own part in the call."""
    pending: bool = False
    """More approvals are needed."""
    summary: Content[str | None] = None
    reason: Content[str | None] = None
    text: Content[str] = ""
    args: Content[Json | None] = None
    origin: Content[Origins | None] = None


class Expired(Record, kind="expired"):
    item: str


# Calls.

Cause = Literal["refused", "unsent", "error", "timeout", "interrupted"]


class Claimed(Metered, kind="claimed"):
    step: int
    tool: str
    effect: Effect
    attempt: int
    role: str | None
    four_eyes: bool
    digest: str
    policy_version: str
    cost_usd: Always[float] = 0.0


class Delegated(Metered, kind="delegated"):
    step: int
    tool: str
    event: Literal["accepted", "progress", "question", "ended"]
    response: Content[str | None] = None
    session: Content[str | None] = None
    text: Content[str] = ""
    request: Content[str | None] = None
    prompt: Content[str] = ""
    status: Content[str | None] = None


class Progressed(Record, kind="progress"):
    step: int
    tool: str
    text: Content[str]


class CallResult(Metered, kind="result"):
    step: int
    tool: str
    effect: Effect
    attempt: int
    outcome: Literal["ok", "failed", "retry", "unknown"]
    cause: Cause | None = None
    doubt: Cause | None = None
    """Why an attempt may have taken effect unseen."""
    checkable: bool | None = None
    late: bool = False
    settled_by: Literal["check", "human"] | None = None
    unfinished: bool = False
    """The call ran, but not to its end. No reply or playbook goes on from that."""
    result: Content[Always[Any]] = None
    excerpt: Content[str] = ""
    trusted: Content[Json] = field(default_factory=dict)
    """The trusted fields, by dotted path."""
    trusted_result: Content[Any] = None
    """The same in the result's own shape, if that differs."""
    undo: Content[ProposedCall | None] = None
    reply: Content[str | None] = None
    note: Content[str | None] = None
    error: Content[str] = ""


class LateResult(Record, kind="late_result"):
    """An attempt at a write has answered, after the job had gone on without it."""

    step: int
    tool: str
    attempt: int
    outcome: Literal["ok"] | Cause
    surprise: Literal["repeated", "thought_failed"] | None = None
    """It took effect, though another attempt did too, or though the job has it as not done."""
    result: Content[Any] = None
    error: Content[str | None] = None


class Checking(Metered, kind="checking"):
    step: int
    tool: str
    policy_version: str
    cost_usd: Always[float] = 0.0
    args: Content[Json]
    origin: Content[Origins]


class Checked(Metered, kind="checked"):
    step: int
    finding: Literal["done", "not_done", "not_yet", "not_found", "cannot_tell"]
    """After `not_yet` the job waits for the next check. After `not_found` a person is asked beside it."""
    result: Content[Any] = None
    error: Content[str | None] = None


class UndoBegun(Record, kind="undo_begun"):
    pass


# Time and events.


class WaitBegun(Record, kind="wait_begun"):
    until: float | None
    step: int | None = None
    """Set for the planner's `wait`."""
    playbook: str | None = None
    position: int | None = None
    event: Content[str | None] = None


class WaitEnded(Record, kind="wait_ended"):
    outcome: Literal["event", "elapsed"]


class EventReceived(Record, kind="event"):
    by: str
    key: str | None
    """A digest of the sender's id, by which it counts once."""
    name: Content[str]
    payload: Content[Always[Any]] = None


class Steered(Record, kind="steered"):
    by: str
    key: str | None
    text: Content[str]


# Playbooks.


class InPlaybook(Record):
    playbook: str
    position: int


class LoopBegun(InPlaybook, kind="loop_begun"):
    items: Content[list[Any]]


class StepSkipped(InPlaybook, kind="step_skipped"):
    pass


class ValueNeeded(InPlaybook, kind="value_needed"):
    kind: Literal["pick", "ask", "generate"]
    argument: str | None
    question: Content[str] = ""
    options: Content[list[list[str]]] = field(default_factory=list)
    values: Content[list[Any]] = field(default_factory=list)
    prompt: Content[str] = ""
    schema: Content[Json | None] = None
    """Of the value that is to be generated."""


class ChildrenBegun(InPlaybook, kind="children_begun"):
    parallel: int
    calls: Content[list[ProposedCall]]
    """Each child's playbook and inputs."""


class ChildStarted(Record, kind="child_started"):
    index: int
    uid: str
    job: str
    again: bool = False
    """The child is retried."""


class ChildEnded(Record, kind="child_ended"):
    uid: str
    job: str
    status: Status
    stop_reason: str | None
    handed_over: bool = False
    """The planner or a person completed it, and not its playbook."""
    result: Content[Any] = None


class ChildrenEnded(InPlaybook, kind="children_ended"):
    result: Content[Any]


class PlaybookEnded(InPlaybook, kind="playbook_ended"):
    outcome: Literal["done", "handed_over", "failed"]
    reason: str | None = None
    verified: bool | None = None
    told: Content[str]
    reply: Content[str | None] = None
    result: Content[Any] = None
