"""Dates in text. One that could be two days has no value, and the clock is never read."""

import re
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|"
    r"oct(?:ober)?|(?:nov|dec)(?:ember)?)\b\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?\b"
_OFFSETS = {"today": 0, "tonight": 0, "tomorrow": 1, "yesterday": -1}
_OFFSETS |= {"day after tomorrow": 2, "day before yesterday": -2}
DATE = (
    r"(?i:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    rf"|(?:{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH})(?:,? \d{{4}})?"
    rf"|{'|'.join(_OFFSETS)}|in \d{{1,3}} (?:day|week)s?|\d{{1,3}} (?:day|week)s? ago"
    rf"|(?:(?:next|last|this) )?(?:{'|'.join(_WEEKDAYS)})|(?:next|last) (?:week|month|year))"
)


def today_of(context: Mapping[str, Any]) -> date | None:
    """The caller's `today` or `now`, in ISO form."""
    try:
        return date.fromisoformat(str(context.get("today") or context.get("now"))[:10])
    except ValueError:
        return None


def read_date(text: str, today: date | None) -> date | None:
    if not (text.isascii() and re.fullmatch(DATE, text)):
        return None
    text = text.casefold()
    numbers = [int(digits) for digits in re.findall(r"\d+", text)]
    try:
        if len(numbers) == 3:
            first, second, third = numbers
            if first > 31:
                return date(first, second, third)
            # 03/04/2025 is in March or in April, depending on who wrote it.
            sure = max(first, second) > 12 or first == second
            return date(third, min(first, second), max(first, second)) if sure else None
        if month := re.search(_MONTH, text):
            number = _MONTHS.index(month[0][:3]) + 1
            return date(numbers[1], number, numbers[0]) if len(numbers) == 2 else None
        return _relative(text, numbers, today) if today else None
    except (ValueError, OverflowError):
        return None


def _relative(text: str, numbers: list[int], today: date) -> date | None:
    if text in _OFFSETS:
        return today + timedelta(_OFFSETS[text])
    if numbers:
        days = numbers[0] * (7 if "week" in text else 1)
        return today + timedelta(-days if text.endswith("ago") else days)
    which, _, weekday = text.rpartition(" ")
    if which == "this" and weekday in _WEEKDAYS and _WEEKDAYS.index(weekday) >= today.weekday():
        return today + timedelta(_WEEKDAYS.index(weekday) - today.weekday())
    return None  # People disagree on which day "next Friday" is.


def write_date(day: date, description: str) -> str:
    """ISO, unless the parameter's description shows another layout."""
    layout = re.search(r"(?i)\b(?:yyyy|mm|dd)[-/.](?:mm|dd)[-/.](?:yyyy|mm|dd)\b", description)
    parts = {"yyyy": f"{day.year:04}", "mm": f"{day.month:02}", "dd": f"{day.day:02}"}
    return re.sub(r"[a-z]+", lambda part: parts[part[0]], layout[0].lower()) if layout else day.isoformat()
