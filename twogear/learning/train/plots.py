"""The reliability and coverage plots of `twogear eval`, as SVG files."""

from pathlib import Path

from twogear.learning import charts
from twogear.learning.train.evaluation import Outcome, coverage_curve, figures_of, reliability


def draw_plots(outcomes: list[Outcome], max_error: float, folder: Path) -> list[Path]:
    bins = [(each.confidence, each.accuracy, each.rows) for each in reliability(outcomes)]
    figures = figures_of(outcomes)
    coverage = charts.coverage(
        coverage_curve(outcomes), (figures["coverage"], figures["error"] or 0), max_error
    )
    plots = {
        folder / "reliability.svg": charts.reliability(bins).as_file(
            "Dashed: perfect calibration. Larger dots hold more rows."
        ),
        folder / "coverage-error.svg": coverage.as_file(
            "Line: every threshold. Dot: this model. Dashed: max_error."
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for path, svg in plots.items():
        path.write_text(svg, "utf-8")
    return list(plots)
