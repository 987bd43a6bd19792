"""What the doctor reports."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from twogear.engine.errors import TwogearError
from twogear.engine.spec.catalog import Descriptor


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "fault"]
    """A fault keeps jobs from running as the agent file says."""
    message: str
    """For a warning or a fault, the cause and then the remedy."""


@dataclass
class Patient:
    """What the checks of the agent learn, for the checks of the installation."""

    name: str | None = None
    offered: dict[str, Descriptor] = field(default_factory=dict)
    """The allowed MCP tools, as their servers describe them now."""


NO_AGENT = Finding(
    "worker", "fault", "No worker has registered an agent yet. Start `twogear worker --agent PATH`."
)


def fault(check: str, error: Exception) -> Finding:
    if isinstance(error, TwogearError):
        return Finding(check, "fault", f"{str(error).rstrip('.')}.")
    return Finding(
        check, "fault", f"The check itself failed ({type(error).__name__}: {error}). Correct what that names."
    )


def guarded(check: str, findings: Iterable[Finding]) -> Iterator[Finding]:
    """An error ends this one check, and is its finding."""
    try:
        yield from findings
    except Exception as error:
        yield fault(check, error)


def of_workers(agent: str, count: float) -> Finding:
    if count:
        return Finding("worker", "ok", f"Workers asking for {agent}'s jobs: {count:g}.")
    remedy = "Start `twogear worker --agent PATH`, on the same Temporal namespace"
    return Finding(
        "worker", "fault", f"No worker is asking for {agent}'s jobs, so they would wait. {remedy}."
    )


def of_catalog(pins: Iterable[Mapping[str, Any]], patient: Patient) -> Iterator[Finding]:
    review = "Review it with `twogear catalog show`, then `twogear catalog accept`."
    for pin in pins:
        tool, offered = pin["tool"], patient.offered.get(pin["tool"])
        if offered and offered.version != pin["version"]:
            cause = f"{tool} has changed since a worker last saw it, so its next call will be held."
            yield Finding("catalog", "fault", f"{cause} Restart the worker. {review}")
        elif pin["held"] and (offered or not patient.offered):  # Else the file no longer allows it.
            yield Finding("catalog", "fault", f"{tool} is held: it has changed, or is not signed. {review}")


def of_halts(count: int, *, is_restored: bool) -> Iterator[Finding]:
    if is_restored:
        yield Finding(
            "restore",
            "fault",
            "The database seems to have been restored from a backup, so everything is halted. Repeat the halts, "
            "policies, key revocations and erasures made since the backup, then run `twogear resume`.",
        )
    elif count:
        yield Finding("halts", "warning", f"Halts that stand: {count}. `twogear resume` lifts your own.")


# A job that waits for one of these is well, or is reported by the checks of halts and the catalog.
_REPORTED_ELSEWHERE = ("timer", "event", "children", "halted", "tool_changed")
_HOLDS = {
    "planner_unavailable": "The LLM is down, or refuses the key or the bill. They go on when it answers.",
    "internal_error": "See the workers' log. They go on when a worker can take the step, as after an upgrade.",
    "same_call_unresolved": "Each waits for the unknown outcome of the same call. See `twogear inbox`.",
}


def of_held(agent: str, reason: str, count: float) -> Iterator[Finding]:
    if reason not in _REPORTED_ELSEWHERE:
        remedy = _HOLDS.get(reason, "`twogear jobs --status waiting` lists them.")
        status: Literal["warning", "fault"] = "warning" if reason == "same_call_unresolved" else "fault"
        yield Finding("held", status, f"Jobs of {agent} that are held as {reason}: {count:g}. {remedy}")


def of_alert(agent: str, kind: str, count: float) -> Finding:
    if kind.startswith("write_"):
        what = (
            "succeeded twice" if kind == "write_repeated" else "took effect after being recorded as not done"
        )
        cause = f"Writes of {agent}'s that {what}, in the last week's jobs: {count:g}."
        return Finding("writes", "warning", f"{cause} The workers' log names each job. Correct them by hand.")
    alert = f"An alert about {agent}'s System 1 stands ({kind}). `twogear learning` shows it to its tenant."
    return Finding("system1", "warning", alert)
