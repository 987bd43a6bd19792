"""Writing a decision as a `DecisionOutput`."""

from dataclasses import dataclass
from typing import Any, Literal

from twogear.engine.contracts import AgentState, DecisionOutput


@dataclass(frozen=True)
class Refusal:
    reason: str
    action: Literal["escalate", "block", "noop"] = "escalate"
    fallback: Literal["none", "system2", "human"] = "system2"


def output_of(action: str, reason: str, **fields: Any) -> DecisionOutput:
    return DecisionOutput.model_validate({"decision": action, "reason_code": reason} | fields)


def refused(state: AgentState, refusal: Refusal, confidence: float, **fields: Any) -> DecisionOutput:
    spent = state.budget.tokens_left is not None and state.budget.tokens_left <= 0
    fallback = "human" if spent and refusal.action != "block" else refusal.fallback
    return output_of(refusal.action, refusal.reason, confidence=confidence, fallback=fallback, **fields)
