"""Charts as SVG, for the console and for `twogear eval`. A few small charts do not earn a plotting library."""

import math
from collections.abc import Callable, Sequence
from html import escape

Point = tuple[float, float]
Ticks = Sequence[tuple[float, str]]

_LEFT, _TOP, _WIDTH, _HEIGHT = 66, 12, 296, 158
_MOST_POINTS = 300
_OWN_STYLE = (
    "svg{background:#fff}text{fill:#5d6675;font:11px sans-serif}line{stroke:#e0e3e8}circle{fill:#1f5bc4}"
    "polyline{fill:none;stroke:#1f5bc4;stroke-width:1.8}.guide{stroke:#5d6675;stroke-width:1;stroke-dasharray:5 4}"
    ".chosen{fill:#dd9430}"
)


def _x(share: float) -> float:
    return round(_LEFT + share * _WIDTH, 1)


def _y(share: float) -> float:
    return round(_TOP + (1 - min(share, 1)) * _HEIGHT, 1)


def _percent(share: float) -> str:
    return f"{share * 100:.3g}%"


def ticks(top: float, label: Callable[[float], str] = _percent) -> Ticks:
    return [(quarter / 4, label(top * quarter / 4)) for quarter in range(5)]


def round_up(value: float) -> float:
    """To a number whose quarters are round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= value)


class Chart:
    """x and y are given as shares of each axis. `style` is a CSS class."""

    def __init__(self, title: str, x_title: str, x_ticks: Ticks, y_ticks: Ticks) -> None:
        self._title, self._parts = escape(title), list[str]()
        for share, label in y_ticks:
            self._parts.append(f'<line x1="{_x(0)}" x2="{_x(1)}" y1="{_y(share)}" y2="{_y(share)}"/>')
            self._text(_x(0) - 6, _y(share) + 4, "end", label)
        for share, label in x_ticks:
            self._text(_x(share), _y(0) + 17, "middle", label)
        self._text(_x(0.5), _y(0) + 35, "middle", x_title)

    def _text(self, x: float, y: float, anchor: str, text: str) -> None:
        self._parts.append(f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>')

    def bar(self, left: float, width: float, bottom: float, height: float, style: str, title: str) -> None:
        self._parts.append(
            f'<rect class="{style}" x="{_x(left + width * 0.1)}" y="{_y(bottom + height)}" '
            f'width="{width * _WIDTH * 0.8:.1f}" height="{height * _HEIGHT:.1f}"><title>{escape(title)}</title></rect>'
        )

    def line(self, points: Sequence[Point], style: str) -> None:
        path = " ".join(f"{_x(x)},{_y(y)}" for x, y in points)
        self._parts.append(f'<polyline class="{style}" points="{path}"/>')

    def dot(self, x: float, y: float, radius: float, style: str, title: str) -> None:
        place = f'cx="{_x(x)}" cy="{_y(y)}" r="{radius:.1f}"'
        self._parts.append(f'<circle class="{style}" {place}><title>{escape(title)}</title></circle>')

    def __html__(self) -> str:
        """For a page, whose style sheet colours it."""
        opening = f'<svg class="chart" viewBox="0 0 380 210" role="img" aria-label="{self._title}">'
        return f"{opening}{''.join(self._parts)}</svg>"

    def as_file(self, note: str) -> str:
        return (
            '<svg xmlns="http://www.w3.org/2000/svg" width="608" height="400" viewBox="0 -40 380 250">'
            f'<style>{_OWN_STYLE}</style><text x="12" y="-22" style="font-weight:bold">{self._title}</text>'
            f'<text x="12" y="-7">{escape(note)}</text>{"".join(self._parts)}</svg>\n'
        )


def reliability(bins: Sequence[tuple[float, float, int]]) -> Chart:
    """Each bin is a mean confidence, the share that was right, and how many there were."""
    chart = Chart("Reliability: how often the first candidate is right", "Confidence", ticks(1), ticks(1))
    chart.line([(0, 0), (1, 1)], "guide")
    chart.line([(confidence, right) for confidence, right, _ in bins], "curve")
    for confidence, right, rows in bins:
        radius = 2.5 + 6 * math.sqrt(rows / sum(each[2] for each in bins))
        chart.dot(
            confidence,
            right,
            radius,
            "system1",
            f"{rows:,} at {_percent(confidence)}: {_percent(right)} right",
        )
    return chart


def coverage(curve: Sequence[Point], actual: Point | None, max_error: float) -> Chart:
    """Each point is the share of decisions taken, and the share of those that is wrong."""
    top = min(
        round_up(max(1.5 * max_error, 0.01, *(error for _, error in [*curve[-1:], *filter(None, [actual])]))),
        1,
    )
    chart = Chart(
        "Coverage and error: the share that is wrong", "Share of decisions taken", ticks(1), ticks(top)
    )
    chart.line([(0, max_error / top), (1, max_error / top)], "guide")
    chart.line([(x, y / top) for x, y in (*curve[:: len(curve) // _MOST_POINTS + 1], *curve[-1:])], "curve")
    if actual:
        taken, wrong = actual
        chart.dot(
            taken,
            wrong / top,
            5,
            "chosen",
            f"It took {_percent(taken)}, and {_percent(wrong)} of those were wrong",
        )
    return chart
