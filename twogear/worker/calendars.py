"""A cron expression as Temporal's calendars.

Temporal reads cron in a way of its own: a day must match both day fields, a time that the clocks skip never
comes, and one that they repeat may come twice. So it is given calendars that cover every tick of cron's, and the
few ticks too many are dropped.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim
from temporalio.client import ScheduleCalendarSpec, ScheduleRange, ScheduleSpec

from twogear.engine.spec.schedules import Schedule

_EVERY_DAY, _EVERY_WEEKDAY = set(range(1, 32)), set(range(7))
_END_OF_MONTH = set(range(26, 32))
_DAYS_AHEAD = 3660

_Fields = tuple[set[int], ...]
"""Second, minute, hour, day of the month, month, and day of the week."""


def temporal_spec(schedule: Schedule, now: datetime) -> ScheduleSpec:
    calendars = [_calendar(fields) for fields in _weekly(schedule)]
    for moment in _after_skipped_hours(schedule, now):
        parts = (moment.second, moment.minute, moment.hour, moment.day, moment.month)
        calendars.append(_calendar((*({part} for part in parts), _EVERY_WEEKDAY), moment.year))
    return ScheduleSpec(calendars=calendars, time_zone_name=schedule.timezone)


def cron_time(schedule: Schedule, tick: datetime) -> datetime | None:
    """The time of cron's that a tick of Temporal's stands for, if any."""
    local = tick.astimezone(ZoneInfo(schedule.timezone))
    parts = (local.second, local.minute, local.hour, local.day, local.month, local.isoweekday() % 7)
    if not any(all(map(set.__contains__, fields, parts)) for fields in _weekly(schedule)):
        return tick  # A person triggered it, or it makes up for a skipped hour.
    first = local.replace(fold=0).astimezone(UTC)
    return next((time for time in (tick, first) if _is_tick(schedule, time)), None)


def _is_tick(schedule: Schedule, moment: datetime) -> bool:
    times = (time.timestamp() for time in schedule.ticks_from(moment))
    return next((time for time in times if time >= moment.timestamp()), None) == moment.timestamp()


def _weekly(schedule: Schedule) -> list[_Fields]:
    cron = CronSim(schedule.cron, datetime.min)
    # `L` and `LW` are negative days, and `5L` and `5#2` are pairs.
    days = {day for day in cron.days if day > 0} | (_END_OF_MONTH if min(cron.days) < 0 else set())
    weekdays = {(day if isinstance(day, int) else day[0]) % 7 for day in cron.weekdays}
    either = [(days, weekdays)] if cron.day_and else [(days, _EVERY_WEEKDAY), (_EVERY_DAY, weekdays)]
    return [(cron.seconds, cron.minutes, cron.hours, each[0], cron.months, each[1]) for each in either]


def _after_skipped_hours(schedule: Schedule, now: datetime) -> Iterator[datetime]:
    """The moments at which the clocks go forward over one of the schedule's times."""
    zone, day, quarter = ZoneInfo(schedule.timezone), timedelta(days=1), timedelta(minutes=15)

    def goes_forward(moment: datetime, since: timedelta) -> bool:
        return (moment.astimezone(zone).utcoffset() or day * 0) > (
            (moment - since).astimezone(zone).utcoffset() or day * 0
        )

    today = now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    for midnight in (today + day * number for number in range(1, _DAYS_AHEAD)):
        if goes_forward(midnight, day):
            for moment in (midnight - quarter * number for number in range(96)):
                if goes_forward(moment, quarter) and _is_tick(schedule, moment):
                    yield moment.astimezone(zone)


def _calendar(fields: _Fields, *year: int) -> ScheduleCalendarSpec:
    second, minute, hour, day, month, weekday = map(_ranges, fields)
    return ScheduleCalendarSpec(second, minute, hour, day, month, _ranges(year), weekday)


def _ranges(values: Iterable[int]) -> list[ScheduleRange]:
    ranges: list[ScheduleRange] = []
    for value in sorted(values):
        start = ranges.pop().start if ranges and ranges[-1].end == value - 1 else value
        ranges.append(ScheduleRange(start, value))
    return ranges
