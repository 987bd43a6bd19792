"""Audit records. A job's state is the sum of its records, so these names are a stored format."""

from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal[
    # On a job's chain.
    "started",
    "pinned",
    "decision",
    "llm_reserved",
    "llm_failed",
    "verdict",
    "rejudged",
    "asked",
    "answered",
    "expired",
    "held",
    "claimed",
    "delegated",
    "result",
    "checking",
    "checked",
    "loop_begun",
    "step_skipped",
    "value_needed",
    "playbook_ended",
    "cancel_requested",
    "ended",
    # On a tenant's register.
    "job_started",
    "job_ended",
    "job_erased",
    "key_created",
    "key_revoked",
    "scope_set",
    "policy_published",
    "halted",
    "resumed",
    "tool_accepted",
    "labelled",
    "challenger_trained",
    "promoted",
    "promotion_refused",
    "rolled_back",
    "alert_raised",
    "alert_cleared",
    "questions_answered",
]

Source = Literal["code", "system1", "system2", "human"]
Status = Literal["running", "waiting", "completed", "stopped", "failed", "cancelled"]
ItemKind = Literal["approval", "question", "escalation", "unknown_outcome", "quarantine"]


@dataclass(frozen=True)
class Record:
    kind: Kind
    data: dict[str, Any] = field(default_factory=dict)
    """Kept for good: names, versions, digests and figures. No text from a user, tool or LLM."""
    content: dict[str, Any] = field(default_factory=dict)
    """Everything else. The chain holds only its salted digest, so it can be erased."""
