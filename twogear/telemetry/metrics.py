"""What this process has done, for Prometheus. No label takes a tenant, a job, or text from a request."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector

from twogear.engine.job.records import Kind
from twogear.engine.job.transitions import JobChange

# Not the library's global one, which belongs to the program that imports Twogear.
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
Info("twogear_build", "The running release.", registry=REGISTRY).info({"version": version("twogear")})

_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SLOW = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 600)
_ENDINGS = ("completed", "stopped", "failed", "cancelled")


# Each series is remembered: the library's own look-up costs more than the counting does.
def _counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
    return cache(Counter(f"twogear_{name}", meaning, labels, registry=REGISTRY).labels)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Callable[..., Histogram]:
    return cache(Histogram(f"twogear_{name}", meaning, labels, registry=REGISTRY, buckets=buckets).labels)


_started = _counter("jobs_started", "Jobs started.", "agent")
_ended = _counter("jobs_ended", "Jobs ended.", "agent", "status")
_stops = _counter("job_stops", "Jobs that ended without completing.", "agent", "reason")
_steps = _counter("steps", "Steps of ended jobs.", "agent", "decided_by")
_escalations = _counter("escalations", "Decisions that were passed on.", "agent", "reason")
_verdicts = _counter("verdicts", "The gate's verdicts.", "agent", "outcome", "reason")
_calls = _counter("tool_calls", "Attempts to call a tool.", "agent", "tool", "outcome")
_llm_failures = _counter("llm_failures", "LLM requests that brought no reply.", "agent", "cause")
_tokens = _counter("llm_tokens", "The LLM's tokens.", "agent")
_cost = _counter("cost_usd", "Cost charged to jobs.", "agent", "spent_on")
_asked = _counter("inbox_asked", "Items put in the inbox.", "agent", "kind")
_closed = _counter("inbox_closed", "Items that were answered or expired.", "agent", "kind", "action")
_job_seconds = _histogram("job_seconds", "An ended job's time, less waits for people.", _SLOW, "agent")
_system1_seconds = _histogram("system1_seconds", "System 1's time for a decision.", _QUICK, "agent")
_llm_seconds = _histogram("llm_seconds", "The LLM's time for a request.", _SLOW, "agent")
_tool_seconds = _histogram("tool_seconds", "A tool's time for a call.", _SLOW, "agent", "tool")

activity_failures = _counter("activity_failures", "Activities that will be tried again.", "agent", "cause")
http_requests = _counter("http_requests", "Requests answered.", "method", "route", "status")
http_seconds = _histogram("http_seconds", "The time until a response began.", _QUICK, "method", "route")


@cache
def expect(agent: str) -> None:
    """Show zeros from the start. Prometheus cannot see the rise of a series that first appears as 1."""
    for status in _ENDINGS:
        _ended(agent, status)


def count(job: JobChange) -> None:
    agent = job.state.agent
    for record in job.new_records:
        if counter := _COUNTERS.get(record.kind):
            counter(agent, record.data)
    if job.state.ended:
        _job_seconds(agent).observe(job.state.usage.seconds)


def _job_started(agent: str, data: dict[str, Any]) -> None:
    expect(agent)
    _started(agent).inc()


def _decision(agent: str, data: dict[str, Any]) -> None:
    if data["source"] == "system2":
        _llm_request(agent, data)
    elif data["source"] == "system1" and data["latency_ms"]:
        _system1_seconds(agent).observe(data["latency_ms"] / 1000)
        if data["cost_usd"]:
            _cost(agent, "remote_system1").inc(data["cost_usd"])
    # A screening repeats the reason that already stands.
    if data["output"] in ("escalate", "doubt") and not data.get("screening"):
        _escalations(agent, data["escalation_reason"]).inc()


def _llm_request(agent: str, data: dict[str, Any]) -> None:
    _tokens(agent).inc(data.get("tokens", 0))
    _cost(agent, "llm").inc(data.get("cost_usd", 0))
    if "latency_ms" in data:
        _llm_seconds(agent).observe(data["latency_ms"] / 1000)


def _llm_failed(agent: str, data: dict[str, Any]) -> None:
    _llm_failures(agent, data["cause"]).inc()
    _llm_request(agent, data)


def _verdict(agent: str, data: dict[str, Any]) -> None:
    _verdicts(agent, data["outcome"], data["reason"]).inc()
    if data["outcome"] == "escalate":
        _escalations(agent, data["reason"]).inc()


def _tool_charged(agent: str, data: dict[str, Any]) -> None:
    if cost := data["cost_usd"]:
        _cost(agent, "tools").inc(cost)


def _delegated(agent: str, data: dict[str, Any]) -> None:
    if cost := data.get("cost_usd"):
        _cost(agent, "harnesses").inc(cost)


def _result(agent: str, data: dict[str, Any]) -> None:
    if "settled_by" not in data:  # Else it is a finding about an attempt that was counted as unknown.
        _calls(agent, data["tool"], data["outcome"]).inc()
    if "latency_ms" in data:
        _tool_seconds(agent, data["tool"]).observe(data["latency_ms"] / 1000)


def _job_ended(agent: str, data: dict[str, Any]) -> None:
    _ended(agent, data["status"]).inc()
    if data["stop_reason"]:
        _stops(agent, data["stop_reason"]).inc()
    for source, steps in data["usage"]["decided_by"].items():
        _steps(agent, source).inc(steps)


_COUNTERS: dict[Kind, Callable[[str, dict[str, Any]], None]] = {
    "started": _job_started,
    "decision": _decision,
    "llm_failed": _llm_failed,
    "verdict": _verdict,
    "asked": lambda agent, data: _asked(agent, data["kind"]).inc(),
    "answered": lambda agent, data: _closed(agent, data["kind"], data["action"]).inc(),
    "expired": lambda agent, data: _closed(agent, "approval", "expired").inc(),
    "claimed": _tool_charged,
    "checking": _tool_charged,
    "delegated": _delegated,
    "result": _result,
    "ended": _job_ended,
}
