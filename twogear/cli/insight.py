"""Commands that read the history as a whole: replay, report, playbook propose."""

import io
import json
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from twogear.cli.options import AgentPath, AsJson, client
from twogear.cli.terminal import one_line, say, say_json, say_table, tell
from twogear.engine.audit import words
from twogear.engine.errors import ConfigError

if TYPE_CHECKING:
    from twogear.schemas.insights import Draft, Replay, Report

app = typer.Typer()
playbook_app = typer.Typer(help="Draft playbooks from past jobs.", no_args_is_help=True)

_SECONDS_BETWEEN_PROGRESS = 1.0
_CHANGES_SHOWN = 50
_SKIPPED = {
    "erased_jobs": "Jobs skipped because their content is erased: {0:,}.",
    "unreadable_jobs": "Jobs skipped because their records do not fit together: {0:,}. Run `twogear audit verify`.",
    "decisions_without_model": "Decisions skipped because their model is stale, damaged, remote or not stored: {0:,}.",
    "decisions_of_promoted_models": "Decisions skipped because a promoted model would still make them: {0:,}.",
}
_HARMLESS = {"erased_jobs", "decisions_of_promoted_models"}


def _progress() -> Callable[[int, int, int], None]:
    told_at = time.monotonic()

    def show(decisions: int, jobs: int, total: int) -> None:
        nonlocal told_at
        if jobs == total or time.monotonic() - told_at >= _SECONDS_BETWEEN_PROGRESS:
            told_at = time.monotonic()
            tell(f"{jobs:,} of {total:,} jobs, {decisions:,} decisions")

    return show


def _outcome(summary: dict[str, Any], *, with_call: bool) -> str:
    said = [summary["outcome"]]
    if with_call and summary.get("tool"):
        said.append(words.call_text(summary["tool"], summary.get("args")))
    if summary.get("value") is not None:
        said.append(json.dumps(summary["value"], ensure_ascii=False))
    if summary.get("reason") not in (None, "within_policy", "high_confidence_route"):
        said.append(f"[{summary['reason']}]")
    return one_line(" ".join(said), 90)


def _say_replay(result: "Replay") -> None:
    rows = [
        (
            *(change.job, change.seq, change.kind),
            _outcome(change.recorded, with_call=True),
            _outcome(change.replayed, with_call=change.kind != "verdict"),
        )
        for change in result.changed[:_CHANGES_SHOWN]
    ]
    if rows:
        say_table(("JOB", "RECORD", "KIND", "RECORDED", "REPLAYED"), rows, empty="")
    if len(result.changed) > len(rows):
        say(f"... and {len(result.changed) - len(rows):,} more. --json lists them all.")
    say(f"Jobs: {result.jobs:,}. Decisions replayed: {result.decisions:,}. Changed: {len(result.changed):,}.")


@app.command()
def replay(
    job_id: Annotated[str | None, typer.Argument(metavar="[JOB]")] = None,
    agent: Annotated[
        Path | None, typer.Option(help="Replay under this agent file, not under the recorded versions.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 1 if anything changed, or could not be replayed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Decide and judge past jobs again. Runs no tool and calls no LLM."""
    with client(None) as twogear:
        result = twogear.replay(agent, job=job_id, on_progress=_progress())
    if as_json:
        say_json(result)
    else:
        _say_replay(result)
    for cause, count in result.skipped.items():
        tell(_SKIPPED.get(cause, f"Skipped ({cause}): {{0:,}}.").format(count), color="yellow")
    if check and not result.decisions:
        tell("Nothing was replayed, so nothing was checked. Check TWOGEAR_URL or TWOGEAR_HOME.", color="red")
    failed = result.changed or not result.decisions or result.skipped.keys() - _HARMLESS
    raise typer.Exit(1 if check and failed else 0)


def moment(option: str, text: str | None, *, end_of_day: bool = False) -> datetime | None:
    """A date or a time with no zone is local."""
    if text is None:
        return None
    try:
        if ago := re.fullmatch(r"(\d+)([mhd])", text):
            unit = {"m": "minutes", "h": "hours", "d": "days"}[ago[2]]
            return datetime.now(UTC) - timedelta(**{unit: int(ago[1])})
        whole_day = end_of_day and len(text) <= len("2030-01-31")
        return (datetime.fromisoformat(text) + timedelta(days=whole_day)).astimezone()
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{option} {text!r} is no time. Write it like 7d, 12h, 30m or 2030-01-31."
        ) from None


def _usd(amount: float | None) -> str:
    return "unknown" if amount is None else words.usd(amount)


def _say_report(figures: "Report") -> None:
    if not figures.jobs:
        say(f"{figures.agent} has no jobs{' in that time' if figures.since else ''}.")
        return
    statuses = ", ".join(f"{count:,} {status}" for status, count in figures.jobs.items())
    say(f"Jobs of {figures.agent}: {statuses}. Completed with no LLM call: {figures.jobs_without_llm:,}.\n")
    total = max(sum(figures.steps.values()), 1)
    steps = [(words.say(who, "source"), f"{n:,}", f"{n / total:.0%}") for who, n in figures.steps.items()]
    say_table(("DECIDED BY", "STEPS", "SHARE"), steps, empty="")
    latencies = [
        (words.say(part, "timed"), f"{each.count:,}", f"{each.p50_ms:,.1f} ms", f"{each.p95_ms:,.1f} ms")
        for part, each in figures.latency.items()
    ]
    say("")
    say_table(("LATENCY OF", "COUNT", "P50", "P95"), latencies, empty="Nothing has been timed yet.")
    overrides, avoided = figures.overrides, figures.avoided
    rate = "-" if overrides.rate is None else f"{overrides.rate:.1%}"
    price = "their cost is not known" if avoided.cost_usd is None else _usd(avoided.cost_usd)
    say(f"\nLLM calls: {figures.llm_calls:,} ({figures.tokens:,} tokens)")
    if unpriced := figures.unpriced_llm_calls:
        known = f"over {_usd(figures.cost_usd)}" if figures.cost_usd else "unknown"
        say(
            f"Cost: {known}, since no price is known for {words.count(unpriced, 'LLM call')}. Set `system2.price`."
        )
    else:
        say(
            f"Cost: {_usd(figures.cost_usd)}; for each successful job: {_usd(figures.cost_per_successful_job_usd)}"
        )
    say(
        f"Override rate: {rate} ({overrides.overridden:,} of {overrides.answered:,} approvals edited or rejected)"
    )
    say(f"LLM calls avoided, estimated: {avoided.llm_calls:,} ({price})\n  {avoided.method}")
    rows = [(f"Held now: {words.say(reason, 'held')}", f"{jobs:,}") for reason, jobs in figures.held.items()]
    if rows := rows + [(words.say(event, "event"), f"{times:,}") for event, times in figures.events.items()]:
        say("")
        say_table(("WAITS AND FAULTS", "COUNT"), rows, empty="")


@app.command()
def report(
    since: Annotated[str | None, typer.Option(help="Only jobs begun since: 7d, 12h, 30m, or a date.")] = None,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Show who decides, how fast, at what cost, and what that saves."""
    start = moment("--since", since)
    with client(agent) as twogear:
        figures = twogear.report(since=start)
    if as_json:
        say_json(figures)
    else:
        _say_report(figures)


def _say_draft(draft: "Draft") -> None:
    from ruamel.yaml import YAML

    evidence, text, yaml = draft.evidence, io.StringIO(), YAML()
    yaml.width = 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump({"playbooks": {draft.name: draft.playbook}}, text)
    say(
        f"# Drafted from {evidence.jobs:,} completed jobs, such as {', '.join(evidence.job_ids[-3:])}.\n"
        f"# They took {evidence.llm_calls:,} LLM calls (cost: {_usd(evidence.cost_usd or None)})."
    )
    if evidence.unexplained:
        say(f"# Jobs that made the same calls with values that it would not give: {evidence.unexplained:,}.")
    say("".join(f"# Check: {one_line(note, 300)}\n" for note in draft.notes) + text.getvalue())
    say("# Rows for `system1.examples`:")
    say("".join(f"{json.dumps(row)}\n" for row in draft.examples))


@playbook_app.command()
def propose(
    min_jobs: Annotated[int, typer.Option(min=2, max=200, help="The fewest jobs behind a draft.")] = 3,
    agent: AgentPath = None,
    as_json: AsJson = False,
) -> None:
    """Draft playbooks from completed jobs that made the same calls. Applies nothing."""
    with client(agent) as twogear:
        drafts = twogear.playbook_propose(min_jobs=min_jobs)
    if as_json:
        say_json(drafts)
        return
    for draft in drafts:
        _say_draft(draft)
    if drafts:
        tell(
            "Nothing was applied. To accept a draft, add it to the agent file, and its rows to the examples."
        )
    else:
        say(
            f"No draft: it takes {min_jobs} completed jobs that made the same two or more calls outside a playbook, "
            "with values that come from the request, the context or earlier results."
        )
