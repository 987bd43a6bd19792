"""The agent file, as types. Unknown keys are errors."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from twogear.engine.bindings import Binding
from twogear.engine.fields import Name, Regex, Seconds, Share, Spec, Usd
from twogear.engine.playbook import Playbook

Risk = Literal["low", "medium", "high", "critical"]
Effect = Literal["read", "idempotent", "once"]

RISKS: tuple[Risk, ...] = ("low", "medium", "high", "critical")


class Approval(Spec):
    role: Name | None = None
    expires: Seconds | None = None
    four_eyes: bool = False


class Check(Spec):
    """A read that finds out whether a call with an unknown outcome took effect."""

    tool: str
    args: dict[str, Any] = {}
    done_if: str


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
        if self.approval is None:
            return self.risk in ("high", "critical")
        return self.approval != "none"


class Price(Spec):
    """USD per million tokens."""

    input: Usd = 0.0
    output: Usd = 0.0


class RemoteSpec(Spec):
    """A server of the System One API that chooses first tools."""

    url: str = Field(pattern=r"^https?://[^\s/]\S*$", repr=False)
    api_key: str | None = Field(default=None, pattern=r"^\s*[!-~]*\s*$", repr=False)
    model: str = Field(default="jev-latest", min_length=1)
    tier: Literal["first", "second"] = "first"
    """`first`: in place of the local tool head. `second`: only where that one is unsure."""
    price: Price = Price()
    timeout: Annotated[Seconds, Field(le=60)] = 5.0
    """For one decision, with its retry."""


class System1Spec(Spec):
    examples: str | None = None
    max_error: float = Field(default=0.05, gt=0, lt=1)
    mode: Literal["active", "shadow", "off"] | None = None
    """Unset: active with examples or a promoted model, shadow without."""
    encoder: str | None = None
    model: str | None = None
    """A bundle from `twogear train`."""
    latency_budget_ms: float | None = Field(default=None, gt=0)
    """A decision that takes longer escalates."""
    out_of_scope: float | None = Field(default=None, ge=0, lt=1)
    """The expected share of requests that no tool fits. Unset: as among the examples."""
    retrain: Annotated[Seconds, Field(ge=60)] | None = None
    """How often a challenger is trained for each tenant whose labels have changed. Unset: only on demand."""
    remote: RemoteSpec | None = None
    questions: dict[Name, str] = {}
    """For /v1/systemone: each question's name, and its folder from `twogear train --question`."""
    entailment: str | None = None
    """For /v1/systemone: the name or folder of a model that answers untrained questions."""

    @model_validator(mode="after")
    def _off_serves_no_questions(self) -> Self:
        if self.mode == "off" and (self.questions or self.entailment):
            raise ValueError(
                "`mode: off` loads no model, so `questions` and `entailment` would not be served. "
                "Remove them, or write `mode: shadow`, which takes no call in jobs"
            )
        return self


class System2Spec(Spec):
    model: str
    base_url: str | None = None
    api_key: str | None = Field(default=None, repr=False)
    api: Literal["chat", "responses"] = "chat"
    price: Price = Price()
    timeout: Seconds = 120.0
    max_output_tokens: int = Field(default=4096, ge=16)
    context_tokens: int = Field(default=64_000, ge=1000)
    """How much of a job the planner is shown; older turns are left out."""
    outage_cap: int = Field(default=100, ge=0)
    """How many decisions an hour go to the LLM only because System 1 is failing. The rest go to people."""
    params: dict[str, Any] = {}
    """Added to each request. `null` removes a parameter that the provider refuses."""


class McpSpec(Spec):
    command: list[str] | None = Field(default=None, min_length=1)
    env: dict[str, str] = Field(default={}, repr=False)
    url: str | None = None
    headers: dict[str, str] = Field(default={}, repr=False)
    timeout: Seconds = 30.0
    signed_by: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """An Ed25519 public key. This server's tools are held until their descriptors are signed with it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server needs exactly one of `command` and `url`")
        return self


class HarnessSpec(Spec):
    """An agent behind a server of the Unified Harness Protocol."""

    url: str = Field(pattern="^https?://", repr=False)
    api_key: str | None = Field(default=None, repr=False)
    description: str = "Hand a task to another agent, and get its answer."
    harness: str | None = None
    """Its id on that server. Unset: the server's default."""
    model: str | None = None
    price: Price = Price()


class Rule(Spec):
    condition: str = Field(alias="if")
    then: Literal["block", "escalate_human", "escalate_system2"]


class Floors(Spec):
    low: Share = 0.82
    medium: Share = 0.95

    def for_risk(self, risk: Risk) -> float:
        return self.low if risk == "low" else self.medium


class PolicySpec(Spec):
    policy_id: str | None = None
    confidence_floor: Floors = Floors()
    rules: list[Rule] = []


class Budget(Spec):
    steps: int = Field(default=20, ge=1)
    cost_usd: Usd = 0.5
    tokens: int = Field(default=100_000, ge=0)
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
    policy: PolicySpec = PolicySpec()
    """The loader reads a policy that is given as a path."""
    budget: Budget = Budget()
    webhook: Webhook | None = None
