"""The geometry of the inline SVG line charts of a page that runs no script. `macros.html` draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

MAX_POINT_COUNT = 300


@dataclass(frozen=True, kw_only=True)
class LineChart:
    """Metrics by training step, in SVG coordinates. The y range includes 0."""

    width: ClassVar[int] = 300
    height: ClassVar[int] = 110

    title: str
    polylines: dict[str, str]  # the `points` attribute of each line, by label
    y_min: float
    y_max: float
    last_step: int


def build_line_chart(
    title: str, metric_names: Mapping[str, str], metrics: Sequence[Mapping[str, Any]]
) -> LineChart | None:
    """Build a chart with a line per entry of `metric_names`, or return None if none of the metrics has a value.

    Args:
        title: The chart's caption.
        metric_names: The key in `metrics` of each line, by the line's label.
        metrics: The rows of metrics.jsonl.
    """
    series = {label: _downsample_metric(name, metrics) for label, name in metric_names.items()}
    values = np.concatenate(list(series.values()))[:, 1]
    if not len(values):
        return None
    y_min = min(values.min(), 0)
    y_max = max(values.max(), 0)
    last_step = metrics[-1]["step"]
    y_scale = LineChart.height / (y_max - y_min or 1)

    def format_point(step: float, value: float) -> str:
        x = (step - 1) / max(last_step - 1, 1) * LineChart.width
        y = LineChart.height - (value - y_min) * y_scale
        return f"{x:.1f},{y:.1f}"

    polylines = {label: " ".join(format_point(*point) for point in points) for label, points in series.items()}
    return LineChart(title=title, polylines=polylines, y_min=y_min, y_max=y_max, last_step=last_step)


def _downsample_metric(name: str, metrics: Sequence[Mapping[str, Any]]) -> NDArray[Any]:
    """Return the mean (step, value) of up to `MAX_POINT_COUNT` equal windows, shape (num_points, 2)."""
    points = np.array([(row["step"], row[name]) for row in metrics if row.get(name) is not None]).reshape(-1, 2)
    windows = np.array_split(points, MAX_POINT_COUNT)
    return np.array([window.mean(0) for window in windows if len(window)]).reshape(-1, 2)
