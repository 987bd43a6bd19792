"""What `audit calls`, `replay`, `report` and `playbook propose` return."""

from datetime import datetime
from typing import Any, Literal

from twogear.schemas.api import View

ChangeKind = Literal["decision", "choice", "step", "verdict"]
CallOutcome = Literal[
    "ok", "failed", "unknown", "blocked", "rejected", "expired", "cancelled", "waiting", "running"
]


class CallRecord(View):
    """A call that came before the gate, whether it ran or not."""

    job: str
    tool: str | None
    """None if it named a tool that does not exist."""
    args: dict[str, Any] | None
    """None once they are erased."""
    source: str
    approved_by: list[str]
    """Everyone who approved these very arguments."""
    outcome: CallOutcome
    at: datetime
    """When the gate last judged it."""
    seq: int
    """That verdict's place among the job's records."""
    summary: str | None = None
    """What its approvers were told that it would do."""


class Change(View):
    """A record that comes out differently."""

    job: str
    seq: int
    kind: ChangeKind
    recorded: dict[str, Any]
    replayed: dict[str, Any]


class Replay(View):
    decisions: int
    """System 1's decisions, picks and answers, playbooks' steps, and the gate's verdicts."""
    changed: list[Change]
    jobs: int
    skipped: dict[str, int]
    """What could not be replayed, by cause."""


class Latency(View):
    count: int
    p50_ms: float
    p95_ms: float


class Overrides(View):
    answered: int
    """Calls that a person approved, edited or rejected."""
    overridden: int
    rate: float | None


class Avoided(View):
    llm_calls: int
    cost_usd: float | None
    """None if no LLM call is on record to take a price from."""
    method: str


class Report(View):
    agent: str
    since: datetime | None
    jobs: dict[str, int]
    """By status."""
    jobs_without_llm: int
    """Of the completed jobs."""
    steps: dict[str, int]
    """By who decided."""
    latency: dict[str, Latency]
    llm_calls: int
    tokens: int
    cost_usd: float
    cost_per_successful_job_usd: float | None
    overrides: Overrides
    avoided: Avoided
    unpriced_llm_calls: int = 0
    """Those whose price is not known. They add nothing to `cost_usd`, which is then a lower bound."""
    held: dict[str, int] = {}
    """Jobs that are held just now, by reason."""
    events: dict[str, int] = {}
    """How often jobs waited, were steered, were retried and so on."""


class Evidence(View):
    jobs: int
    """Completed jobs whose every call the draft reproduces."""
    job_ids: list[str]
    unexplained: int
    """Jobs that made the same calls with other values, and that the draft does not reproduce."""
    llm_calls: int
    cost_usd: float


class Draft(View):
    name: str
    playbook: dict[str, Any]
    """As it goes under `playbooks` in the agent file."""
    examples: list[dict[str, str]]
    """Rows for `system1.examples`."""
    evidence: Evidence
    notes: list[str]
    """What to check before accepting it."""
