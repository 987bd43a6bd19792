"""The agent file, as types. Unknown keys are errors."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from twogear.engine.spec.fields import Binding, Name, Regex, Seconds, Share, Spec, Usd
from twogear.engine.spec.playbook import Playbook
from twogear.engine.spec.providers import System2Spec
from twogear.engine.spec.schedules import Schedule
from twogear.engine.spec.servers import HarnessSpec, McpSpec
from twogear.engine.spec.system1 import System1Spec

Risk = Literal["low", "medium", "high", "critical"]
Effect = Literal["read", "idempotent", "once"]

RISKS: tuple[Risk, ...] = ("low", "medium", "high", "critical")


class Approval(Spec):
    role: Name | None = None
    expires: Seconds | None = None
    four_eyes: bool = False
    count: int = Field(default=1, ge=1, le=20)
    """How many different people must approve."""
    requester: bool = False
    """Whether whoever started the job may approve."""

    @model_validator(mode="after")
    def _four_eyes_bar_the_requester(self) -> Self:
        if self.four_eyes and self.requester:
            raise ValueError("`four_eyes` bars the requester, whom `requester` lets approve. Remove one")
        return self


class Invocation(Spec):
    """A call whose arguments are templates."""

    tool: str
    args: dict[str, Any] = {}


class Check(Invocation):
    """A read that finds out whether a call with an unknown outcome took effect."""

    done_if: str
    resend_after: Seconds | None = None
    """How long after the call "not found" means that it never will be. Unset: a person decides."""


class ToolRules(Spec):
    """One entry of the allowlist."""

    risk: Risk = "medium"
    effect: Effect = "once"
    args: dict[str, Binding] = {}
    trusted: list[str] = []
    reply: str | None = None
    approval: Approval | Literal["none"] | None = None
    harmless_errors: list[Regex] = []
    check: Check | None = None
    summary: str | None = None
    """A template over `args`, `context` and `preview`: what the approver is told that the call will do."""
    preview: Invocation | None = None
    """A read whose result the summary needs."""
    undo: Invocation | None = None
    """The write that takes this one back, with templates over `args`, `result` and `context`."""
    scope: str = "default"
    owner: str | None = None
    cost_usd: Usd = 0.0
    timeout: Seconds | None = None
    """Unset: the MCP server's `timeout`, or 30 s."""
    retries: int = Field(default=2, ge=0, le=100)

    @model_validator(mode="after")
    def _critical_needs_approval(self) -> Self:
        if self.risk == "critical" and self.approval == "none":
            raise ValueError(
                "a critical tool always needs approval. Remove `approval: none`, or lower the risk"
            )
        return self

    @property
    def needs_approval(self) -> bool:
        return self.needs_approval_at(self.risk)

    def needs_approval_at(self, risk: Risk) -> bool:
        if self.approval is None or risk == "critical":
            return risk in ("high", "critical")
        return self.approval != "none"

    @property
    def approval_terms(self) -> Approval:
        return self.approval if isinstance(self.approval, Approval) else Approval()


class RuleApproval(Spec):
    approval: Approval


class Rule(Spec):
    condition: str = Field(alias="if")
    then: Literal["block", "escalate_human", "escalate_system2"] | RuleApproval
    message: str | None = None
    """What the proposer or the approver is told, in place of the condition."""


class Floors(Spec):
    low: Share | None = None
    """Unset: 0.82, unless a certificate covers the call at its confidence."""
    medium: Share = 0.95

    def for_risk(self, risk: Risk, *, certified: bool = False) -> float:
        if risk != "low":
            return self.medium
        return (0.0 if certified else 0.82) if self.low is None else self.low


class PolicySpec(Spec):
    policy_id: str | None = None
    confidence_floor: Floors = Floors()
    rules: list[Rule] = []


class Budget(Spec):
    steps: int = Field(default=20, ge=1)
    cost_usd: Usd = 0.5
    tokens: int = Field(default=1_000_000, ge=0)
    time: Seconds = 600.0


class Webhook(Spec):
    url: str = Field(pattern="^https?://", repr=False)
    secret: str = Field(min_length=16, repr=False)


class AgentSpec(Spec):
    name: Name
    instructions: str = ""
    system1: System1Spec = System1Spec()
    system2: System2Spec | None = None
    mcp: dict[str, McpSpec] = {}
    python: list[str] = []
    workspace: bool = False
    harnesses: dict[Name, HarnessSpec] = {}
    tools: dict[str, ToolRules] = {}
    playbooks: dict[Name, Playbook] = {}
    output: dict[str, Any] | None = None
    """The JSON Schema of what the planner must end with."""
    schedules: dict[Name, Schedule] = {}
    policy: PolicySpec = PolicySpec()
    """The loader reads a policy that is given as a path."""
    budget: Budget = Budget()
    webhook: Webhook | None = None
    retention: Seconds | None = None
    """The content of jobs that ended this long ago is erased."""
