"""Records, items and jobs as lines in a terminal, with the commands that act on them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from twogear.cli.terminal import one_line, say, say_json, tell
from twogear.engine.audit import words
from twogear.engine.audit.words import call_text as call_text

if TYPE_CHECKING:
    from twogear.schemas.api import AuditRecord, Item, Job

_WIDTH = 280
_ADVICE = {
    "shadow_mode": "`twogear learning` says what it still needs",
    "system1_halted": "`twogear resume --system1` brings it back",
    "system1_error": "See the worker's log",
    "decision_worker_unavailable": "Start `twogear worker --decisions`",
    "latency_budget": "The limit is `system1.latency_budget_ms`",
    "halted": "`twogear resume`, with the options that `halt` was given, lifts it",
    "tool_changed": "`twogear catalog show` has the difference",
    "same_call_unresolved": "See `twogear inbox`",
    "planner_unavailable": "`twogear doctor` tries it",
    "internal_error": "See the worker's log",
}
_REMEDIES = {
    "approval": "twogear approve {0}   or   twogear reject {0}",
    "quarantine": "twogear approve {0} to release it   or   twogear reject {0}",
    "question": "twogear answer {0} TEXT",
    "escalation": "twogear answer {0} TEXT   or   twogear answer {0} --tool NAME --args JSON",
    "unknown_outcome": "twogear resolve {0} --done | --retry | --failed (nothing happened)",
}


def _advised(text: str, code: str | None) -> str:
    return f"{text}. {_ADVICE[code]}" if code in _ADVICE else text


def record_lines(stored: "AuditRecord") -> Iterator[str]:
    # Most commands show no record, and the types are slow to import.
    from twogear.engine.audit.describe import describe, unreadable
    from twogear.engine.job import records
    from twogear.engine.job.encoding import Unreadable, decode

    try:
        record = decode(stored.kind, stored.data, stored.content)
        said = describe(record)
    except Unreadable:
        record, said = None, unreadable(stored.kind)
    # What waits and how the job ended are in its summary, and a result is in the answer.
    if said.routine or isinstance(record, records.Asked | records.Ended):
        return
    note = record.message if isinstance(record, records.Judged) else said.note
    quote = None if said.tone == "good" else said.quote
    until = f"until {said.until.astimezone():%Y-%m-%d %H:%M:%S %Z}" if said.until else None
    title = " ".join(filter(None, [said.title, "; ".join(said.calls), said.job, until]))
    detail = ": ".join(filter(None, [title, note, quote]))
    figures = f"  [{', '.join(said.figures)}]" if said.figures else ""
    yield f"{said.who:>9}  {_advised(one_line(detail, _WIDTH), said.code)}{figures}"


def tell_record(record: "AuditRecord") -> None:
    for line in record_lines(record):
        tell(line)


def _indented(text: str) -> str:
    return text.replace("\n", "\n  | ")


def item_lines(item: "Item") -> Iterator[str]:
    yield f"{item.id}  {item.kind.replace('_', ' ')} for job {item.job}"
    if item.summary:
        yield f"  does     {_indented(item.summary)}"
    if item.tool:
        # In full: a person must see all that they decide on.
        yield f"  call     {call_text(item.tool, item.args)}"
    if item.origin:
        yield f"  origin   {one_line(', '.join(f'{name}: {origin}' for name, origin in item.origin.items()), 400)}"
    if item.goal:
        yield f"  request  {one_line(item.goal, 400)}"
    yield f"  {'asks' if item.kind == 'question' else 'why':<7}  {_indented(item.message or item.reason or '')}"
    if item.kind == "unknown_outcome" and item.reason == "error":
        yield f"  hint     If this error always means that nothing changed, add it to `harmless_errors` of {item.tool}."
    if item.candidates:
        yield f"  guesses  {', '.join(f'{each.tool} {each.probability:.0%}' for each in item.candidates[:3])}"
    for twin in item.identical[1:]:  # The message names the first.
        yield f"  warning  {words.say(twin.state, 'identical')}, in job {twin.job}"
    if item.count > 1:
        yield f"  quorum   {len(item.approved_by)} of {item.count}  {', '.join(item.approved_by)}".rstrip()
    if item.role:
        yield f"  role     {item.role}"
    if item.expires_at:
        yield f"  expires  {item.expires_at.astimezone():%Y-%m-%d %H:%M %Z}"
    yield f"  next     {_REMEDIES[item.kind].format(item.id)}"


def summary_lines(job: "Job") -> Iterator[str]:
    usage = job.usage
    why = f" ({job.stop_reason})" if job.stop_reason and job.stop_reason != job.status else ""
    steps, spent = (
        words.count(usage.steps, "step"),
        words.cost(usage.cost_usd, usage.tokens, usage.unpriced_tokens),
    )
    yield f"{job.status:>9}  {steps}, {usage.tokens:,} LLM tokens, {spent}{why}"
    if job.error:
        yield _indented(job.error)
    if job.held:
        yield f"Held: {_advised(words.say(job.held, 'held'), job.held)}."
    for how, writes in (("Undone", job.undone), ("Not undone, and still in effect", job.not_undone)):
        if writes:
            yield f"{how}: {', '.join(f'{each.tool} (step {each.step})' for each in writes)}."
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
