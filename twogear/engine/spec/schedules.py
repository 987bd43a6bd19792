"""The agent file's `schedules`: when a job starts by itself, and what it is given."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, model_validator

from twogear.engine.spec.fields import DEFAULT_TENANT, Name, Spec

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def _cron(text: str) -> str:
    fields = _SHORTHANDS.get(text.strip().lower(), text)
    try:
        next(CronSim(fields, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(
            f"{text!r} is not a cron expression ({str(error).lower() or 'it names no day that exists'}). "
            'Write minute, hour, day of the month, month and day of the week, such as "0 2 * * MON-FRI"'
        ) from None
    return fields


def _timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone. Write an IANA name, such as Europe/Oslo") from None
    return name


class Schedule(Spec):
    cron: Annotated[str, AfterValidator(_cron)]
    """Five fields, or six with the seconds first."""
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"
    goal: str | None = None
    playbook: Name | None = None
    inputs: dict[str, Any] = {}
    context: dict[str, Any] = {}
    tenant: Name = DEFAULT_TENANT

    @model_validator(mode="after")
    def _has_one_task(self) -> Self:
        if bool(self.goal and self.goal.strip()) == bool(self.playbook):
            raise ValueError("a schedule needs either a `goal` or a `playbook`. Give exactly one")
        if self.inputs and not self.playbook:
            raise ValueError("`inputs` are for a playbook. With a `goal`, use `context`")
        return self

    def ticks_from(self, moment: datetime) -> CronSim:
        """Cron's own times, the moment itself included."""
        return CronSim(self.cron, (moment - timedelta(seconds=1)).astimezone(ZoneInfo(self.timezone)))
