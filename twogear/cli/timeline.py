"""A job's records, as lines for people: who decided, how sure, how long, what it cost."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from twogear.cli.terminal import one_line, say, say_json, tell
from twogear.engine.invisible import exact_json

if TYPE_CHECKING:
    from twogear.schemas.api import AuditRecord, Item, Job

_WHO = {"system1": "System 1", "system2": "System 2", "human": "person", "code": "code"}
_WIDTH = 140

_WHY_NOT_SYSTEM1 = {
    "shadow_mode": "it only shadows, for want of examples, by `system1.mode` or after an alert; see `twogear learning`",
    "system1_off": "`system1.mode` is off",
    "system1_halted": "it is switched off; `twogear resume --system1` brings it back",
    "system1_error": "it failed; see the worker's log",
    "decision_worker_unavailable": "no `twogear worker --decisions` answered",
    "latency_budget": "it took longer than `system1.latency_budget_ms`",
    "uncertified": "there are too few examples to bound its error, so it takes only low-risk calls",
}
_WHY_HELD = {
    "halted": "the kill switch is on. `twogear resume`, with the options that `halt` was given, lifts it",
    "tool_changed": "a tool is not as it was pinned. `twogear catalog show` has the difference",
    "same_call_unresolved": "another job sent this very call, and its outcome is unknown. See `twogear inbox`",
}
_REMEDIES = {
    "approval": "twogear approve {0}   or   twogear reject {0}",
    "quarantine": "twogear approve {0} to release it   or   twogear reject {0}",
    "question": "twogear answer {0} TEXT",
    "escalation": "twogear answer {0} TEXT   or   twogear answer {0} --tool NAME --args JSON",
    "unknown_outcome": "twogear resolve {0} --done | --retry | --failed",
}


def call_text(tool: str | None, args: dict[str, Any] | None) -> str:
    def plain(name: str) -> str:
        return name if name.isidentifier() and name.isascii() else exact_json(name)

    shown = (f"{plain(name)}={exact_json(value)}" for name, value in (args or {}).items())
    return f"{tool}({', '.join(shown)})"


def _usd(amount: float) -> str:
    return f"${amount:.6f}".rstrip("0").rstrip(".")


def _ms(data: dict[str, Any]) -> str:
    return f"{data.get('latency_ms', 0):,.0f} ms"


def _decision(data: dict[str, Any], content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    who, figures = _WHO[data["source"]], f"{_ms(data)}, {_usd(data['cost_usd'])}"
    if data["source"] == "system1":
        uncertified = (
            ", uncertified" if data["output"] in ("calls", "value") and not data["certified"] else ""
        )
        figures = f"{data['confidence']:.1%} sure{uncertified}, {figures}"
    elif data["source"] == "system2":
        figures = f"{data['tokens']:,} tokens, {figures}"
    elif data["source"] == "human":
        figures = data["by"]
    elif "playbook" in data:
        figures = data["playbook"]
    if data["output"] == "value":
        what = f"supplies {exact_json(content.get('value'))}"
    elif data["output"] in ("calls", "step"):
        what = (
            "; ".join(call_text(call["tool"], call["args"]) for call in content.get("calls", ())) or "a call"
        )
    elif data["output"] in ("escalate", "doubt"):
        reason = data["escalation_reason"]
        what = f"escalates, {reason}" + (
            f": {_WHY_NOT_SYSTEM1[reason]}" if reason in _WHY_NOT_SYSTEM1 else ""
        )
    else:
        what = (
            "final answer" if data["output"] == "answer" else f"malformed reply: {content.get('problem', '')}"
        )
    yield who, f"{one_line(what, _WIDTH)}  [{figures}]"


def _lines(kind: str, data: dict[str, Any], content: dict[str, Any]) -> Iterator[tuple[str, str]]:
    error = one_line(content.get("error") or "", _WIDTH * 2)
    match kind:
        case "started":
            yield "job", data["job"]
        case "decision":
            yield from _decision(data, content)
        case "verdict":
            verdict = {"allow": "allows", "block": "blocks", "approval": "holds", "escalate": "escalates"}[
                data["outcome"]
            ]
            why = content.get("message") or ("" if data["reason"] == "within_policy" else data["reason"])
            yield "gate", one_line(f"{verdict} step {data['step']}" + (f": {why}" if why else ""), _WIDTH * 2)
        case "claimed" if data["cost_usd"] or data["attempt"] > 1:
            yield "tool", f"{data['tool']}, attempt {data['attempt']}  [{_usd(data['cost_usd'])}]"
        case "result":
            outcome = {"retry": "will be tried again", "unknown": "outcome unknown"}.get(
                data["outcome"], data["outcome"]
            )
            detail = error or content.get("note")
            yield (
                "tool",
                f"{data['tool']} {outcome}{f': {detail}' if detail else ''}  [{data.get('settled_by', _ms(data))}]",
            )
        case "delegated" if data["event"] == "progress":
            yield "tool", one_line(f"{data['tool']}: {content.get('text', '')}", _WIDTH)
        case "delegated" if data.get("tokens"):
            yield "tool", f"{data['tool']} used {data['tokens']:,} tokens  [{_usd(data['cost_usd'])}]"
        case "checked":
            yield "check", data["finding"].replace("_", " ") + (f": {error}" if error else "")
        case "llm_failed":
            yield (
                "System 2",
                f"request failed: {error or data['cause']}  [{_ms(data)}, {_usd(data['cost_usd'])}]",
            )
        case "answered" if data["kind"] != "escalation" or data["action"] == "reject":
            yield "person", f"{data['action']}{', edited' if data.get('edited') else ''}  [{data['by']}]"
        case "playbook_ended" if data["outcome"] == "handed_over":
            yield "code", f"{data['playbook']} hands over, {data['reason']}"
        case "playbook_ended":
            yield "code", f"{data['playbook']} is done" + (", and verified" if data["verified"] else "")
        case "expired":
            yield "inbox", "the approval request expired"
        case "held":
            yield "held", _WHY_HELD[data["reason"]]
        case "cancel_requested":
            yield "person", f"cancel  [{data['by'] or 'in Temporal'}]"


def record_lines(record: "AuditRecord") -> Iterator[str]:
    return (f"{who:>9}  {what}" for who, what in _lines(record.kind, record.data, record.content or {}))


def tell_record(record: "AuditRecord") -> None:
    for line in record_lines(record):
        tell(line)


def _indented(text: str) -> str:
    return text.replace("\n", "\n  | ")


def item_lines(item: "Item") -> Iterator[str]:
    yield f"{item.id}  {item.kind.replace('_', ' ')} for job {item.job}"
    if item.tool:
        # In full: a person must see all that they decide on.
        yield f"  call     {call_text(item.tool, item.args)}"
    if item.origin:
        yield f"  origin   {one_line(', '.join(f'{name}: {origin}' for name, origin in item.origin.items()), 400)}"
    if item.goal:
        yield f"  request  {one_line(item.goal, 400)}"
    yield f"  {'asks' if item.kind == 'question' else 'why':<7}  {_indented(item.message or item.reason or '')}"
    if item.candidates:
        yield f"  guesses  {', '.join(f'{each.tool} {each.probability:.0%}' for each in item.candidates[:3])}"
    if item.role:
        yield f"  role     {item.role}"
    if item.expires_at:
        yield f"  expires  {item.expires_at.astimezone():%Y-%m-%d %H:%M %Z}"
    yield f"  next     {_REMEDIES[item.kind].format(item.id)}"


def summary_lines(job: "Job") -> Iterator[str]:
    usage = job.usage
    why = f" ({job.stop_reason})" if job.stop_reason and job.stop_reason != job.status else ""
    steps = f"{usage.steps} step{'' if usage.steps == 1 else 's'}"
    yield f"{job.status:>9}  {steps}, {usage.tokens:,} LLM tokens, {_usd(usage.cost_usd)}{why}"
    if job.error:
        yield _indented(job.error)
    if job.held:
        yield f"Held: {_WHY_HELD.get(job.held, job.held)}."
    if job.unresolved_step:
        yield f"Step {job.unresolved_step} may or may not have taken effect. Check it by hand."
    for item in job.pending:
        yield from item_lines(item)


def report(job: "Job", as_json: bool) -> None:
    """A completed job's result is its output. Any other job's is where it stands."""
    if as_json:
        say_json(job)
        return
    for line in summary_lines(job):
        (tell if job.status == "completed" else say)(line)
    if job.output is not None:
        say(job.output)
