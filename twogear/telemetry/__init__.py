"""Metrics, traces and logs. All three follow from committed records, and none reads a record's content."""

from collections.abc import Callable

from twogear.engine.job.transitions import JobChange
from twogear.faults import log_fault
from twogear.telemetry import logs, metrics, traces

listeners: set[Callable[[JobChange], None]] = set()
"""Each is told of every commit in this process, on the thread that made it."""


def committed(job: JobChange) -> None:
    """Called once `job.new_records` are stored."""
    try:
        for listener in tuple(listeners):
            listener(job)
        metrics.count(job)
        traces.describe(job)
        logs.narrate(job)
    except Exception as error:  # The change is made, and its caller must go on from it.
        log_fault("Telemetry", error)
