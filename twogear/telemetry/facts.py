"""The part of a record that may leave Postgres."""

from twogear.engine.job.encoding import Record, encode
from twogear.engine.job.state import JobState

Facts = dict[str, str | int | float | bool]

# Codes, figures, and names from the agent file. People's names stay in the audit.
_SHOWN = (
    "step",
    "source",
    "output",
    "tool",
    "playbook",
    "attempt",
    "outcome",
    "finding",
    "cause",
    "reason",
    "escalation_reason",
    "item",
    "kind",
    "action",
    "status",
    "stop_reason",
    "model_version",
    "confidence",
    "latency_ms",
    "tokens",
    "cost_usd",
)


def of_record(record: Record) -> Facts:
    data = encode(record)[0]
    return {
        key: value for key, value in data.items() if key in _SHOWN and isinstance(value, str | int | float)
    }


def of_job(state: JobState) -> Facts:
    return {"tenant": state.tenant, "agent": state.agent, "job_id": state.id, "job_uid": state.uid}
