"""The geometry of the overview's charts. A template draws it as SVG, and the style sheet colours it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from twogear.api.console.text import count, percent, usd
from twogear.api.console.words import say
from twogear.store.figures import Interval

SOURCES = ("system1", "code", "system2", "human")
"""From the bottom of a bar to its top."""
_LEFT, _TOP, _WIDTH, _HEIGHT = 58, 12, 304, 158
_MOST_POINTS = 300


@dataclass
class Chart:
    """x and y are given as shares of each axis."""

    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bars: list[tuple[float, float, float, float, str, str]] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)
    dots: list[tuple[float, float, float, str, str]] = field(default_factory=list)

    @staticmethod
    def x(share: float) -> float:
        return round(_LEFT + share * _WIDTH, 1)

    @staticmethod
    def y(share: float) -> float:
        return round(_TOP + (1 - min(share, 1)) * _HEIGHT, 1)

    def bar(self, left: float, width: float, bottom: float, height: float, style: str, title: str) -> None:
        size = round(width * _WIDTH * 0.8, 1), round(height * _HEIGHT, 1)
        self.bars.append((self.x(left + width * 0.1), self.y(bottom + height), *size, style, title))

    def line(self, points: Sequence[tuple[float, float]], style: str) -> None:
        self.lines.append((" ".join(f"{self.x(x)},{self.y(y)}" for x, y in points), style))

    def dot(self, x: float, y: float, radius: float, style: str, title: str) -> None:
        self.dots.append((self.x(x), self.y(y), round(radius, 1), style, title))


@dataclass(frozen=True)
class Period:
    name: str
    width: timedelta
    bars: int
    bars_per_tick: int
    clock: str

    def start(self, now: datetime) -> datetime:
        """Bars begin on round times, and the last one holds this moment."""
        past_round = timedelta(seconds=now.timestamp() % self.width.total_seconds())
        return (now - past_round + timedelta(milliseconds=1)).replace(microsecond=0) - self.width * (
            self.bars - 1
        )


def _ticks(top: float, label: Callable[[float], str]) -> list[tuple[float, str]]:
    return [(quarter / 4, label(top * quarter / 4)) for quarter in range(5)]


def _round_up(value: float) -> float:
    """To a number whose quarters are round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= value)


def _over_time(period: Period, since: datetime, y_ticks: list[tuple[float, str]]) -> Chart:
    places = range(period.bars_per_tick // 2, period.bars, period.bars_per_tick)
    x_ticks = [((bar + 0.5) / period.bars, f"{since + bar * period.width:{period.clock}}") for bar in places]
    return Chart("When the job began, in UTC", x_ticks, y_ticks)


def shares(intervals: Sequence[Interval], period: Period, since: datetime) -> Chart:
    chart = _over_time(period, since, _ticks(1, percent))
    for each in intervals:
        left, total, bottom = (each.start - since) / period.width / period.bars, sum(each.steps.values()), 0.0
        for source in filter(each.steps.get, SOURCES):
            share = each.steps[source] / total
            title = f"{each.start:%d %b %H:%M}: {say(source, 'source')}, {percent(share)} of {count(total, 'step')}"
            chart.bar(left, 1 / period.bars, bottom, share, source, title)
            bottom += share
    return chart


def costs(intervals: Sequence[Interval], period: Period, since: datetime) -> Chart | None:
    if not (highest := max((each.cost_usd for each in intervals), default=0)):
        return None
    top = _round_up(highest)
    chart = _over_time(period, since, _ticks(top, usd))
    for each in intervals:
        title = f"{each.start:%d %b %H:%M}: {usd(each.cost_usd)} for {count(each.jobs, 'job')}"
        left = (each.start - since) / period.width / period.bars
        chart.bar(left, 1 / period.bars, 0, each.cost_usd / top, "cost", title)
    return chart


def reliability(bins: Sequence[tuple[float, float, int]]) -> Chart:
    """Each bin is a mean confidence, the share that was right, and how many there were."""
    chart, total = (
        Chart("How sure it was", _ticks(1, percent), _ticks(1, percent)),
        sum(each[2] for each in bins),
    )
    chart.line([(0, 0), (1, 1)], "guide")
    chart.line([(confidence, right) for confidence, right, _ in bins], "curve")
    for confidence, right, rows in bins:
        title = f"{count(rows, 'decision')}: {percent(confidence)} sure, {percent(right)} right"
        chart.dot(confidence, right, 2.5 + 6 * math.sqrt(rows / total), "system1", title)
    return chart


def coverage(curve: Sequence[tuple[float, float]], taken: float, wrong: float, max_error: float) -> Chart:
    top = min(_round_up(max(1.5 * max_error, curve[-1][1], wrong)), 1)
    chart = Chart("Share of decisions taken", _ticks(1, percent), _ticks(top, percent))
    chart.line([(0, max_error / top), (1, max_error / top)], "guide")
    chart.line([(x, y / top) for x, y in (*curve[:: len(curve) // _MOST_POINTS + 1], curve[-1])], "curve")
    chart.dot(
        taken,
        wrong / top,
        5,
        "system2",
        f"It took {percent(taken)}, and {percent(wrong)} of those were wrong",
    )
    return chart
