"""A job's records, as steps that a person can read."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from twogear.api.console.text import count, cut, duration, percent, usd
from twogear.api.console.words import say
from twogear.engine.audit.chain import Link
from twogear.engine.canonical import loads
from twogear.engine.invisible import exact_json
from twogear.engine.templates import as_text

LARGEST_CONTENT = 256 * 2**10
"""Larger contents are left in the database. The signed export has them."""
_SHOWN_CHARACTERS = 600
_CANDIDATES = 5
_VERDICTS = {
    "allow": ("Allowed", "good"),
    "approval": ("Held for approval", "warn"),
    "escalate": ("Passed on", ""),
    "block": ("Blocked", "bad"),
}
_RESULTS = {
    "ok": ("succeeded", "good"),
    "failed": ("failed", "bad"),
    "retry": ("gave no answer, and is tried again", "warn"),
    "unknown": ("may or may not have taken effect", "bad"),
}
_ENDINGS = {"code": "by the agent's own reply", "system2": "by the LLM", "human": "by a person"}


@dataclass
class Step:
    who: str
    title: str
    tone: str = ""
    source: str = ""
    """Set if this is a decision."""
    calls: list[str] = field(default_factory=list)
    note: str | None = None
    """Twogear's own words."""
    quote: str | None = None
    """A user's, a tool's or an LLM's."""
    candidates: list[tuple[str, float]] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    routine: bool = False
    """Bookkeeping, which is shown only with the raw records."""


@dataclass(frozen=True)
class Entry:
    link: Link
    content: dict[str, Any]
    step: Step

    @property
    def is_news(self) -> bool:
        """To someone who decides an item. A call's result implies that a playbook made it and the gate let it."""
        kind, data = self.link.kind, self.link.data
        implied = data.get("output") == "step" or (kind == "verdict" and data.get("outcome") != "block")
        return not (self.step.routine or implied or kind in ("started", "asked"))


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(
        f"{name if name.isidentifier() else exact_json(name)}: {exact_json(value)}"
        for name, value in fields.items()
    )


def call_text(tool: str | None, args: dict[str, Any] | None) -> str:
    return cut(f"{tool}({_pairs(args or {})})", _SHOWN_CHARACTERS)


def _decision(data: dict[str, Any], content: dict[str, Any], options: list[list[str]]) -> Step:
    source, output = data["source"], data["output"]
    step = Step(say(source, "source"), "", source=source)
    if output in ("calls", "step"):
        step.calls = [call_text(call["tool"], call["args"]) for call in content.get("calls", ())]
        step.title = "Proposed" if step.calls else f"Proposed {data.get('tool') or 'a call'}"
    elif output == "value":
        step.title = "Wrote a value" if source == "system2" else "Chose"
        step.calls = [cut(exact_json(content["value"]), _SHOWN_CHARACTERS)] if "value" in content else []
    elif output == "answer":
        step.title, step.quote = "Gave the final answer", content.get("answer")
    elif output == "malformed":
        step.title, step.tone, step.quote = "Gave an unusable reply", "bad", content.get("problem")
    elif data.get("screening") and data["to"] == "system2":
        step.title, step.routine = "Screened the new text for instructions", True
    else:
        step.title, step.note = "Passed on", say(data["escalation_reason"], "reason")
        step.routine = data["escalation_reason"] == "system1_off"
    step.candidates = [(each["tool"], each["probability"]) for each in data.get("candidates", ())]
    if shares := data.get("probabilities"):
        names = [texts[0] for texts in options] or [f"Option {place + 1}" for place in range(len(shares))]
        step.candidates = sorted(zip(names, shares, strict=False), key=lambda pair: -pair[1])[:_CANDIDATES]
    if source == "system1" and output in ("calls", "value"):
        step.figures = [
            f"{percent(data['confidence'])} sure",
            *([] if data["certified"] else ["uncertified"]),
        ]
    elif source != "system1":
        step.figures = [data[name] for name in ("by", "playbook") if name in data]
    step.figures += ["remote model"] if data.get("tier") == "remote" else []
    return step


def _answered(data: dict[str, Any], content: dict[str, Any]) -> Step:
    title = f"{say(data['action'], 'outcome')}{' with changes' if data.get('edited') else ''} by {data['by']}"
    said = "\n".join(content[name] for name in ("text", "reason") if name in content)
    step = Step("Person", title, "bad" if data["action"] == "reject" else "", "human", quote=said)
    if data.get("edited") and data["digest"] is None:
        step.title, step.note = f"Edited by {data['by']}", "A second person has to approve the edit"
    step.calls = [cut(_pairs(content["args"]), _SHOWN_CHARACTERS)] if "args" in content else []
    return step


def _ended(data: dict[str, Any], content: dict[str, Any]) -> Step:
    if data["status"] == "completed":
        title = f"Completed {_ENDINGS.get(data['completed_by'], '')}{', and verified' if data['verified'] else ''}"
        return Step("Job", title, "good", quote=content.get("output"))
    why = say(data["stop_reason"], "reason")
    return Step("Job", say(data["status"], "status"), "bad", note=why, quote=content.get("error"))


def _step(kind: str, data: dict[str, Any], content: dict[str, Any], options: list[list[str]]) -> Step:
    match kind:
        case "started":
            return Step("Job", f"Started by {data['by']}")
        case "decision":
            return _decision(data, content, options)
        case "verdict":
            verb, tone = _VERDICTS[data["outcome"]]
            plain = data["reason"] in ("within_policy", "approved")
            note = None if plain else content.get("message") or say(data["reason"], "reason")
            return Step("Gate", f"{verb}: {data['tool'] or 'an unknown tool'}", tone, note=note)
        case "result":
            outcome, tone = _RESULTS[data["outcome"]]
            by = {"check": ", as its check found", "human": ", as a person found"}.get(
                data.get("settled_by", "")
            )
            result = content.get("result")
            said = (
                _pairs(result) if isinstance(result, dict) else content.get("error") or content.get("excerpt")
            )
            return Step(
                "Tool", f"{data['tool']} {outcome}{by or ''}", tone, note=content.get("note"), quote=said
            )
        case "claimed":
            title = f"Calling {data['tool']}, attempt {data['attempt']}"
            return Step("Tool", title, routine=data["attempt"] == 1 and not data["cost_usd"])
        case "delegated":
            title = f"{data['tool']} {say(data['event'], 'delegation')}"
            return Step("Tool", title, quote=content.get("text"), routine=data["event"] == "question")
        case "asked":
            question = content.get("message") if data["kind"] == "question" else None
            title = f"Sent to the inbox: {say(data['kind'], 'kind').lower()}"
            return Step("Job", title, quote=question, routine=data["kind"] == "approval")
        case "answered":
            return _answered(data, content)
        case "expired":
            return Step("Job", say("expired", "outcome"), "bad")
        case "held":
            return Step("Job", "Held", "warn", note=say(data["reason"], "held"))
        case "checking":
            return Step("Check", "Looking", calls=[call_text(data["tool"], content.get("args"))])
        case "checked":
            return Step("Check", say(data["finding"], "finding"), quote=content.get("error"))
        case "llm_failed":
            return Step("LLM", "The request failed", "bad", quote=content.get("error") or data["cause"])
        case "playbook_ended" if data["outcome"] == "handed_over":
            return Step(
                "Playbook", f"{data['playbook']} handed over", "warn", note=say(data["reason"], "reason")
            )
        case "playbook_ended":
            return Step("Playbook", f"{data['playbook']} is done")
        case "cancel_requested":
            return Step("Person", f"Cancelled by {data['by'] or 'someone in Temporal'}", source="human")
        case "ended":
            return _ended(data, content)
        case "pinned":
            return Step("Job", f"Runs under agent version {data['agent_version']}", routine=True)
        case "llm_reserved":
            return Step("LLM", "Set aside the most that a request can cost", routine=True)
        case "rejudged":
            return Step("Gate", "Judges the call again, since its terms have changed")
        case "loop_begun" | "step_skipped" | "value_needed":
            return Step("Playbook", say(kind, "record"), routine=True)
    return Step("Job", say(kind, "record"))


def _figures(data: dict[str, Any]) -> Iterable[str]:
    if data.get("tokens"):
        yield count(data["tokens"], "token")
    if data.get("latency_ms"):
        yield duration(data["latency_ms"])
    if data.get("cost_usd"):
        yield usd(data["cost_usd"])


def entries(links: Iterable[Link]) -> list[Entry]:
    found: list[Entry] = []
    options: list[list[str]] = []
    for link in links:
        content: dict[str, Any] = {}
        # A record that was tampered with is when an auditor most needs the page.
        step = Step("Job", f"A record of the kind {link.kind} that cannot be read", "bad")
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            content = dict(loads(link.content or "{}"))
            options = content.get("options", []) if link.kind == "value_needed" else options
            step = _step(link.kind, link.data, content, options)
            step.figures += _figures(link.data)
            step.quote = cut(as_text(step.quote), _SHOWN_CHARACTERS) if step.quote else None
        found.append(Entry(link, content, step))
    return found
