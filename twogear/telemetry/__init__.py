"""Metrics, traces and logs."""

from twogear.engine.job import Job


def committed(job: Job) -> None:
    """Called once `job.new_records` are stored."""
