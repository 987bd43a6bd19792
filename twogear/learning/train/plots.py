"""The reliability and coverage-error plots, as SVG. Two small charts do not earn a plotting library."""

import math
from collections.abc import Sequence
from pathlib import Path

from twogear.learning.train.evaluation import Outcome, coverage_curve, figures_of, reliability

_LEFT, _TOP, _WIDTH, _HEIGHT = 64, 64, 420, 320
_INK, _MARK, _FAINT = "#1f5fa8", "#b4461c", "#6b6b6b"
_MAX_POINTS = 500

Point = tuple[float, float]


class _Chart:
    """Both axes are shares. x runs to 1, y to `top`."""

    def __init__(self, title: str, note: str, x_label: str, y_label: str, top: float) -> None:
        self._top = top
        self._parts: list[str] = []
        self._text(_LEFT, 26, title, 'font-size="16" font-weight="bold"')
        self._text(_LEFT, 46, note, f'fill="{_FAINT}"')
        for share in (tick / 5 for tick in range(6)):
            self.line([(share, 0), (share, top)], 'stroke="#e4e4e4"')
            self.line([(0, share * top), (1, share * top)], 'stroke="#e4e4e4"')
            x, y = self._at((share, share * top))
            self._text(x, _TOP + _HEIGHT + 18, f"{share:.0%}", 'text-anchor="middle"')
            self._text(_LEFT - 8, y + 4, f"{share * top:.0%}", 'text-anchor="end"')
        self._text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 40, x_label, 'text-anchor="middle"')
        self._text(-_TOP - _HEIGHT / 2, 18, y_label, 'text-anchor="middle" transform="rotate(-90)"')

    def line(self, points: Sequence[Point], style: str) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in map(self._at, points))
        self._parts.append(f'<polyline points="{path}" fill="none" {style}/>')

    def dot(self, point: Point, radius: float, color: str) -> None:
        x, y = self._at(point)
        self._parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="{color}"/>')

    def save(self, path: Path) -> Path:
        size = f'width="{_LEFT + _WIDTH + 30}" height="{_TOP + _HEIGHT + 54}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        path.write_text(
            "\n".join([opening, f'<rect {size} fill="white"/>', *self._parts, "</svg>\n"]), "utf-8"
        )
        return path

    def _at(self, point: Point) -> Point:
        return _LEFT + point[0] * _WIDTH, _TOP + (1 - min(point[1] / self._top, 1)) * _HEIGHT

    def _text(self, x: float, y: float, text: str, style: str) -> None:
        self._parts.append(f'<text x="{x:.1f}" y="{y:.1f}" {style}>{text}</text>')


def draw_plots(outcomes: list[Outcome], max_error: float, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    return [
        _reliability(outcomes).save(folder / "reliability.svg"),
        _coverage(outcomes, max_error).save(folder / "coverage-error.svg"),
    ]


def _reliability(outcomes: list[Outcome]) -> _Chart:
    bins = reliability(outcomes)
    note = "Dashed: perfect calibration. Larger dots hold more rows."
    chart = _Chart("Reliability", note, "Confidence", "First candidate right", 1)
    chart.line([(0, 0), (1, 1)], f'stroke="{_FAINT}" stroke-dasharray="5 4"')
    chart.line([(each.confidence, each.accuracy) for each in bins], f'stroke="{_INK}" stroke-width="2"')
    for each in bins:
        chart.dot((each.confidence, each.accuracy), 2 + 8 * math.sqrt(each.rows / len(outcomes)), _INK)
    return chart


def _coverage(outcomes: list[Outcome], max_error: float) -> _Chart:
    curve, figures = coverage_curve(outcomes), figures_of(outcomes)
    highest = max(1.5 * max_error, curve[-1][1], figures["error"] or 0)
    note = "Line: every threshold. Dot: this model. Dashed: max_error."
    top = min(math.ceil(highest * 20) / 20, 1)
    chart = _Chart("Coverage and error", note, "Rows routed", "Wrong among those", top)
    chart.line([(0, max_error), (1, max_error)], f'stroke="{_FAINT}" stroke-dasharray="5 4"')
    chart.line([*curve[:: len(curve) // _MAX_POINTS + 1], curve[-1]], f'stroke="{_INK}" stroke-width="2"')
    chart.dot((figures["coverage"], figures["error"] or 0), 5, _MARK)
    return chart
