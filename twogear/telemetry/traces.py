"""OpenTelemetry traces, off until the standard variables name a collector.

The provider is Twogear's own and never the global one: FastAPI and the MCP client would fill that with
spans that quote addresses and tools' errors.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from twogear.engine.errors import ConfigError
from twogear.engine.job.encoding import Record
from twogear.engine.job.records import CallResult, Decided, LlmFailed, Metered
from twogear.engine.job.transitions import JobChange
from twogear.faults import log
from twogear.telemetry import facts

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


def _otlp(name: str) -> str:
    return (
        os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}") or ""
    ).strip()


def is_wanted() -> bool:
    """Raises a ConfigError if the variables ask for traces that cannot be sent."""
    exporter = os.getenv("OTEL_TRACES_EXPORTER", "").strip().lower()
    disabled = os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or exporter == "none" or not (exporter or _otlp("ENDPOINT")):
        return False
    if exporter not in ("", "otlp"):
        raise ConfigError(
            f"No traces are sent: OTEL_TRACES_EXPORTER is {exporter!r}. Set it to otlp or none."
        )
    if _otlp("PROTOCOL") not in ("", "http/protobuf"):
        raise ConfigError(
            "No traces are sent: Twogear speaks OTLP over HTTP only. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to "
            "http/protobuf, and the endpoint to the collector's HTTP port (usually 4318)."
        )
    if _otlp("ENDPOINT") and not _otlp("ENDPOINT").startswith(("http://", "https://")):
        raise ConfigError(
            "No traces are sent: OTEL_EXPORTER_OTLP_ENDPOINT is no URL. Begin it with http:// or https://."
        )
    return True


@cache
def tracer() -> "Tracer | None":
    # These variables are often set for a whole cluster, so one that does not suit must not stop a worker.
    try:
        return _start() if is_wanted() else None
    except ConfigError as error:
        log.warning("%s", error)
    except ValueError as error:
        log.warning("No traces are sent: %s Correct the OTEL_ variables.", error)
    return None


def _start() -> "Tracer":
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    defaults = Resource.create({"service.name": "twogear", "service.version": version("twogear")})
    provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))  # It flushes at exit.
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider.get_tracer("twogear")


@contextmanager
def request_span(tracing: "Tracer", traceparent: str) -> Iterator["Span"]:
    """Of the caller's context only the ids are taken. Its baggage would end up in Temporal's history."""
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
    with tracing.start_as_current_span(
        "HTTP", parent, SpanKind.SERVER, record_exception=False, set_status_on_exception=False
    ) as span:
        yield span


def current_ids() -> facts.Facts:
    if not tracer.cache_info().currsize or not tracer():  # Starting the tracer may itself log a line.
        return {}
    from opentelemetry.trace import get_current_span

    ids = get_current_span().get_span_context()
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}"} if ids.is_valid else {}


def describe(job: JobChange) -> None:
    """One activity may take many steps. Each timed record becomes a span inside it, and each other an event."""
    if not (tracing := tracer()):
        return
    from opentelemetry.trace import StatusCode, get_current_span

    if not (current := get_current_span()).is_recording():
        return
    about, now = _attributes(facts.of_job(job.state)), time.time_ns()
    current.set_attributes(about)
    for record in job.new_records:
        attributes = _attributes(facts.of_record(record))
        if not (isinstance(record, Metered) and (latency_ms := record.latency_ms)):
            current.add_event(record.KIND, attributes)
            continue
        span = tracing.start_span(
            _name(record), attributes=about | attributes, start_time=now - int(latency_ms * 1e6)
        )
        if isinstance(record, LlmFailed) or (isinstance(record, CallResult) and record.outcome != "ok"):
            span.set_status(StatusCode.ERROR)
        span.end(now)


def _attributes(known: facts.Facts) -> facts.Facts:
    return {f"twogear.{key}": value for key, value in known.items()}


def _name(record: Record) -> str:
    match record:
        case Decided():
            return record.source
        case LlmFailed():
            return "system2"
        case CallResult():
            return f"tool {record.tool}"
    return record.KIND
