"""Waiting for a time or an event, as a playbook's step and as the planner's tool."""

from datetime import datetime
from typing import Any

from twogear.engine.job.records import WaitBegun
from twogear.engine.job.transcript import WAIT
from twogear.engine.limits import MAX_WAIT_SECONDS
from twogear.engine.spec.catalog import Descriptor
from twogear.engine.spec.fields import seconds_in

_DURATION = {"type": "string", "description": "Such as 90s, 45m, 2h or 3d."}
TOOL = Descriptor(
    name=WAIT,
    description=(
        "Pause the job, at no cost. Give `duration` or `until` to wait for a time. Give `event` to wait for "
        "that outside event, whose data you are then told, with `timeout` as the longest to wait for it."
    ),
    input_schema={
        "type": "object",
        "properties": {
            "duration": _DURATION,
            "until": {
                "type": "string",
                "description": "ISO 8601 with an offset, such as 2027-01-31T09:00:00+01:00.",
            },
            "event": {"type": "string", "description": "The event's name."},
            "timeout": _DURATION,
        },
        "additionalProperties": False,
    },
)


def moment(text: Any, now: float) -> float:
    """Raises ValueError. A time with no offset could be any of two dozen moments."""
    try:
        parsed = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or parsed.tzinfo is None:
        raise ValueError(f"{text!r} is not a time with an offset. Write one like 2027-01-31T09:00:00+01:00")
    return _within_reach(parsed.timestamp(), now)


def _within_reach(until: float, now: float) -> float:
    if until - now > MAX_WAIT_SECONDS:
        raise ValueError("a wait may last ten years. Give an earlier time")
    return until


def of_call(step: int, args: dict[str, Any], now: float) -> WaitBegun:
    given = [name for name in ("duration", "timeout", "until") if args.get(name)]
    if len(given) > 1 or not (given or args.get("event")):
        raise ValueError("give one of `duration` and `until`, or `event` with an optional `timeout`")
    until = None
    if given == ["until"]:
        until = moment(args["until"], now)
    elif given:
        until = _within_reach(now + float(seconds_in(args[given[0]])), now)
    return WaitBegun(step=step, until=until, event=args.get("event") or None)


def fault_in(args: dict[str, Any], now: float) -> str | None:
    try:
        of_call(0, args, now)
    except ValueError as error:
        return str(error)
    return None
