"""What System 1 is given, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from twogear.engine.spec.agent import Risk

Origin = Literal["context", "trusted", "user", "untrusted", "generated"]
"""How far a value can be trusted, most trusted first. Code computes it; no text can claim it."""
Assurance = Literal["familiar", "certified", "best_guess"]


class Contract(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Event(Contract):
    type: Literal["user_message", "assistant_message", "tool_call", "tool_result"]
    name: str | None = None
    status: str | None = None
    text: str | None = None
    """A message, or an excerpt of a result. A result's text is untrusted."""
    args: dict[str, Any] | None = None
    trusted: dict[str, Any] | None = None
    """The result fields that the agent file lists as trusted, by dotted path."""


class CatalogEntry(Contract):
    model_config = ConfigDict(populate_by_name=True)

    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = Field(default=None, alias="inputSchema")
    mcp_server: str | None = None
    risk: Risk | None = None
    cost_usd: float = Field(default=0.0, ge=0)
    requires_confirmation: bool = False


class StatePolicy(Contract):
    """Limits that a state brings along. They can only tighten."""

    max_cost_usd: float | None = Field(default=None, ge=0)
    forbidden_tools: list[str] = Field(default_factory=list)
    confidence_floor: float | None = Field(default=None, ge=0, le=1)
    destructive_action_mode: Literal["escalate", "block", "allow"] | None = None


class StateBudget(Contract):
    tokens_left: int | None = None
    latency_budget_ms: float | None = Field(default=None, gt=0)


class AgentState(Contract):
    objective: str
    session_id: str = ""
    step_id: str = ""
    state_summary: str = ""
    # Plain defaults would be deep-copied for each state, at a tenth of the cost of a decision in a batch.
    recent_events: list[Event] = Field(default_factory=list)
    unseen_events: int | None = Field(default=None, ge=0)
    """How many of the last events no decision has seen. Only their text can quarantine. None: all."""
    context: dict[str, Any] = Field(default_factory=dict)
    """Values set by the authenticated caller."""
    tool_catalog: list[CatalogEntry] = Field(default_factory=list)
    """The tools on offer. Empty: all that the model knows."""
    policy: StatePolicy = Field(default_factory=StatePolicy)
    budget: StateBudget = StateBudget()


class Candidate(Contract):
    tool: str
    probability: float


class Issue(Contract):
    field: str
    code: str
    suggested_source: str | None = None
    allowed: list[Any] | None = None


class DecisionOutput(Contract):
    decision: Literal["route", "validate", "block", "escalate", "noop"]
    tool: str | None = None
    args_template: dict[str, Any] | None = None
    confidence: float = Field(ge=0.0, le=1.0)
    reason_code: str
    fallback: Literal["none", "system2", "human"] = "none"
    audit_id: str
    model_version: str
    policy_version: str
    issues: list[Issue] | None = None
    candidates: list[Candidate] | None = None
    assurance: Assurance | None = None
    """Why System 1 may take this call. Only a route has one."""


@dataclass(frozen=True)
class Prediction:
    """The whole call that System 1 would make under a certificate that covers everything."""

    tool: str
    args: dict[str, Any]
    confidence: float
    """That the tool and every argument are right."""
    familiar: bool | None
    """Whether the tool's examples account for the whole request. If not, it may say more than the call does.

    None: that was not asked, since the call is a certified read that needs no approval.
    """
    inferred: bool
    """Whether a learned span gave an argument."""
    follow_up: bool


@dataclass(frozen=True)
class Decision:
    """A `DecisionOutput`, with what a job needs in order to act on it and record it."""

    output: DecisionOutput
    args: dict[str, Any] = field(default_factory=dict)
    """`args_template` with its references filled in."""
    origin: dict[str, Origin] = field(default_factory=dict)
    certified: bool = False
    """Whether a certificate covers the call."""
    risk: Risk | None = None
    """Set if System 1 rates this call above its tool's declared class."""
    prediction: Prediction | None = None
    """None if no certificate could let System 1 act."""
    likeliest: str | None = None
    """The tool that the request seems to ask for, whether or not it is taken or on offer."""

    @property
    def assurance(self) -> Assurance | None:
        return self.output.assurance

    @property
    def familiar(self) -> bool | None:
        return self.prediction.familiar if self.prediction else False

    @property
    def inferred(self) -> bool:
        return bool(self.prediction and self.prediction.inferred)

    @property
    def follow_up(self) -> bool:
        return bool(self.prediction and self.prediction.follow_up)


@dataclass(frozen=True)
class Choice:
    index: int | None
    """None if System 1 is in doubt."""
    confidence: float
    probabilities: list[float]
