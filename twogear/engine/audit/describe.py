"""What each record of a job says, in plain words. The terminal and the console only lay this out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from twogear.engine.audit.chain import Link
from twogear.engine.audit.words import call_text, cost, count, duration, gist, pairs, percent, plain, say
from twogear.engine.invisible import exact_json
from twogear.engine.job import records as r
from twogear.engine.job.encoding import Record, Unreadable

Tone = Literal["", "good", "warn", "bad"]

_CANDIDATES = 5
_LEAST_LIKELY = 0.001
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "allow": ("Allowed {}", "good"),
    "approval": ("Held {} for approval", "warn"),
    "escalate": ("Passed {} on", ""),
    "block": ("Blocked {}", "bad"),
}
_PURPOSES = {
    None: "Proposed",
    "preview": "Looks up what the call would do, with",
    "recheck": "Reads again, after the wait,",
    "undo": "Undoes a write with",
}
_SURPRISES = {
    None: None,
    "repeated": "Another attempt took effect too, so it has happened twice. Put it right in the other system",
    "thought_failed": "The job went on as if it had not. Check the other system",
}
_RESULTS: dict[str, tuple[str, Tone]] = {
    "ok": ("succeeded", "good"),
    "failed": ("failed", "bad"),
    "retry": ("gave no answer, and is tried again", "warn"),
    "unknown": ("may or may not have taken effect", "bad"),
}


@dataclass(frozen=True)
class Description:
    who: str
    title: str
    tone: Tone = ""
    source: str = ""
    """Set if this is a decision."""
    calls: list[str] = field(default_factory=list)
    note: str | None = None
    """Twogear's own words."""
    quote: str | None = None
    """A user's, a tool's or an LLM's."""
    code: str | None = None
    """The reason as it is on record, for those who look it up."""
    candidates: list[tuple[str, float]] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    until: datetime | None = None
    """The end of a wait."""
    job: str | None = None
    """Another job that this is about."""
    routine: bool = False
    """Bookkeeping, which is shown only with the raw records."""


@dataclass(frozen=True)
class Entry:
    link: Link
    record: Record | None
    """None if it cannot be read."""
    says: Description


def _decision(it: r.Decided, options: list[list[str]]) -> Description:
    said = Description(say(it.source, "source"), "", source=it.source)
    match it.output:
        case "calls" | "step":
            calls = [call_text(call.tool, call.args) for call in it.calls]
            verb = _PURPOSES[it.purpose]
            said = replace(said, title=verb if calls else f"{verb} {it.tool or 'a call'}", calls=calls)
            said = replace(said, who="Job", source="") if it.purpose else said
        case "value":
            value = [] if it.value is None else [exact_json(it.value)]
            said = replace(said, title="Wrote" if it.source == "system2" else "Chose", calls=value)
        case "answer":
            said = replace(said, title="Gave the final answer")
        case "malformed":
            said = replace(said, title="Gave an unusable reply", tone="bad", quote=it.problem)
        case _ if it.screening and it.to == "system2":
            said = replace(said, title="Screened the new text for instructions", routine=True)
        case _:
            why = it.escalation_reason
            said = replace(
                said, title="Passed on", note=say(why, "reason"), code=why, routine=why == "system1_off"
            )
    candidates = [(each.tool, each.probability) for each in it.candidates or ()]
    if shares := it.probabilities:
        names = [texts[0] for texts in options] or [f"Option {place + 1}" for place in range(len(shares))]
        candidates = sorted(zip(names, shares, strict=False), key=lambda pair: -pair[1])[:_CANDIDATES]
    figures = [it.by, it.playbook, "remote model" if it.tier == "remote" else None]
    if it.source == "system1" and it.output in ("calls", "value"):
        basis = it.assurance or ("certified" if it.certified else "uncertified")
        figures = [f"{percent(it.confidence)} sure", basis, figures[-1]]
    likely = [each for each in candidates if each[1] >= _LEAST_LIKELY]
    return replace(said, candidates=likely, figures=list(filter(None, figures)))


def _verdict(it: r.Judged) -> Description:
    title, tone = _VERDICTS[it.outcome]
    note = None if it.outcome == "allow" else plain(it.message) if it.message else say(it.reason, "reason")
    return Description("Gate", title.format(it.tool or "an unknown tool"), tone, note=note, code=it.reason)


def _result(it: r.CallResult) -> Description:
    outcome, tone = _RESULTS[it.outcome]
    if it.unfinished:
        outcome, tone = "stopped before it had finished", "warn"
    how = {"check": ", as its check found", "human": ", as a person found", None: ""}[it.settled_by]
    quote = gist(it.result) if isinstance(it.result, dict | list) else it.error or it.excerpt
    quote = "" if quote == "null" else quote  # The tool returns nothing.
    title = f"{it.tool} {outcome}{how}{' (its answer came late)' if it.late else ''}"
    return Description("Tool", title, tone, note=it.note, quote=quote)


def _answered(it: r.Answered) -> Description:
    title = f"{say(it.action, 'outcome')} by {it.by}{', with changes' if it.edited else ''}"
    quote = "\n".join(filter(None, [it.summary, it.text, it.reason and f"Reason: {it.reason}"]))
    calls = [pairs(it.args)] if it.args else []
    said = Description("Person", title, "bad" if it.action == "reject" else "", "human", calls, quote=quote)
    if it.pending:
        return replace(said, note="More approvals are needed")
    if it.edited and it.digest is None:
        return replace(said, title=f"Edited by {it.by}", note="Someone else has to approve the edit")
    return said


def _ended(it: r.Ended) -> Description:
    if it.status != "completed":
        undoing = (("Undone", it.undone), ("Not undone, and still in effect", it.not_undone))
        writes = [f"{how}: {', '.join(each.tool for each in done)}" for how, done in undoing if done]
        # The error lists the writes too, until it is erased.
        why = ". ".join([say(it.stop_reason, "reason"), *([] if it.error else writes)])
        error = it.error and plain(it.error)
        return Description("Job", say(it.status, "status"), "bad", note=why, quote=error, code=it.stop_reason)
    by = {"code": " by the agent's own reply", "system2": " by the LLM", "human": " by a person"}
    title = f"Completed{by.get(it.completed_by or '', '')}{', and verified' if it.verified else ''}"
    return Description("Job", title, "good", quote=it.output)


def _wait(it: r.WaitBegun) -> Description:
    what = "for a time" if it.event is None else f"for the event {exact_json(it.event)}"
    until = None if it.until is None else datetime.fromtimestamp(it.until, UTC)
    return Description("Job", "Waits" if it.event is None and until else f"Waits {what}", "warn", until=until)


def _late(it: r.LateResult) -> Description:
    title = f"Attempt {it.attempt} at {it.tool} answered late: it {'succeeded' if it.outcome == 'ok' else 'failed'}"
    quote = it.error or (None if it.result is None else gist(it.result))
    return Description("Tool", title, "bad" if it.surprise else "", note=_SURPRISES[it.surprise], quote=quote)


def _describe(it: Record, options: list[list[str]]) -> Description:
    match it:
        case r.Started():
            return Description("Job", f"Started {it.job} for {it.by}")
        case r.Pinned():
            return Description("Job", f"Runs under agent version {it.agent_version}", routine=True)
        case r.Decided():
            return _decision(it, options)
        case r.LlmReserved():
            return Description("LLM", "Set aside the most that a request can cost", routine=True)
        case r.LlmFailed():
            return Description("LLM", "The request failed", "bad", quote=it.error or say(it.cause, "reason"))
        case r.Judged():
            return _verdict(it)
        case r.Rejudged():
            why = (
                "another job has made the same call" if it.stale or it.has_twin else "its terms have changed"
            )
            return Description("Gate", f"Judges the call again, since {why}")
        case r.Asked():
            title = f"Sent to the inbox: {say(it.kind, 'kind').lower()}"
            title += f", {len(it.approved_by)} of {it.count} given" if it.count > 1 else ""
            quote = it.message if it.kind == "question" else it.summary
            return Description(
                "Job", title, quote=quote, routine=it.kind == "approval" and not (quote or it.count > 1)
            )
        case r.Answered():
            return _answered(it)
        case r.Expired():
            return Description("Job", say("expired", "outcome"), "bad")
        case r.Held():
            return Description("Job", "Held", "warn", note=say(it.reason, "held"), code=it.reason)
        case r.Claimed():
            first_and_free = it.attempt == 1 and not it.cost_usd
            return Description("Tool", f"Calling {it.tool}, attempt {it.attempt}", routine=first_and_free)
        case r.Delegated():
            title = f"{it.tool} {say(it.event, 'delegation')}"
            return Description("Tool", title, quote=it.text, routine=it.event == "question")
        case r.CallResult():
            return _result(it)
        case r.Progressed():
            return Description("Tool", f"{it.tool} reports", quote=it.text)
        case r.LateResult():
            return _late(it)
        case r.WaitBegun():
            return _wait(it)
        case r.WaitEnded():
            return Description("Job", "The event has come" if it.outcome == "event" else "The time is up")
        case r.EventReceived():
            quote = None if it.payload is None else gist(it.payload)
            return Description("Job", f"Got the event {exact_json(it.name)} from {it.by}", quote=quote)
        case r.Steered():
            return Description("Person", f"Message from {it.by}", source="human", quote=it.text)
        case r.ChildrenBegun():
            title = f"{it.playbook} starts {count(len(it.calls), 'child job') if it.calls else 'child jobs'}"
            return Description("Playbook", title, figures=[f"{it.parallel} at a time"])
        case r.ChildStarted():
            title = f"{'Retried' if it.again else 'Started'} the child job"
            return Description("Job", title, job=it.job, routine=not it.again)
        case r.ChildEnded(status="completed"):
            return Description("Job", "Completed: the child job", "good", job=it.job)
        case r.ChildEnded():
            why = say(it.stop_reason, "reason")
            return Description(
                "Job", f"{say(it.status, 'status')}: the child job", "bad", note=why, job=it.job
            )
        case r.ChildrenEnded():
            return Description("Playbook", "The child jobs have ended")
        case r.UndoBegun():
            return Description("Job", "Undoes its writes, newest first", "warn")
        case r.Retried():
            limits = f"New limits: {gist(it.budget)}" if it.budget else None
            return Description("Person", f"Retried by {it.by}", source="human", note=limits)
        case r.Restored():
            note = (
                "The job may have done more than its records say, so a person is asked before its next write"
            )
            return Description("Job", "The database was restored from a backup", "warn", note=note)
        case r.Remembered():
            return Description("Job", "Left its results to the jobs that follow it", routine=True)
        case r.Checking():
            return Description("Check", "Looking", calls=[call_text(it.tool, it.args)])
        case r.Checked():
            return Description("Check", say(it.finding, "finding"), note=it.error and plain(it.error))
        case r.LoopBegun():
            return Description("Playbook", "Began a loop", routine=True)
        case r.StepSkipped():
            return Description("Playbook", "Skipped a step", routine=True)
        case r.ValueNeeded():
            return Description("Playbook", f"Needs a value for {it.argument or 'its question'}", routine=True)
        case r.PlaybookEnded(outcome="handed_over" | "failed"):
            why = say(it.reason, "reason")
            return Description("Playbook", f"{it.playbook} stopped early", "warn", note=why, code=it.reason)
        case r.PlaybookEnded():
            return Description("Playbook", f"{it.playbook} is done{', and verified' if it.verified else ''}")
        case r.CancelRequested():
            return Description("Person", f"Cancelled by {it.by or 'someone in Temporal'}", source="human")
        case r.Ended():
            return _ended(it)
    raise NotImplementedError(f"No description of the kind {it.KIND}")


def describe(record: Record, options: list[list[str]] | None = None) -> Description:
    """`options` are those that the record chooses among."""
    said = _describe(record, options or [])
    if not isinstance(record, r.Metered):
        return said
    spent = (
        cost(record.cost_usd, record.tokens, record.unpriced_tokens)
        if record.tokens or record.cost_usd
        else None
    )
    figures = (
        record.tokens and count(record.tokens, "token"),
        record.latency_ms and duration(record.latency_ms),
        spent,
    )
    return replace(said, figures=[*said.figures, *(each for each in figures if isinstance(each, str))])


def unreadable(kind: str) -> Description:
    return Description(
        "Job", f"A record of the kind {kind} that is damaged, or comes from a newer release", "bad"
    )


class Outage:
    """A held job tries the LLM every minute. Only a failure that says something new is worth a line."""

    _last: str | None = None

    def is_repeated_by(self, record: Record) -> bool:
        if isinstance(record, r.Decided):
            self._last = None
        if not isinstance(record, r.LlmFailed):
            return False
        before, self._last = self._last, record.error or record.cause
        return before == self._last and not record.tokens


def entries(links: Iterable[Link]) -> Iterator[Entry]:
    options: list[list[str]] = []
    outage = Outage()
    for link in links:
        try:
            record = link.record()
        except (Unreadable, ValueError, TypeError):
            # A record that was tampered with is when an auditor most needs the rest.
            yield Entry(link, None, unreadable(link.kind))
            continue
        options = record.options if isinstance(record, r.ValueNeeded) else options
        said = describe(record, options)
        yield Entry(link, record, replace(said, routine=True) if outage.is_repeated_by(record) else said)
