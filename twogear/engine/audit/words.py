"""Plain words for the codes, calls and figures that the audit keeps."""

import re
from itertools import islice
from typing import Any

from twogear.engine.invisible import exact_json

_WORDS = {
    "source": {
        "system1": "System 1",
        "system2": "LLM",
        "code": "Playbook",
        "human": "Person",
        "external": "Outside agent",
    },
    "call": {
        "ok": "Succeeded",
        "failed": "Failed",
        "unknown": "Outcome unknown",
        "blocked": "Blocked",
        "rejected": "Rejected",
        "expired": "Expired",
        "cancelled": "Not made",
        "waiting": "Waits for approval",
        "running": "Under way",
    },
    "identical": {
        "waiting": "An identical call waits for approval",
        "running": "An identical call is under way",
        "unknown": "An identical call may have been made",
        "done": "An identical call has already been made",
    },
    # A job's hold, or with none its status.
    "stands": {
        "waiting": "Needs a person",
        "timer": "Waits for a time",
        "event": "Waits for an event",
        "children": "Waits for children",
        **dict.fromkeys(
            ("planner_unavailable", "internal_error", "halted", "tool_changed", "same_call_unresolved"),
            "Held",
        ),
    },
    "limit": {"steps": "steps", "tokens": "LLM tokens", "cost_usd": "US dollars", "time": "seconds"},
    "standing": {"shadow": "In shadow", "familiar": "Familiar only"},
    "labeller": {"people": "Given by people", "planner": "The LLM's choices"},
    "order": {"expiry": "Expiring first"},
    "field": {"since": "First day", "until": "Last day", "q": "Search", "goal": "Request"},
    "event": {
        "held": "Times that a job was held",
        "wait_begun": "Waits for a time or an event",
        "event": "Events received",
        "steered": "Messages from users",
        "child_started": "Child jobs started",
        "undo_begun": "Jobs that undid their writes",
        "retried": "Retries of a job",
        "late_result": "Results that came late",
    },
    "kind": {
        "approval": "Approval",
        "question": "Question",
        "escalation": "Needs a decision",
        "unknown_outcome": "Unknown outcome",
        "quarantine": "Suspicious text",
    },
    "origin": {
        "context": "Set by the caller",
        "trusted": "From a trusted result",
        "user": "Written by a person",
        "untrusted": "From an untrusted result",
        "generated": "Written by a model",
    },
    "effect": {"read": "Changes nothing", "idempotent": "Safe to repeat", "once": "Not safe to repeat"},
    "outcome": {
        "approve": "Approved",
        "reject": "Rejected",
        "answer": "Answered",
        "done": "Marked as done",
        "retry": "Sent again",
        "failed": "Marked as not done",
        "expired": "Nobody decided in time",
        "closed": "No longer needed",
    },
    "finding": {
        "done": "The call took effect",
        "not_done": "The call did not take effect",
        "not_yet": "No sign of the call yet",
        "not_found": "The check finds no sign of the call, and keeps looking",
        "cannot_tell": "The check cannot tell",
    },
    "delegation": {
        "accepted": "has the task",
        "progress": "reports",
        "question": "has a question",
        "ended": "has stopped",
    },
    "held": {
        "timer": "It waits for a time to come",
        "event": "It waits for an event",
        "children": "It waits for its child jobs",
        "planner_unavailable": "The LLM cannot be reached. The job goes on when it can",
        "internal_error": "Twogear has met a fault of its own. The job goes on once that is mended",
        "halted": "The kill switch is on",
        "tool_changed": "A tool has changed, and an operator has to accept it",
        "same_call_unresolved": "Another job sent this very call, and its outcome is unknown",
    },
    "why": {
        "sample": "Drawn at random",
        "disputed": "Disputed",
        "rare": "Rare tool",
        "unsure": "System 1 did not act",
    },
    "signal": {
        "tool_failure": "A call failed",
        "schema_violation": "Arguments did not fit",
        "correction": "An approver edited the call",
        "policy_block": "The gate blocked a call",
        "latency_overshoot": "It took too long",
        "override": "An approver rejected the call",
    },
    "alert": {
        "inputs": "Requests have changed",
        "confidence": "Confidence has fallen",
        "escalations": "More is passed on",
        "overrides": "More is overruled",
        "error_bound": "System 1 has handed work back",
        "outdated": "The model is out of date",
    },
    "timed": {"system1": "System 1", "system2": "LLM", "tool": "Tools", "job": "Whole job, without waits"},
    "reason": {
        # Why System 1 did not act.
        "shadow_mode": "System 1 only shadows",
        "system1_off": "System 1 is off for this agent",
        "system1_halted": "System 1 is switched off",
        "system1_error": "System 1 failed",
        "system1_overloaded": "System 1 had too much to do",
        "decision_worker_unavailable": "No decision worker answered",
        "latency_budget": "System 1 took too long",
        "remote_unavailable": "The remote model did not answer",
        "remote_invalid": "The remote model's answer was unusable",
        "remote_over_budget": "The job's budget leaves no room for the remote model",
        "outage_cap": "System 1 is down, and the LLM has stood in as often as it may this hour",
        "uncertified": "Nothing shows yet that System 1 may take this call",
        "unfamiliar": "The request is not worded like any that System 1 knows",
        "sampled": "It was drawn at random, as a routine check on System 1",
        "user_message": "The user has sent a new message",
        "text_too_long": "The request is too long for System 1",
        "stale_model": "The model does not fit today's tools",
        "follow_up_step": "System 1 does not know what should follow the last call",
        "no_matching_tool": "No tool seems to fit the request",
        "low_confidence": "System 1 is not sure enough",
        "ambiguous_intent": "The request could mean more than one thing",
        "not_a_request": "The text does not plainly ask for this change",
        "missing_argument": "A value for the call is missing",
        "ambiguous_argument": "More than one value would fit the call",
        "invalid_argument": "A value does not fit the tool",
        "unbound_value": "The request gives a value that the call would ignore",
        "nothing_to_call": "There is nothing more to call",
        "instruction_text": "Some text seems to give the agent instructions",
        "unsure_choice": "System 1 could not tell which one is meant",
        "policy_rule": "A policy rule applies",
        "released_from_quarantine": "A person released the job",
        "user_answered": "A person has answered",
        "planner_asked": "The LLM needs to know this to go on",
        "harness_asked": "The remote agent needs to know this to go on",
        "blocked": "The gate blocked the last call",
        # Why a playbook stopped.
        "unexpected_result": "A result is not what the playbook expects",
        "postcondition_failed": "The playbook's last check failed",
        "invalid_result": "The playbook's result does not have the form that it should",
        "call_failed": "A call failed",
        "call_refused": "A call was refused",
        "no_candidates": "There is nothing to choose from",
        "too_many_items": "The list is too long",
        "missing_value": "A value is missing",
        "condition_error": "A condition could not be judged",
        "needs_writing": "Some text has to be written, and there is no LLM",
        "unwritten_value": "The LLM wrote no text",
        # Why a job ended.
        "budget_steps": "It used up its steps",
        "budget_tokens": "It used up its tokens",
        "budget_cost": "It reached its limit on cost",
        "budget_time": "It ran out of time",
        "repeated_call": "The same call came up again",
        "repeated_refusals": "Too many of its calls were refused",
        "malformed_replies": "Too many of the LLM's replies were unusable",
        "rejected": "A person said no",
        "approval_expired": "Nobody approved in time",
        "quarantined": "A person stopped it for its suspicious text",
        "planner_error": "The LLM's provider failed",
        "cancelled": "A person cancelled it",
        "parent_cancelled": "Its parent job was cancelled",
        "superseded": "A newer request in its conversation took its place",
        "workflow_terminated": "It was terminated in Temporal",
        "workflow_cancelled": "It was cancelled in Temporal",
        "internal_error": "Twogear itself failed",
    },
}


def say(code: str | None, topic: str) -> str:
    """A code that a later release adds is still shown, if less well."""
    name = (code or "").removeprefix("playbook_") if topic == "reason" else code or ""
    return _WORDS.get(topic, {}).get(name) or (code or "").replace("_", " ").capitalize()


def limit_of(stop_reason: str | None) -> str | None:
    """The key of the budget that a job has used up."""
    limits = {
        "budget_steps": "steps",
        "budget_tokens": "tokens",
        "budget_cost": "cost_usd",
        "budget_time": "time",
    }
    return limits.get(stop_reason or "")


_TYPES = {"integer": "a whole number", "number": "a number", "string": "text", "boolean": "true or false"}
_REWORDINGS: list[tuple[str, Any]] = [
    (
        r"The key '.*' may not (.*)\. Use a key with the role '(.*)'\.",
        r"You may not \1. That needs the role \2.",
    ),
    (r"The key '.*' can only (read|make calls).*", r"Your key can only \1."),
    (
        r"\bitem_[0-9a-f]+ is already decided .*",
        "Someone else has just decided this, so your answer changed nothing.",
    ),
    (r"(?<=decide )item_[0-9a-f]+", "this item"),
    (r", or give the tool `approval.*", "."),
    (r"(is not as expected|does not hold) \(`.*?`\)(?=\.)", r"\1"),
    (r"(a condition could not be judged): [^\n]*", r"\1."),
    (r"the rule `.*` applies", "a policy rule applies"),
    (r"the rule `.*` failed: .*", "a policy rule could not be judged, so the call is blocked"),
    (
        r"""is not of type ['"](\w+)['"]""",
        lambda found: f"is not {_TYPES.get(found[1], 'of the right kind')}",
    ),
    (r"""is not of types ("\w+",? ?)+""", "is not of the right kind"),
    (r"""does not match (['"]).*\1""", "is not in the form that the tool takes"),
    (r"is not valid under any of the (given schemas|schemas listed in the '\w+' keyword)", "does not fit"),
    (r"""['"]([^'"]*)['"] is a required property""", r"\1 is missing"),
]


def plain(message: str) -> str:
    """One of Twogear's messages, for someone who has no terminal and reads neither CEL nor JSON Schema."""
    message = message[:2000]
    for pattern, wording in _REWORDINGS:
        message = re.sub(pattern, wording, message, flags=re.S)
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", message)
    kept = [each for each in sentences if not re.search(r"`twogear |(?<!\S)--[a-z]|TWOGEAR_", each)]
    return " ".join(kept) or "This needs the help of whoever runs Twogear."


def _name(name: str) -> str:
    return name if name.isidentifier() and name.isascii() else exact_json(name)


def call_text(tool: str | None, args: dict[str, Any] | None) -> str:
    return (
        f"{tool}({', '.join(f'{_name(name)}={exact_json(value)}' for name, value in (args or {}).items())})"
    )


def pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{_name(name)}: {exact_json(value)}" for name, value in fields.items())


def gist(value: Any, depth: int = 2) -> str:
    """A result as a line to skim. Unlike a call's arguments, it need not be exact."""
    if isinstance(value, dict | list) and not depth:
        return count(len(value), "item" if isinstance(value, list) else "field")
    if isinstance(value, dict):
        given = ((name, part) for name, part in islice(value.items(), 40) if part not in (None, "", [], {}))
        return ", ".join(f"{name.replace('_', ' ')}: {gist(part, depth - 1)}" for name, part in given)
    if isinstance(value, list):
        is_flat = len(value) <= 5 and not any(isinstance(part, dict | list) for part in value)
        return "; ".join(map(gist, value)) if is_flat else gist(value, 0)
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def usd(amount: float) -> str:
    if amount >= 1:
        return f"${amount:,.2f}"
    if 0 < amount < 1e-6:
        return "under $0.000001"
    whole, _, digits = f"{amount:.6f}".partition(".")
    return f"${whole}.{digits.rstrip('0').ljust(2, '0')}" if amount else "$0"


def percent(share: float) -> str:
    """Never rounded to a certainty that it is not."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share * 100:.1f}".removesuffix(".0") + "%"


def duration(ms: float) -> str:
    for unit, size in (("days", 86_400_000), ("h", 3_600_000), ("min", 60_000)):
        if ms >= 2 * size:
            return f"{int(ms // size)} {unit}"
    return f"{ms / 1000:.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"


def cost(amount: float | None, tokens: int, unpriced_tokens: int) -> str:
    """A cost that is not known is never shown as nothing. Release 0.1 did not record which costs those were."""
    if unpriced_tokens or amount is None:
        return f"over {usd(amount)}" if amount else "cost unknown"
    return "no cost on record" if tokens and not amount else usd(amount)
