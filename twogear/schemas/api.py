"""What the API returns, and so what `Client` returns and `--json` prints."""

from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict

from twogear.engine.canonical import dumps, number
from twogear.engine.job.records import ItemKind, Source, Status
from twogear.schemas.system1 import Candidate


class View(BaseModel):
    model_config = ConfigDict(frozen=True)


class IdenticalCall(View):
    job: str
    state: Literal["waiting", "running", "done", "unknown"]


class Item(View):
    """Something that waits for a person."""

    id: str
    kind: ItemKind
    job: str
    agent: str
    step: int | None = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    origin: dict[str, str] | None = None
    reason: str | None = None
    message: str | None = None
    """The question, or why the job stopped here."""
    goal: str | None = None
    candidates: list[Candidate] | None = None
    idempotency_key: str | None = None
    summary: str | None = None
    """What the call will do, from its tool's `summary`."""
    identical: list[IdenticalCall] = []
    role: str | None = None
    not_by: list[str] = []
    """Who may not release it."""
    count: int = 1
    """How many people must approve."""
    approved_by: list[str] = []
    created_at: datetime
    expires_at: datetime | None = None


class Usage(View):
    steps: int
    decided_by: dict[str, int]
    tokens: int
    cost_usd: float | None
    """None if some tokens have no known price."""
    unpriced_tokens: int = 0


class Write(View):
    step: int
    tool: str
    job: str | None = None
    """Set for a child job that completed. `tool` is then its playbook."""


class Job(View):
    id: str
    status: Status
    output: str | None = None
    result: Any = None
    """The playbook's `result`, the planner's typed `output`, or what an outside agent's call returned."""
    stop_reason: str | None = None
    pending: list[Item]
    usage: Usage
    agent: str
    goal: str | None
    """None once it is erased. Lists show only its start."""
    completed_by: Source | None = None
    verified: bool = False
    """Whether a playbook's postcondition held at the end."""
    error: str | None = None
    held: str | None
    """Why a job waits with nothing in the inbox."""
    parent: str | None = None
    children: list[str] = []
    session: str | None = None
    edited: list[dict[str, Any]] = []
    """Once it has ended: the `tool` and `args` of each call that ran with an approver's arguments."""
    undone: list[Write] = []
    not_undone: list[Write] = []
    unresolved_step: int | None = None
    """A write whose outcome was still unknown when the job ended."""
    records: int
    chain_head: str
    created_at: datetime
    ended_at: datetime | None


class AuditRecord(View):
    seq: int
    at: datetime
    kind: str
    data: dict[str, Any]
    content: dict[str, Any] | None
    """None if there is none, it is erased, or it is large and `full` was not asked for."""
    content_digest: str | None
    previous: str
    hash: str


class RecordPage(View):
    records: list[AuditRecord]
    status: Status | None
    more: bool


class Break(View):
    job: str | None
    seq: int | None
    message: str


class Verification(View):
    ok: bool
    jobs: int
    records: int
    broken: Break | None
    signed_by: str | None = None


class Halt(View):
    tenant: str | None
    tool: str | None
    system1: bool
    halted_by: str
    halted_at: datetime


class Key(View):
    tenant: str
    name: str
    roles: list[str]
    created_at: datetime
    revoked_at: datetime | None
    only: str | None = None


class NewKey(View):
    api_key: str


class PolicyVersion(View):
    agent: str
    version: str
    published_by: str
    published_at: datetime
    policy: dict[str, Any]


class CatalogTool(View):
    agent: str
    tool: str
    held: bool
    diff: str | None
    version: str | None
    descriptor: dict[str, Any] | None
    """As it is offered now."""
    accepted_by: str | None
    signed_by: str | None


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal) and value.is_finite():
        return int(text) if (text := str(value)).lstrip("-").isdecimal() else number(text)
    if isinstance(value, date | time):
        return value.isoformat()
    return str(value) if isinstance(value, UUID) else value.model_dump()


def to_json(value: Any, **options: Any) -> str:
    """Unlike pydantic's writer, this takes any string, and as ASCII it is safe on any terminal."""
    return dumps(value, default=_plain, **options)
