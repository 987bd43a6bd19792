"""The log: a line for each turn in a job's life, as text or as JSON."""

import json
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from twogear.engine.job.encoding import Record
from twogear.engine.job.records import CallResult, LateResult
from twogear.engine.job.transitions import JobChange
from twogear.faults import log
from twogear.settings import Settings
from twogear.telemetry import facts, traces

_NOTABLE = {
    "started",
    "asked",
    "answered",
    "expired",
    "held",
    "llm_failed",
    "cancel_requested",
    "ended",
    "retried",
    "late_result",
}

_job_log = log.getChild("job")
_subject: ContextVar[facts.Facts | None] = ContextVar("subject", default=None)


def configure(settings: Settings) -> None:
    """For the command's own process. Libraries stay at warnings, since below that they quote requests."""
    as_json = settings.log_format == "json"
    log.setLevel((settings.log_level or ("info" if as_json else "warning")).upper())
    if as_json:
        logging.captureWarnings(True)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(_Json())


@contextmanager
def about(job: facts.Facts) -> Iterator[None]:
    """Whatever is logged meanwhile, by a tool too, names this job."""
    token = _subject.set(job)
    try:
        yield
    finally:
        _subject.reset(token)


def narrate(job: JobChange) -> None:
    for late in job.new_records:
        if isinstance(late, LateResult) and late.surprise:
            what = "twice" if late.surprise == "repeated" else "after it was recorded as not done"
            log.error(
                "Job %s: %s (step %d) took effect %s. Check what it did.",
                job.state.id,
                late.tool,
                late.step,
                what,
            )
    # A worker that meets a job for the first time knows only its uid, until it has read the chain.
    if (subject := _subject.get()) and subject["job_uid"] == job.state.uid:
        subject["job_id"] = job.state.id
    if not _job_log.isEnabledFor(logging.INFO):
        return
    for record in job.new_records:
        if _job_log.isEnabledFor(level := _level(record)):
            shown = facts.of_record(record)
            words = "".join(f" {key}={value}" for key, value in shown.items())
            fields = facts.of_job(job.state) | {"event": record.KIND} | shown
            _job_log.log(level, "Job %s: %s%s", job.state.id, record.KIND, words, extra={"facts": fields})


def _level(record: Record) -> int:
    failed = isinstance(record, CallResult) and record.outcome != "ok"
    return logging.INFO if failed or record.KIND in _NOTABLE else logging.DEBUG


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= (_subject.get() or {}) | traces.current_ids()
        if record.name == _job_log.name:
            line |= vars(record)["facts"]
        if record.exc_info and (error := record.exc_info[1]):
            # As in `log_fault`: an exception's message may quote content, but its type and frames cannot.
            line |= {
                "error": type(error).__name__,
                "stack": "".join(traceback.format_tb(error.__traceback__)),
            }
        return json.dumps(line)
