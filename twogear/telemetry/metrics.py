"""What this process has done, for Prometheus. No label takes a tenant, a job, or text from a request."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector

from twogear.engine.job import records as r
from twogear.engine.job.encoding import Record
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
        _count(agent, record)
    if job.state.ended:
        _job_seconds(agent).observe(job.state.usage.seconds)


def _count(agent: str, record: Record) -> None:
    match record:
        case r.Started():
            expect(agent)
            _started(agent).inc()
        case r.Decided():
            _decision(agent, record)
        case r.LlmFailed():
            _llm_failures(agent, record.cause).inc()
            _llm_request(agent, record)
        case r.Judged():
            _verdicts(agent, record.outcome, record.reason).inc()
            if record.outcome == "escalate":
                _escalations(agent, record.reason).inc()
        case r.Asked():
            _asked(agent, record.kind).inc()
        case r.Answered():
            _closed(agent, record.kind, record.action).inc()
        case r.Expired():
            _closed(agent, "approval", "expired").inc()
        case r.Claimed() | r.Checking() | r.Delegated() if record.cost_usd:
            _cost(agent, "harnesses" if isinstance(record, r.Delegated) else "tools").inc(record.cost_usd)
        case r.CallResult():
            if not record.settled_by:  # Else it is a finding about an attempt that was counted as unknown.
                _calls(agent, record.tool, record.outcome).inc()
            if record.latency_ms:
                _tool_seconds(agent, record.tool).observe(record.latency_ms / 1000)
        case r.Ended():
            _ended(agent, record.status).inc()
            if record.stop_reason:
                _stops(agent, record.stop_reason).inc()
            for source, steps in record.usage.decided_by.items():
                _steps(agent, source).inc(steps)


def _decision(agent: str, record: r.Decided) -> None:
    if record.source == "system2":
        _llm_request(agent, record)
    elif record.source == "system1" and record.latency_ms:
        _system1_seconds(agent).observe(record.latency_ms / 1000)
        if record.cost_usd:
            _cost(agent, "remote_system1").inc(record.cost_usd)
    # A screening repeats the reason that already stands.
    if record.output in ("escalate", "doubt") and not record.screening:
        _escalations(agent, record.escalation_reason).inc()


def _llm_request(agent: str, record: r.Metered) -> None:
    _tokens(agent).inc(record.tokens)
    _cost(agent, "llm").inc(record.cost_usd)
    if record.latency_ms:
        _llm_seconds(agent).observe(record.latency_ms / 1000)
