"""Records, items and jobs as lines in a terminal, with the commands that act on them."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from twogear.cli.terminal import one_line, say, say_json, tell
from twogear.engine.audit import words
from twogear.engine.audit.words import call_text as call_text
from twogear.engine.canonical import loads
from twogear.engine.invisible import exact_json

if TYPE_CHECKING:
    from twogear.engine.audit.describe import Description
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


def record_lines(*history: "AuditRecord") -> Iterator[str]:
    # Most commands show no record, and the types are slow to import.
    from twogear.engine.audit.describe import Outage, describe, unreadable
    from twogear.engine.job import records
    from twogear.engine.job.encoding import Unreadable, decode

    outage = Outage()
    last_retry = max((each.seq for each in history if each.kind == records.Retried.KIND), default=0)
    for stored in history:
        try:
            record = decode(stored.kind, stored.data, stored.content)
        except Unreadable:
            yield _line(unreadable(stored.kind))
            continue
        said = describe(record)
        if isinstance(record, records.Judged):
            said = replace(said, note=record.message)
        # What waits and how the job ended in the end are in its summary.
        in_summary = isinstance(record, records.Ended) and stored.seq > last_retry
        if not (
            outage.is_repeated_by(record) or said.routine or in_summary or isinstance(record, records.Asked)
        ):
            yield _line(said)


def _line(said: "Description") -> str:
    quote = None if said.tone == "good" else said.quote and said.quote.replace("\n", "; ")
    until = f"until {said.until.astimezone():%Y-%m-%d %H:%M:%S %Z}" if said.until else None
    title = " ".join(filter(None, [said.title, "; ".join(said.calls), said.job, until]))
    detail = ": ".join(filter(None, [title, said.note, quote]))
    figures = f"  [{', '.join(said.figures)}]" if said.figures else ""
    who = "Outside" if said.source == "external" else said.who
    return f"{who:>9}  {_advised(one_line(detail, _WIDTH), said.code)}{figures}"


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
    why = [words.say(item.reason, "reason")] if item.kind == "escalation" or not item.message else []
    why += [item.message] if item.message else []
    yield f"  {'asks' if item.kind == 'question' else 'why':<7}  {_indented('. '.join(why))}"
    if item.kind == "unknown_outcome" and item.reason == "error":
        yield f"  hint     If this error always means that nothing changed, add it to `harmless_errors` of {item.tool}."
    likely = [each for each in item.candidates or () if each.probability >= 0.01]
    if likely and item.kind == "escalation":
        yield f"  guesses  {', '.join(f'{each.tool} {each.probability:.0%}' for each in likely[:3])}"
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
        if writes and not job.error:  # The error lists them too, until it is erased.
            yield f"{how}: {', '.join(f'{each.tool} (step {each.step})' for each in writes)}."
    if job.unresolved_step:
        yield f"Step {job.unresolved_step} may or may not have taken effect. Check it by hand."
    if job.status == "stopped" and (limit := words.limit_of(job.stop_reason)):
        yield f"To go on with a higher limit: twogear retry {shlex.quote(job.id)} --budget {limit}=N"
    for item in job.pending:
        yield from item_lines(item)


def _outcome_lines(job: "Job") -> Iterator[str]:
    """The typed result comes last, so that `tail -1` gives JSON."""
    if job.output is not None:
        yield job.output
    if job.result is not None and job.result != job.output and not _holds(job.output, job.result):
        yield exact_json(job.result)


def _holds(output: str | None, result: object) -> bool:
    try:
        return bool(loads(output or "") == result)
    except (ValueError, RecursionError):
        return False


def job_lines(job: "Job", history: Iterable["AuditRecord"]) -> Iterator[str]:
    yield job.goal or "(erased)"
    if job.parent:
        yield f"A child of the job {job.parent}."
    if job.session:
        yield f"A call of the session {job.session}."
    yield from record_lines(*history)
    if job.children:
        yield f"{'Children':>9}  {one_line(f'{len(job.children):,}: ' + ', '.join(job.children), _WIDTH)}"
    yield from summary_lines(job)
    yield from _outcome_lines(job)


def report(job: "Job", as_json: bool) -> None:
    """A completed job's result is its output. Any other job's is where it stands."""
    if as_json:
        say_json(job)
        return
    for line in summary_lines(job):
        (tell if job.status == "completed" else say)(line)
    for line in _outcome_lines(job):
        say(line)
