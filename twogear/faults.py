"""Reporting a fault without what it was working on."""

import logging
import traceback

log = logging.getLogger("twogear")


def log_fault(doing: str, error: BaseException) -> None:
    """An exception's message may quote a goal, a result or a secret. Its type and its frames cannot."""
    log.error(
        "%s failed: %s\n%s", doing, type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
