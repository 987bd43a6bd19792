"""System 1's share over a stream, as SVG."""

from collections.abc import Mapping, Sequence

_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 60, 560, 230
_COLORS = ("#1f5fa8", "#b4461c", "#3d7a3d")


def draw(curves: Mapping[str, Sequence[float]], requests: int) -> str:
    """Each curve has the share for each of some equal parts of the stream."""

    def at(progress: float, share: float) -> tuple[float, float]:
        return round(_LEFT + progress * _WIDTH, 1), round(_TOP + (1 - share) * _HEIGHT, 1)

    def text(x: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    parts = [
        text(_LEFT, 24, "Requests that System 1 takes", 'font-size="16" font-weight="bold"'),
        text(_LEFT, 43, "It starts with no examples, and learns from the planner alone.", 'fill="#595959"'),
        text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 38, "Requests so far", 'text-anchor="middle"'),
    ]
    for tick in (step / 4 for step in range(5)):
        x, y = at(tick, tick)
        parts.append(f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(text(_LEFT - 8, y + 4, f"{tick:.0%}", 'text-anchor="end"'))
        parts.append(text(x, _TOP + _HEIGHT + 18, f"{tick * requests:,.0f}", 'text-anchor="middle"'))
    for index, (name, curve) in enumerate(curves.items()):
        color, (x, y) = _COLORS[index % len(_COLORS)], at(0.75, 0.4 - 0.09 * index)
        points = (at((part + 0.5) / len(curve), share) for part, share in enumerate(curve))
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<path d="M{path} M{x} {y}h22" fill="none" stroke="{color}" stroke-width="2.5"/>')
        parts.append(text(x + 30, y + 4, name.upper()))
    size = f'width="{_LEFT + _WIDTH + 34}" height="{_TOP + _HEIGHT + 52}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
